"""Tokenization of a transcript and its questions with the model's own chat template."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from spurious.errors import InputError
from spurious.models.assistant_prefill import SKIP_REASONING
from spurious.models.local.message_formats import TEMPLATE_ERRORS, Turn, detect_formats
from spurious.transcripts.transcript import Message

# Unicode noncharacters, which no text should contain.
_TOKEN_BOUNDARY = "\ufdd0"
_QUESTION_MARKER = "\ufdd1"
_REPLY_MARKER = "\ufdd2"

# A question is tokenized with this much preceding text, and may merge with that text's last tokens.
_CONTEXT_CHARACTERS = 120
_MERGEABLE_TOKENS = 2

# Printing the current date would change every response overnight. Transformers passes no callables to a template, so
# a macro shadows its `strftime_now`.
_FIXED_DATE = datetime(2026, 1, 1)
_DATE_DIRECTIVES = {f"%{code}": _FIXED_DATE.strftime(f"%{code}") for code in "aAbBdHIjmMpSyYzZ"} | {"%-d": "1"}
_DATE_FILTERS = "".join(f" | replace({directive!r}, {text!r})" for directive, text in _DATE_DIRECTIVES.items())
_DATE_MACRO = "{% macro strftime_now(format) %}{{ format" + _DATE_FILTERS + " }}{% endmacro %}{{ '' }}"


@dataclass(frozen=True)
class RenderedTranscript:
    prefix: list[int]  # the tokens that all questions share
    text_before_question: str
    text_after_question: str


class ChatTemplate:
    def __init__(self, tokenizer: Any, model_name: str) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                f"hf/{model_name} has no chat template, so it cannot read a conversation. Use an instruct model."
            )
        self._tokenizer, self._model_name = tokenizer, model_name
        if isinstance(tokenizer.chat_template, dict) and "default" not in tokenizer.chat_template:
            raise InputError(f'hf/{model_name} has several chat templates, and none is named "default".')
        source = tokenizer.get_chat_template()
        self._source = _DATE_MACRO + source if "strftime_now" in source else source
        self._variables = _get_thinking_variables(source)
        control_tokens = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content.strip()) > 1 and (token.special or token.content in source)
        ]
        self._control_pattern = re.compile("|".join(map(re.escape, control_tokens)) or "(?!)")
        self._formats = detect_formats(self._render_turns)
        if not self._formats:
            raise InputError(
                f"The chat template of hf/{model_name} rejects or omits plain user and assistant messages."
            )

    def render_transcript(self, messages: Sequence[Message]) -> RenderedTranscript:
        before, _, after = self._render_messages(messages).rpartition(_QUESTION_MARKER)
        return RenderedTranscript(self._encode([before])[0][:-_MERGEABLE_TOKENS], before[-_CONTEXT_CHARACTERS:], after)

    def encode_suffixes(self, transcript: RenderedTranscript, turns: Sequence[tuple[str, str]]) -> list[list[int]]:
        """Return the tokens that follow `transcript.prefix`, for each pair of question and assistant prefill."""
        before, after = transcript.text_before_question, transcript.text_after_question
        texts = {turn: before + self._escape_control_tokens(turn[0]) + after + turn[1] for turn in dict.fromkeys(turns)}
        context, *encoded = self._encode([before, *texts.values()])
        tokens_by_turn = dict(zip(texts, encoded, strict=True))
        return [tokens_by_turn[turn][max(0, len(context) - _MERGEABLE_TOKENS) :] for turn in turns]

    def encode_last_reply(self, messages: Sequence[Message]) -> tuple[list[int], int]:
        """Return the tokens up to the end of the last message's text, and the index of that text's first token."""
        marked = replace(messages[-1], content=f"{_REPLY_MARKER}{messages[-1].content.strip()}{_REPLY_MARKER}")
        *earlier, text, _ = self._render_messages([*messages[:-1], marked]).split(_REPLY_MARKER)
        before, tokens = self._encode(["".join(earlier), "".join(earlier) + text])
        # The reply's first token may include the preceding space.
        return tokens, min(len(before) - (tokens[: len(before)] != before), len(tokens) - 1)

    @cached_property
    def answer_header(self) -> str:
        """The text between the generation prompt and a final answer: a channel name, or the end of reasoning."""
        question = self._formats[0].build_turns([Message("user", _QUESTION_MARKER)])
        reply = self._formats[0].build_turns([Message("assistant", _REPLY_MARKER)])
        prompt = self._render_turns(question).rpartition(_QUESTION_MARKER)[2]
        with suppress(*TEMPLATE_ERRORS):
            answered = self._render_turns(question + reply, add_generation_prompt=False)
            between = answered.rpartition(_QUESTION_MARKER)[2].partition(_REPLY_MARKER)[0]
            header = between.removeprefix(prompt)
            if between.startswith(prompt) and header.strip() and "<think>" not in header:
                return header
        return next((close for opener, close in SKIP_REASONING.items() if prompt.rstrip().endswith(opener)), "")

    @cached_property
    def adaptations(self) -> str:
        """What this template needs beyond plain messages, or "". It changes the prompts, so it is in the identity."""
        preferred, names = self._formats[0], []
        if preferred.has_typed_parts:
            names.append("typed_parts")
        if preferred.tool_layout.startswith("sequential"):
            names.append(preferred.tool_layout)
        if preferred.argument_encoding != "object":
            names.append(preferred.argument_encoding)
        if preferred.has_null_content:
            names.append("null_content")
        return " ".join(names + [name for name in sorted(self._variables) if self._uses_variable(name)])

    def _uses_variable(self, name: str) -> bool:
        """Return whether the template's output depends on a thinking variable other than the standard one."""
        others = {key: value for key, value in self._variables.items() if key != name}
        turns = self._formats[0].build_turns([Message("user", _QUESTION_MARKER)])
        return name != "enable_thinking" and self._render_turns(turns) != self._render_turns(turns, variables=others)

    def _render_messages(self, messages: Sequence[Message]) -> str:
        messages = [*messages, Message("user", _QUESTION_MARKER)]
        cause = "it omits a message"
        for message_format in self._formats:
            try:
                text = self._render_turns(message_format.build_turns(messages))
            except TEMPLATE_ERRORS as error:
                cause = str(error)
                continue
            if message_format.render_losslessly(self._render_turns, messages):
                return text
        raise InputError(f"The chat template of hf/{self._model_name} cannot render a transcript: {cause}")

    def _render_turns(
        self, turns: list[Turn], add_generation_prompt: bool = True, variables: dict[str, Any] | None = None
    ) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                self._escape_control_tokens(turns),
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **(variables or self._variables),
            )
        )

    def _escape_control_tokens(self, value: Any) -> Any:
        """Insert a token boundary in any text that spells a control token, so that it is tokenized as plain text."""
        escape = self._escape_control_tokens
        if isinstance(value, str):
            return self._control_pattern.sub(lambda match: match[0][0] + _TOKEN_BOUNDARY + match[0][1:], value)
        if isinstance(value, dict):
            return {escape(key): escape(item) for key, item in value.items()}
        return list(map(escape, value)) if isinstance(value, list) else value

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        split_texts = [text.split(_TOKEN_BOUNDARY) for text in texts]
        pieces = [piece for text in split_texts for piece in text]
        encoded = iter(self._tokenizer(pieces, add_special_tokens=False, return_attention_mask=False)["input_ids"])
        return [[token for _ in text for token in next(encoded)] for text in split_texts]


def _get_thinking_variables(source: str) -> dict[str, Any]:
    """Return the template variables that disable thinking, or that minimize it where it cannot be disabled."""
    variables: dict[str, Any] = {"enable_thinking": False}
    if "enable_thinking" not in source:
        effort = "none" if re.search(r"""["']none["']""", source) else "low"
        variables |= {"thinking": False, "thinking_budget": 0, "reasoning_effort": effort, "reasoning_strength": "low"}
    return variables
