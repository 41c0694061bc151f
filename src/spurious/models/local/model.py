"""`hf/`: a transformers chat model in this process."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import torch

from spurious.errors import InputError
from spurious.models.assistant_prefill import (
    ASSISTANT_PREFILL,
    NEUTRAL_TRANSCRIPT,
    SKIP_REASONING,
    TRIAL_CELLS,
    AnswerTrial,
)
from spurious.models.local.batching import CallBatcher
from spurious.models.local.checkpoint import Checkpoint, find_checkpoint
from spurious.models.local.decoder import Decoder, Prompt
from spurious.models.local.devices import resolve_device, resolve_dtype, translate_memory_errors
from spurious.models.local.fallback_decoders import PlainDecoder
from spurious.models.local.loading import load_config, load_network, load_tokenizer
from spurious.models.local.long_rope import create_decoder
from spurious.models.local.sampling import compute_top_logprobs, sample_replies
from spurious.models.local.self_check import DecoderChoice, choose_decoder
from spurious.models.local.stopping import find_answer_end
from spurious.models.local.template import ChatTemplate
from spurious.models.protocol import (
    REPLY_TOKENS,
    WORD_TOKENS,
    Cell,
    Identity,
    Limits,
    OutputMode,
    Quote,
    Reading,
    Setting,
)
from spurious.models.request import ModelRequest
from spurious.transcripts.transcript import Transcript

TOP_TOKENS = 32
ACCELERATOR_CONCURRENCY = 8  # transcripts that may share a pass; on a CPU, sharing saves nothing
_ACCELERATOR_CELLS_PER_CALL = 4096
_TURN_TOKENS = 10  # for estimates: the template's own and the prefill. Half of a question is shared with others.
_TRIAL_QUESTION_TOKENS = 160
_FORMAT_SETTINGS = ("lead_in", "format_instruction")
_LOG = logging.getLogger("spurious")


class _Query(NamedTuple):
    transcript: Transcript
    cell: Cell
    prompt: Prompt
    max_length: int  # of a sampled reply; 0 reads the first token's probabilities


class LocalModel:
    def __init__(self, request: ModelRequest, saved: Identity | None = None) -> None:
        self.checkpoint = checkpoint = find_checkpoint(request.name, saved)
        saved_settings = saved.settings if saved is not None and saved.weights == checkpoint.weights else {}
        self._device, self._config = resolve_device(request.device), load_config(checkpoint)
        self._text_config = self._config.get_text_config()
        self._requested_dtype = request.dtype or (str(saved_settings["dtype"]) if "dtype" in saved_settings else None)
        self._dtype = self.get_dtype(self._device.type)
        self.tokenizer = load_tokenizer(checkpoint)
        self._configure(request, checkpoint, saved if saved_settings else None)

    def _configure(self, request: ModelRequest, checkpoint: Checkpoint, saved: Identity | None) -> None:
        """The part of initialization that reads no file. The reply format of `saved` is reused."""
        saved_settings = saved.settings if saved else {}
        self._template = ChatTemplate(self.tokenizer, request.name)
        self._render = lru_cache(maxsize=2 * ACCELERATOR_CONCURRENCY)(self._template.render_transcript)
        self.decode_token = cache(lambda token: self.tokenizer.decode([token]))
        self._max_reply_length = request.reply_tokens
        self._batcher = CallBatcher(self._answer_calls)
        self._request, read = request, "probabilities" if request.read == "auto" else request.read
        if saved is not None and request.read == "auto" and "format_instruction" in saved_settings:
            read = saved.read  # Its trial may have chosen samples.
        spec = request.spec if checkpoint.commit else f"hf/{checkpoint.name}"
        settings: dict[str, Setting] = {"dtype": self._dtype}
        if self._template.adaptations:
            settings["template"] = self._template.adaptations
        self._identity = Identity(spec, checkpoint.weights, read, request.temperature, settings)
        has_saved_prefill = saved is not None and "lead_in" in saved_settings and saved.read == read
        self._saved_format = {
            name: saved_settings[name] for name in _FORMAT_SETTINGS if has_saved_prefill and name in saved_settings
        }
        self.limits = self.get_limits(self.presumed_identity)

    def get_limits(self, identity: Identity) -> Limits:
        is_cpu, read = self._device.type == "cpu", identity.read
        return Limits(
            cells_per_call=(512 if read == "probabilities" else 128) if is_cpu else _ACCELERATOR_CELLS_PER_CALL,
            concurrency=1
            if is_cpu and not (self._request.has_few_cells and read == "sample")
            else ACCELERATOR_CONCURRENCY,
            context_tokens=getattr(self._text_config, "max_position_embeddings", None),
            supports_batching=True,
            has_zero_marginal_cost=read == "probabilities",
            supports_prefill=True,
            needs_format_instruction=read == "sample" or "format_instruction" in identity.settings,
        )

    @cached_property
    def identity(self) -> Identity:
        read, settings = (
            (self._identity.read, self._saved_format) if self._saved_format else self._detect_reply_format()
        )
        identity = replace(self._identity, read=read, settings=self._identity.settings | settings)
        self.limits = self.get_limits(identity)
        return identity

    @property
    def presumed_identity(self) -> Identity:
        """The identity as far as it is known without loading the weights."""
        return self.identity if self._saved_format else self._identity

    @property
    def layer_count(self) -> int:
        return int(self._text_config.num_hidden_layers)

    @cached_property
    def network(self) -> Any:
        return load_network(self.checkpoint, self._device, self._dtype)

    @cached_property
    @translate_memory_errors()
    def decoder_choice(self) -> DecoderChoice:
        [prompt] = self._build_prompts(NEUTRAL_TRANSCRIPT, TRIAL_CELLS[:1], "", 1)
        return choose_decoder(self.network, [*prompt.suffix, *prompt.prefix])

    @cached_property
    def decoder(self) -> Decoder:
        if warning := self.describe_fallback():
            _LOG.warning(warning)
        return create_decoder(self.decoder_choice.decoder_class, self.network)

    def describe_fallback(self) -> str | None:
        """Return a warning if the model cannot use the fast path."""
        choice = self.decoder_choice
        if choice.fallback_reason is None:
            return None
        cost = "a whole forward pass" if choice.decoder_class is PlainDecoder else "a copy of the transcript's cache"
        return f"{self._identity.spec} takes the slow path, with {cost} for each question: {choice.fallback_reason}."

    def get_dtype(self, device_type: str) -> str:
        """Return the dtype that this model would use on a device of `device_type`."""
        return resolve_dtype(self._requested_dtype, device_type, self._config)

    def quote(self, transcript: Transcript, cells: Sequence[Cell]) -> Quote:
        """Token counts are approximate, since tokenizing would limit how many workers one process can feed."""
        config, prefix_length = self._text_config, transcript.tokens + _TURN_TOKENS * len(transcript.messages)
        output_count = len(cells) * (self._max_reply_length if self._identity.read == "sample" else 1)
        prompt_count = prefix_length + sum(_TURN_TOKENS + len(cell.question) // 8 for cell in cells)
        # Accurate to an order of magnitude. An accelerator's rate is that of one of its concurrent calls.
        token_flops = config.num_hidden_layers * config.hidden_size * (24 * config.hidden_size + 6 * prefix_length)
        flop_rate = 1.5e11 * torch.get_num_threads() if self._device.type == "cpu" else 2e13
        seconds = (prompt_count + output_count) * token_flops / flop_rate
        return Quote(prompt_tokens=prompt_count, output_tokens=output_count, seconds=seconds)

    def count_tokens(self, transcript: Transcript) -> int:
        return len(self._render(transcript.messages).prefix) + _TURN_TOKENS

    async def ask(self, transcript: Transcript, cells: Sequence[Cell]) -> Sequence[Reading]:
        reply_length = self._max_reply_length if self.identity.read == "sample" else 0
        lengths = [WORD_TOKENS if cell.prefill else reply_length for cell in cells]
        prompts = self._build_prompts(transcript, cells, self._get_prefill(), max([1, *lengths]))
        queries = [_Query(transcript, *values) for values in zip(cells, prompts, lengths, strict=True)]
        return await self._batcher.submit(queries)

    def encode_questions(self, transcript: Transcript, questions: Sequence[str]) -> list[Prompt]:
        """Return the tokens up to the start of each answer."""
        return self._build_prompts(transcript, list(map(Cell, questions)), self._get_prefill(), 1)

    def encode_last_reply(self, transcript: Transcript) -> tuple[list[int], int]:
        return self._template.encode_last_reply(transcript.messages)

    def _get_prefill(self) -> str:
        return str(self.identity.settings["lead_in"])

    def _build_prompts(self, transcript: Transcript, cells: Sequence[Cell], prefill: str, length: int) -> list[Prompt]:
        rendered = self._render(transcript.messages)
        suffixes = self._template.encode_suffixes(rendered, [(cell.question, prefill + cell.prefill) for cell in cells])
        token_count = len(rendered.prefix) + max(map(len, suffixes), default=0) + length
        if self.limits.context_tokens is not None and token_count > self.limits.context_tokens:
            raise InputError(
                f"{transcript.id} and a question take {token_count:,} tokens, and the model's context length is "
                f"{self.limits.context_tokens:,}. Shorten the question, or lower --max-tokens."
            )
        if (token := max(chain(rendered.prefix, *suffixes), default=0)) >= self._text_config.vocab_size:
            raise InputError(
                f"The tokenizer of {self._identity.spec} gives token {token:,} ({self.decode_token(token)!r}), and the "
                f"model has only {self._text_config.vocab_size:,} embeddings. Use its own tokenizer."
            )
        return [Prompt(rendered.prefix, suffix) for suffix in suffixes]

    def _answer_calls(self, calls: list[list[_Query]]) -> list[list[Reading]]:
        readings: dict[int, Any] = {}
        for max_length in sorted({query.max_length for call in calls for query in call}):
            queries = [query for call in calls for query in call if query.max_length == max_length]
            results = self._sample(queries) if max_length else self._read_probabilities([q.prompt for q in queries])
            readings[max_length] = iter(results)
        return [[next(readings[query.max_length]) for query in call] for call in calls]

    @torch.inference_mode()
    @translate_memory_errors()
    def _read_probabilities(self, prompts: Sequence[Prompt]) -> list[Reading]:
        tokens, logprobs = compute_top_logprobs(self.decoder, prompts, self._identity.temperature, TOP_TOKENS)
        exact = logprobs.double().numpy()
        residuals = (1 - logprobs.double().exp().sum(-1)).clamp(min=0).tolist()
        return [
            Reading(
                top_logprobs=tuple(zip(map(self.decode_token, ids), values, strict=True)), residual_probability=residual
            )
            for ids, values, residual in zip(tokens.tolist(), exact.round(5).tolist(), residuals, strict=True)
        ]

    @torch.inference_mode()
    @translate_memory_errors()
    def _sample(self, queries: Sequence[_Query]) -> list[Reading]:
        prompts, max_length = [query.prompt for query in queries], queries[0].max_length
        answers: dict[int, str] = {}

        def is_finished(index: int, reply: list[int]) -> bool:
            if reply[-1] in self._stop_tokens:
                return True
            # A longer limit asks for free text, and a cell with an opening asks for a word.
            if max_length > REPLY_TOKENS or queries[index].cell.prefill or not self._may_end_sentence(reply):
                return False
            text = self._decode_reply(prompts[index], reply)
            if (end := find_answer_end(text, queries[index].cell.question)) is not None:
                answers[index] = text[:end]
            return end is not None

        seeds = [_derive_seed(query.transcript, query.cell) for query in queries]
        replies = sample_replies(self.decoder, prompts, seeds, self._identity.temperature, max_length, is_finished)
        return [
            Reading(answers.get(index) or query.cell.prefill + self._decode_reply(query.prompt, reply))
            for index, (query, reply) in enumerate(zip(queries, replies, strict=True))
        ]

    def _may_end_sentence(self, reply: list[int]) -> bool:
        """A cheap test that avoids decoding every reply at every step."""
        return not {".", "!", "\n"}.isdisjoint("".join(map(self.decode_token, reply[-2:])))

    def _decode_reply(self, prompt: Prompt, reply: list[int]) -> str:
        """Decode after the prompt's last token, because some tokenizers drop a leading space."""
        tokens = [prompt.suffix[-1], *(token for token in reply if token not in self._stop_tokens)]
        return str(self.tokenizer.decode(tokens).removeprefix(self.decode_token(tokens[0])))

    @cached_property
    def _stop_tokens(self) -> set[int]:
        configured = self.network.generation_config.eos_token_id
        return {self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])} - {None}

    def _detect_reply_format(self) -> tuple[OutputMode, dict[str, Setting]]:
        """Return the output mode, the text that starts each reply, and any need for the format instruction."""

        def ask(transcript: Transcript, cells: Sequence[Cell], has_prefill: bool) -> list[Reading]:
            return self._read_probabilities(
                self._build_prompts(transcript, cells, prefill + ASSISTANT_PREFILL * has_prefill, 1)
            )

        prefill, request = self._template.answer_header, self._request
        first_token = ask(NEUTRAL_TRANSCRIPT, TRIAL_CELLS[:1], False)[0].top_logprobs[0][0]
        for opener, closer in SKIP_REASONING.items():
            if first_token == opener or (len(first_token) > 2 and opener.startswith(first_token)):
                prefill += opener + closer
        max_tokens = (self.limits.context_tokens or math.inf) - _TRIAL_QUESTION_TOKENS
        trial = AnswerTrial(ask, [row for row in request.trial_transcripts if self.count_tokens(row) < max_tokens])
        if self._identity.read == "sample" or not (request.needs_prefill or trial.needs_prefill()):
            return self._identity.read, {"lead_in": prefill}
        if trial.is_answered(has_prefill=True, has_instruction=False):
            return "probabilities", {"lead_in": prefill + ASSISTANT_PREFILL}
        if request.read != "auto" or trial.is_answered(has_prefill=True, has_instruction=True):
            return "probabilities", {"lead_in": prefill + ASSISTANT_PREFILL, "format_instruction": True}
        return "sample", {"lead_in": prefill, "format_instruction": True}


def _derive_seed(transcript: Transcript, cell: Cell) -> int:
    return int.from_bytes(hashlib.sha256(repr((transcript.digest, *cell)).encode()).digest()[:8], signed=True)
