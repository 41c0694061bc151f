"""The request parameters that one hosted model accepts."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from spurious.models.hosted.providers import JsonObject, LimitField
from spurious.models.request import MAX_REASONING_TOKENS

_FULL_DISTRIBUTION_FIELDS: dict[str, JsonObject] = {
    "": {},
    "nucleus": {"top_p": 1},
    "all": {"top_p": 1, "top_k": -1, "min_p": 0},
    # Without `do_sample`, `transformers serve` decodes greedily at any temperature.
    "generation_config": {"top_p": 1, "generation_config": json.dumps({"do_sample": True, "top_k": 0, "min_p": None})},
}
_REASONING_SWITCHES: dict[str, JsonObject] = {
    "": {},
    "template off": {"chat_template_kwargs": {"enable_thinking": False}},
    "thinking disabled": {"thinking": {"type": "disabled"}},
    "thinking between tools": {"thinking": {"type": "between_tools"}},
}


def _omit_default(default: Any, **constraints: Any) -> Any:
    return Field(default, exclude_if=lambda value: value == default, **constraints)


class RequestOptions(BaseModel, frozen=True):
    """The result of capability detection, which runs and detectors store as `Identity.settings`.

    Field names and values are inputs of `Identity.key`. Renaming one, or adding one without `_omit_default`,
    invalidates every cached response.
    """

    reasoning: str = ""  # a key of _REASONING_SWITCHES, or a style and an effort, such as "router low"
    reasoning_tokens: Annotated[int, Field(ge=0)] = 0  # per response; positive if the model reasons
    limit_field: LimitField = "max_tokens"
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0  # 0 to sample completions
    sampling: Literal["", "nucleus", "all", "generation_config"] = ""  # the truncation samplers to disable
    markers: bool = False  # whether to send prompt cache markers
    explicit_cache: bool = False  # whether to disable OpenAI's implicit cache writes
    lead_in: str = ""  # the assistant prefill
    format_instruction: bool = _omit_default(False)  # needed even with the prefill
    upstream: str = ""  # the provider that OpenRouter is pinned to
    one_slot: bool = False  # llama-server has one cache per slot, so parallel calls would each compute the prefix.
    max_reasoning_tokens: int = _omit_default(MAX_REASONING_TOKENS, gt=0)
    responses_api: bool = _omit_default(False)
    question_prefix: str = _omit_default("")  # a first part of the question's message, which carries the cache marker
    detected_marker: Literal["", "breakpoint", "cache_control"] = _omit_default("")  # if no name identifies the model
    tools_as_text: bool = _omit_default(False)

    @property
    def reasoning_effort(self) -> str:
        return "default" if self.reasoning_tokens and not self.reasoning else get_reasoning_effort(self.reasoning)

    def build_reasoning_fields(self) -> JsonObject:
        if self.reasoning in _REASONING_SWITCHES:
            return _REASONING_SWITCHES[self.reasoning]
        style, _, effort = self.reasoning.rpartition(" ")
        if style == "router" or self.responses_api:
            return {"reasoning": {"effort": effort}}
        if style == "effort":
            return {"reasoning_effort": effort}
        thinking = {"thinking": {"type": "adaptive"}} if style == "adaptive" else {}
        return {"output_config": {"effort": effort}, **thinking}

    def build_generation_fields(self, temperature: float, max_output_tokens: int) -> JsonObject:
        limit_field = "max_output_tokens" if self.responses_api else self.limit_field
        fields = {limit_field: max_output_tokens, **self.build_reasoning_fields()}
        fields |= _FULL_DISTRIBUTION_FIELDS[self.sampling]
        return fields | {"temperature": temperature} if self.sampling or temperature != 1 else fields


def get_reasoning_effort(mode: str) -> str:
    """Return the effort that a value of `RequestOptions.reasoning` requests."""
    return "none" if mode in _REASONING_SWITCHES else mode.rpartition(" ")[2]
