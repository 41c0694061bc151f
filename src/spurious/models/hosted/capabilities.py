"""Capability detection: a few trial requests that determine what a model accepts, whatever its name."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from spurious.errors import InputError
from spurious.models.assistant_prefill import (
    ASSISTANT_PREFILL,
    FORMAT_INSTRUCTION,
    NEUTRAL_TRANSCRIPT,
    TRIAL_CELLS,
    AnswerTrial,
    starts_with_preamble,
)
from spurious.models.hosted.connection import Connection
from spurious.models.hosted.endpoint import Endpoint
from spurious.models.hosted.families import UNKNOWN_FAMILY, ModelFamily, get_model_family
from spurious.models.hosted.providers import PROVIDERS, Provider
from spurious.models.hosted.request_options import RequestOptions, get_reasoning_effort
from spurious.models.protocol import Cell, Reading, TrialCallFailed, Usage
from spurious.models.request import MAX_REASONING_TOKENS, ModelRequest
from spurious.transcripts.transcript import Message, ToolCall, Transcript

TRUNCATION_PHRASE = "read only"  # identifies a truncated prompt in `Reading.detail`

_TRIAL_CELL = Cell(TRIAL_CELLS[0].question + FORMAT_INSTRUCTION)
_PADDING_WORD_COUNT = 200
_MAX_PREFILL_TOKENS = 5  # If the prefill adds more prompt tokens, the server rendered it as a complete turn.
_MIN_CACHED_TOKENS = 512  # No provider caches a shorter prefix.
# In order of preference. A line break changes the prompt least, but a server may reject a part of only whitespace.
_BREAKPOINT_UPDATES = [
    {"markers": True, "explicit_cache": is_explicit, "question_prefix": prefix}
    for is_explicit in (True, False)
    for prefix in ("\n", "Question: ")
]
_TOOL_WORD_COUNT = 100  # in each of the call and the result
_TOOL_TRANSCRIPT = Transcript(
    "check",
    (
        NEUTRAL_TRANSCRIPT.messages[0],
        Message("assistant", "", (ToolCall("call00001", "echo", f'{{"text": "{"and " * _TOOL_WORD_COUNT}"}}'),)),
        Message("tool", "and " * _TOOL_WORD_COUNT, tool_call_id="call00001"),
        NEUTRAL_TRANSCRIPT.messages[1],
    ),
)


@dataclass
class CapabilityDetector:
    request: ModelRequest
    endpoint: Endpoint
    connection: Connection
    send_trial: Callable[[RequestOptions, str, Transcript, Cell], Reading]  # takes the model's reported name
    _options: RequestOptions = field(default_factory=RequestOptions, init=False)  # the last that were accepted
    _response: Reading = field(default_factory=Reading, init=False)  # to the neutral transcript, with those options
    _reported_name: str = field(default="", init=False)

    def detect_options(self, longest_transcript: Transcript) -> tuple[RequestOptions, str]:
        """Return the options that the model accepts, and the model name that the server reports."""
        request, was_self_hosted = self.request, self._is_self_hosted
        self._find_base_options()
        if self._is_self_hosted != was_self_hosted:  # The response named a closed model.
            self._find_base_options()
        self._options = self._update_options({"one_slot": "llama.cpp" in self.connection.server_name})
        if upstream := _get_usage(self._response).served_by.partition(" via ")[2]:
            self._apply_first_accepted({"upstream": upstream.lower().replace(" ", "-")}, {"upstream": upstream})
        self._detect_tool_support()
        self._detect_cache(longest_transcript)
        if self._is_self_hosted:
            # Ollama accepts `top_k` and `min_p`, and ignores them.
            modes = ["nucleus"] if self._is_ollama else ["all", "generation_config", "nucleus"]
            self._apply_first_accepted(*({"sampling": mode} for mode in modes))
        if can_request_logprobs(request) and not self._options.reasoning_tokens:
            self._apply_first_accepted({"top_logprobs": 20}, {"top_logprobs": 5})
        if self._options.top_logprobs:
            self._options = self._choose_reply_format()
        if request.read == "probabilities" and not self._options.top_logprobs:
            cause = "" if request.temperature == 1 else f" at temperature {request.temperature} (1 is required)"
            cause = " while it reasons" if self._options.reasoning_tokens else cause
            raise InputError(f"{request.spec} returns no log-probabilities{cause}. Use --read sample.")
        if self._is_self_hosted and longest_transcript.messages:
            self._validate_context_length(longest_transcript)
        return self._options, _get_usage(self._response).served_by

    @property
    def _provider(self) -> Provider:
        return PROVIDERS[self.request.provider]

    @property
    def _family(self) -> ModelFamily:
        return get_model_family(self._reported_name, self.request.name)

    @property
    def _is_ollama(self) -> bool:
        return "fp_ollama" in self.connection.server_name

    @property
    def _is_self_hosted(self) -> bool:
        is_unknown = self._family is UNKNOWN_FAMILY and not self._options.detected_marker
        return is_unknown and (self._provider.is_self_hosted or not self.endpoint.is_official)

    def _send(
        self, options: RequestOptions, transcript: Transcript = NEUTRAL_TRANSCRIPT, cell: Cell = _TRIAL_CELL
    ) -> Reading:
        response = self.send_trial(options, self._reported_name, transcript, cell)
        self._reported_name = self._reported_name or _get_usage(response).served_by.partition(" via ")[0]
        return response

    def _send_optional(self, options: RequestOptions, transcript: Transcript, cell: Cell = _TRIAL_CELL) -> Reading:
        """Count a server error as a rejection. That is how some servers report an exception in their chat template."""
        try:
            return self._send(options, transcript, cell)
        except TrialCallFailed:
            return Reading(missing="rejected")

    def _update_options(self, update: dict[str, Any]) -> RequestOptions:
        return self._options.model_copy(update=update)

    def _apply_first_accepted(self, *updates: dict[str, Any]) -> None:
        for options in map(self._update_options, updates):
            if (response := self._send(options)).missing not in ("rejected", "no_probabilities"):
                self._options, self._response = options, response
                return

    def _find_base_options(self) -> None:
        """Find accepted options with the requested reasoning effort, or else the lowest."""
        request, rejections, is_reasoning_forced = self.request, [], False
        for options in self._iter_base_options():
            response = self._send(options)
            usage = _get_usage(response)
            has_reasoning = usage.reasoning_tokens or response.missing == "reasoning"
            has_reasoning = has_reasoning or "<think>" in (response.reply or "")
            if response.missing == "rejected":
                rejections.append((options, response.detail))
                continue
            if has_reasoning and not options.reasoning_tokens:
                is_reasoning_forced = True
                continue
            if response.missing == "reasoning":
                raise InputError(f"{request.spec} did not answer a trial question. {response.detail}")
            if request.reasoning_effort not in (None, "none") and self._is_self_hosted and not has_reasoning:
                raise InputError(f"{request.spec} ignores --reasoning-effort {request.reasoning_effort}. Omit it.")
            if options.reasoning_tokens:
                options = options.model_copy(update={"reasoning_tokens": max(1, usage.output_tokens)})
            self._options, self._response = options, response
            return
        if is_reasoning_forced and request.reasoning_effort == "none":
            raise InputError(f"{request.spec} always reasons. Omit --reasoning-effort none, to use its lowest effort.")
        _, detail = min(rejections, key=lambda rejection: _rank_rejection(*rejection))
        raise InputError(f"Every trial request to {request.spec} failed. {detail}")

    def _iter_base_options(self) -> Iterator[RequestOptions]:
        request, provider, is_self_hosted = self.request, self._provider, self._is_self_hosted
        modes = (provider.self_hosted_reasoning_modes if is_self_hosted else ()) + provider.reasoning_modes
        # Each is a value of `RequestOptions.reasoning`, and whether the model may reason.
        candidates = [*((mode, get_reasoning_effort(mode) != "none") for mode in modes), ("", False), ("", True)]
        if request.reasoning_effort == "none":
            candidates = [(mode, may_reason) for mode, may_reason in candidates if not may_reason]
        elif request.reasoning_effort:
            candidates = [(f"{provider.effort_style} {request.reasoning_effort}", True)]
        # Self-hosted servers may ignore max_completion_tokens, and then generate without a limit.
        limit_fields = sorted(provider.limit_fields, key=lambda name: (name == "max_tokens") != is_self_hosted)
        routes: list[dict[str, Any]] = [] if request.responses_api else [{"limit_field": name} for name in limit_fields]
        routes += [{"responses_api": True}] if provider.has_responses_api else []
        max_tokens = request.max_reasoning_tokens or MAX_REASONING_TOKENS
        reasoning = {"reasoning_tokens": 1, "max_reasoning_tokens": max_tokens}
        for route in routes:
            for mode, may_reason in candidates:
                yield RequestOptions.model_validate({"reasoning": mode, **route, **(reasoning if may_reason else {})})

    def _detect_cache(self, transcript: Transcript) -> None:
        family, is_messages = self._family, self._provider.protocol == "messages"
        if family.cache_marker == "breakpoint" and not is_messages:
            self._apply_first_accepted(*_BREAKPOINT_UPDATES)
        elif family.cache_marker or family.calls_per_minute or is_messages:
            self._apply_first_accepted({"markers": True})
        is_free = self._options.one_slot or self._is_ollama
        if family is not UNKNOWN_FAMILY or is_free or transcript.tokens < _MIN_CACHED_TOKENS:
            return
        updates = [] if is_messages else [{"detected_marker": "breakpoint", **_BREAKPOINT_UPDATES[0]}]
        updates += [] if self._options.responses_api else [{"detected_marker": "cache_control", "markers": True}]
        for options in map(self._update_options, updates):
            # A new prefix must be written. A hit alone could come from an automatic cache that ignores the marker.
            unseen = _pad_transcript(transcript, secrets.token_hex(4) + " ")
            written_tokens = _get_usage(self._send_optional(options, unseen)).written_tokens
            if written_tokens and _get_usage(self._send(options, unseen, TRIAL_CELLS[1])).cached_tokens:
                self._options = options
                return

    def _detect_tool_support(self) -> None:
        """Write tool calls as text if the server rejects them, or if its chat template omits the calls or results."""
        response = self._send_optional(self._options, _TOOL_TRANSCRIPT)
        token_count, base_count = _get_usage(response).prompt_tokens, _get_usage(self._response).prompt_tokens
        if response.missing == "rejected" or (token_count and token_count - base_count < 1.6 * _TOOL_WORD_COUNT):
            self._options = self._update_options({"tools_as_text": True})

    def _choose_reply_format(self) -> RequestOptions:
        """Add a prefill and the format instruction, as `hf/` does. If the first token is no answer, sample."""
        request, options, prefilled = self.request, self._options, self._update_options({"lead_in": ASSISTANT_PREFILL})

        def ask(transcript: Transcript, cells: Sequence[Cell], has_prefill: bool) -> list[Reading]:
            return [self._send(prefilled if has_prefill else options, transcript, cell) for cell in cells]

        def supports_prefill() -> bool:
            plain, response = (self._send(candidate, cell=TRIAL_CELLS[0]) for candidate in (options, prefilled))
            added_tokens = _get_usage(response).prompt_tokens - _get_usage(plain).prompt_tokens
            return not response.missing and 0 < added_tokens <= _MAX_PREFILL_TOKENS

        trial, can_sample = AnswerTrial(ask, request.trial_transcripts), request.read == "auto"
        if self._is_self_hosted and not (request.needs_prefill or trial.needs_prefill()):
            return options
        if self._is_self_hosted and supports_prefill():
            if trial.is_answered(has_prefill=True, has_instruction=False):
                return prefilled
            if not can_sample or trial.is_answered(has_prefill=True, has_instruction=True):
                return prefilled.model_copy(update={"format_instruction": True})
        elif not can_sample or (
            not starts_with_preamble([self._response]) and trial.is_answered(has_prefill=False, has_instruction=True)
        ):
            return options
        return self._update_options({"top_logprobs": 0})

    def _validate_context_length(self, transcript: Transcript) -> None:
        """Raise `InputError` if padding the start of `transcript` does not increase the reported prompt tokens."""
        response = self._send(self._options, transcript)
        padded_response = self._send(self._options, _pad_transcript(transcript, "and " * _PADDING_WORD_COUNT))
        token_count, padded_count = _get_usage(response).prompt_tokens, _get_usage(padded_response).prompt_tokens
        ignores_padding = token_count and padded_count and padded_count - token_count < _PADDING_WORD_COUNT / 2
        if TRUNCATION_PHRASE in response.detail or ignores_padding:
            raise InputError(
                f"{self.endpoint.host} silently truncates a transcript of about {transcript.tokens:,} tokens. "
                "Raise the server's context length, or lower --max-tokens."
            )


def can_request_logprobs(request: ModelRequest) -> bool:
    # Servers differ on whether they compute log-probabilities before or after temperature scaling.
    return PROVIDERS[request.provider].supports_logprobs and request.read != "sample" and request.temperature == 1


def _rank_rejection(options: RequestOptions, detail: str) -> tuple[bool, bool]:
    """Rank lowest a rejection that the trial's own choice of route, limit field or reasoning mode did not cause."""
    blames_route = "status 404" in detail if options.responses_api else "v1/responses" in detail
    return blames_route or options.limit_field in detail, bool(options.reasoning)


def _pad_transcript(transcript: Transcript, padding: str) -> Transcript:
    """Put `padding` at the start of the first user message."""
    messages = list(transcript.messages)
    index = next(index for index, message in enumerate(messages) if message.role == "user")
    messages[index] = replace(messages[index], content=padding + messages[index].content)
    return replace(transcript, messages=tuple(messages))


def _get_usage(response: Reading) -> Usage:
    return response.usage or Usage()
