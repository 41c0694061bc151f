"""The `Model` implementation for HTTP APIs."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from pydantic import ValidationError

from spurious.errors import InputError
from spurious.models.hosted.capabilities import TRUNCATION_PHRASE, CapabilityDetector, can_request_logprobs
from spurious.models.hosted.connection import Connection
from spurious.models.hosted.endpoint import Endpoint, resolve_endpoint
from spurious.models.hosted.families import FAMILIES_BY_MARKER, UNKNOWN_FAMILY, ModelFamily, get_model_family
from spurious.models.hosted.prices import PriceList
from spurious.models.hosted.protocols import PROTOCOLS, ApiProtocol
from spurious.models.hosted.providers import PROVIDERS, JsonObject, Provider
from spurious.models.hosted.request_options import RequestOptions
from spurious.models.protocol import (
    REPLY_TOKENS,
    WORD_TOKENS,
    AttemptFailed,
    Cell,
    Identity,
    Limits,
    Model,
    Quote,
    Reading,
    SendTrialCall,
    Usage,
)
from spurious.models.request import MAX_REASONING_TOKENS, ModelRequest
from spurious.text import replace_surrogates
from spurious.transcripts.tools import convert_tools_to_text
from spurious.transcripts.transcript import BYTES_PER_TOKEN, Transcript, get_total_size

_SERVED_AS_SEPARATOR = ", served as "  # part of `Identity.weights`, and so an input of `Identity.key`

_TEMPLATE_TOKENS_PER_MESSAGE = 4
_MAX_TEMPLATE_TOKENS_PER_MESSAGE = 32
_MAX_SERVER_PROMPT_TOKENS = 512  # a system prompt that the server adds
_EXPECTED_ANSWER_TOKENS = 4
# By effort, until a trial call has measured it.
_EXPECTED_REASONING_TOKENS = {"none": 0, "minimal": 100, "low": 200, "medium": 500, "high": 1000}
_MIN_OUTPUT_LIMIT = 16  # Some providers reject a smaller limit.
_SECONDS_PER_CALL = 1.0
_SECONDS_PER_OUTPUT_TOKEN = 0.02


@dataclass(frozen=True, eq=False)
class HostedModel:
    request: ModelRequest
    endpoint: Endpoint
    connection: Connection
    options: RequestOptions
    served_by: str | None = None  # None before capability detection
    reported_name: str = ""  # the model's name in its responses, which is known after the first trial call
    _prefix_token_counts: dict[str, int] = field(default_factory=dict, init=False)  # server-reported, by digest

    @property
    def host(self) -> str:
        return self.endpoint.host

    @cached_property
    def provider(self) -> Provider:
        return PROVIDERS[self.request.provider]

    @cached_property
    def family(self) -> ModelFamily:
        detected = FAMILIES_BY_MARKER.get(self.options.detected_marker)
        return detected or get_model_family(self.reported_name, self.request.name)

    @cached_property
    def _protocol(self) -> ApiProtocol:
        return PROTOCOLS["responses" if self.options.responses_api else self.provider.protocol]

    @cached_property
    def _price_list(self) -> PriceList:
        return PriceList(self.request, self.endpoint, self.family, self.reported_name)

    @cached_property
    def _wire_options(self) -> RequestOptions:
        """The options as they are sent. --no-cache removes the markers, and leaves the prompt and the identity."""
        return self.options if self.request.cache else self.options.model_copy(update={"markers": False})

    @cached_property
    def identity(self) -> Identity:
        location = "loopback" if self.endpoint.is_loopback else self.host
        return Identity(
            spec=self.request.spec,
            weights=f"{self.request.spec} at {location}{_SERVED_AS_SEPARATOR}{self.served_by}",
            read="probabilities" if self.options.top_logprobs else "sample",
            temperature=self.request.temperature,
            settings=self.options.model_dump(),
            address=self.endpoint.url,
        )

    @cached_property
    def limits(self) -> Limits:
        return Limits(
            concurrency=1 if self.options.one_slot else self.provider.max_concurrency,
            calls_per_minute_per_transcript=self.family.calls_per_minute if self.request.cache else None,
            cache_seconds=self.family.ttl_seconds,
            is_cache_best_effort=self.family.is_cache_best_effort,
            supports_prefill=bool(self.options.lead_in),
            needs_format_instruction=self.options.format_instruction or not self.options.lead_in,
        )

    def detect_capabilities(self, send_trial: SendTrialCall, longest: Transcript) -> Model:
        if self.served_by is not None:
            return self

        def send_with_options(options: RequestOptions, name: str, transcript: Transcript, cell: Cell) -> Reading:
            return send_trial(replace(self, options=options, reported_name=name), transcript, cell)

        detector = CapabilityDetector(self.request, self.endpoint, self.connection, send_with_options)
        return self.configure(*detector.detect_options(longest))

    def configure(self, options: RequestOptions, served_by: str) -> HostedModel:
        """Return this model with the result of capability detection."""
        return replace(self, options=options, served_by=served_by, reported_name=served_by.partition(" via ")[0])

    async def close(self) -> None:
        await self.connection.close()

    def quote(self, transcript: Transcript, cells: Sequence[Cell]) -> Quote:
        [cell] = cells
        reported_tokens, message_count = self._prefix_token_counts.get(transcript.digest), len(transcript.messages)
        prefix_tokens = reported_tokens or transcript.tokens + _TEMPLATE_TOKENS_PER_MESSAGE * message_count
        prompt_tokens = prefix_tokens + _estimate_question_tokens(cell)
        output_limit = self._get_output_limit(cell)
        output_tokens = self.options.reasoning_tokens + _EXPECTED_ANSWER_TOKENS + self._extra_reply_tokens
        seconds = _SECONDS_PER_CALL + output_tokens * _SECONDS_PER_OUTPUT_TOKEN
        prices = self._price_list.get_prices(prompt_tokens, self.request.service_tier)
        if prices is None:
            return Quote(None, None, None, None, prompt_tokens, output_tokens, seconds)
        # The byte count is an upper bound on the token count.
        max_prefix_tokens = reported_tokens or (
            get_total_size(transcript.messages)
            + _MAX_TEMPLATE_TOKENS_PER_MESSAGE * message_count
            + _MAX_SERVER_PROMPT_TOKENS
        )
        max_prompt_tokens = max_prefix_tokens + len(cell.question.encode()) + 2 * _MAX_TEMPLATE_TOKENS_PER_MESSAGE
        # A provider may serve a flex call at the standard price.
        max_tier = None if self.request.service_tier == "flex" else self.request.service_tier
        max_prices = self._price_list.get_prices(max_prompt_tokens, max_tier) or prices
        cached_tokens = self._count_cacheable_tokens(prefix_tokens)
        return Quote(
            expected=prices.compute_cost(prompt_tokens, cached_tokens, 0, output_tokens),
            first=prices.compute_cost(prompt_tokens, 0, cached_tokens, output_tokens),
            longest=prices.compute_cost(prompt_tokens, cached_tokens, 0, output_limit),
            worst=max_prompt_tokens * max(max_prices.input, max_prices.cache_write) + output_limit * max_prices.output,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            seconds=seconds,
            # Within 10% of `min_cached_tokens`, a miss is no evidence that the cache is broken.
            cached=self._count_cacheable_tokens(int(0.9 * prefix_tokens)) > 0 and prices.cache_read < prices.input,
        )

    async def ask(self, transcript: Transcript, cells: Sequence[Cell]) -> Sequence[Reading]:
        [cell] = cells
        prefill = self.options.lead_in + cell.prefill
        new_messages = self._protocol.serialize_question(cell.question, prefill, self._wire_options)
        fields = self.options.build_generation_fields(self.request.temperature, self._get_output_limit(cell))
        # Without their opening brackets, these two close the message list and the object that the prefix leaves open.
        suffix = f"{json.dumps(new_messages)[1:]},{json.dumps(fields)[1:]}".encode()
        body = self._serialize_prefix(transcript) + suffix
        payload, headers = await self.connection.post_json(self._protocol.path, body)
        try:
            response, usage = self._protocol.parse_response(payload)
        except KeyError, IndexError, TypeError, AttributeError, ValueError:
            raise AttemptFailed("passing", f"{self.host} returned a response with an unknown schema.") from None
        usage = replace(usage, dollars=self._compute_cost(usage, payload, headers, transcript, cell))
        self._validate_usage(usage, transcript, cell)
        missing, detail = response.missing, ""
        top_logprobs = response.top_logprobs[: self.options.top_logprobs]  # without an improbable chosen token
        if self.options.top_logprobs and not (missing or top_logprobs or cell.prefill):
            missing = "no_probabilities"
        elif missing == "reasoning" and self.options.reasoning_tokens:
            detail = (
                f"Reasoning used all {self.options.max_reasoning_tokens:,} output tokens before an answer. "
                "Raise --max-reasoning-tokens, or lower --reasoning-effort."
            )
        residual = max(0.0, 1 - sum(math.exp(logprob) for _, logprob in top_logprobs)) if top_logprobs else 0.0
        text = replace_surrogates(response.reply or "").removeprefix(prefill)  # llama-server echoes the prefill.
        return [Reading(cell.prefill + text, top_logprobs, residual, missing, detail, usage)]

    @property
    def _extra_reply_tokens(self) -> int:
        """A probe's answer is short. A caller that raises `reply_tokens` is assumed to use all of the increase."""
        return max(0, self.request.reply_tokens - REPLY_TOKENS)

    def _get_output_limit(self, cell: Cell) -> int:
        if self.options.reasoning_tokens:
            return self.options.max_reasoning_tokens + self._extra_reply_tokens
        if not self.options.top_logprobs:
            return self.request.reply_tokens
        if self.options.lead_in and not self.options.responses_api:
            return WORD_TOKENS if cell.prefill else 1
        return _MIN_OUTPUT_LIMIT

    def _count_cacheable_tokens(self, prefix_tokens: int) -> int:
        family = self.family
        is_enabled = self.request.cache and (self.options.markers or not family.cache_marker)
        if is_enabled and family.min_cached_tokens and prefix_tokens >= family.min_cached_tokens:
            return prefix_tokens - prefix_tokens % family.cache_block_tokens
        return 0

    @cached_property
    def _serialize_prefix(self) -> Callable[[Transcript], bytes]:
        """A memoized function from a transcript to the request's JSON up to the question."""

        @lru_cache(maxsize=1024)
        def serialize_prefix(transcript: Transcript) -> bytes:
            options = self._wire_options
            body: JsonObject = {"model": self.request.name, **self.provider.extra_fields}
            if self.request.service_tier:
                body["service_tier"] = self.request.service_tier
            if self.endpoint.is_official:
                body |= self.provider.official_extra_fields
            if self.provider.is_router:
                routing = {"only": [options.upstream], "allow_fallbacks": False} if options.upstream else {}
                body["provider"] = {"require_parameters": True, **routing}
            if options.markers and self.family.calls_per_minute and self.provider.protocol == "chat":
                body["prompt_cache_key"] = transcript.digest
            history = convert_tools_to_text(transcript.messages) if options.tools_as_text else transcript.messages
            body |= self._protocol.serialize_transcript(history, options, self.family)
            prefix = json.dumps(body, ensure_ascii=False).encode().removesuffix(b"]}")
            return prefix if prefix.endswith(b"[") else prefix + b","

        return serialize_prefix

    def _compute_cost(
        self, usage: Usage, payload: JsonObject, headers: Mapping[str, str], transcript: Transcript, cell: Cell
    ) -> float | None:
        """Return the cost in USD: as the server reports it, or by its token counts, or else the worst case."""
        with suppress(ValueError):
            reported_usd = usage.dollars or float(headers.get("x-litellm-response-cost", 0))
            # A gateway reports 0 for a model whose price it does not know.
            if 0 < reported_usd < math.inf and (self.request.price is None or any(self.request.price)):
                return reported_usd
        price_list = self._price_list
        if not self.reported_name:
            price_list = replace(self, reported_name=usage.served_by.partition(" via ")[0])._price_list
        prices = price_list.get_prices(usage.prompt_tokens, payload.get("service_tier") or self.request.service_tier)
        if prices is None or not usage.prompt_tokens:
            return self.quote(transcript, [cell]).worst
        return prices.compute_cost(usage.prompt_tokens, usage.cached_tokens, usage.written_tokens, usage.output_tokens)

    def _validate_usage(self, usage: Usage, transcript: Transcript, cell: Cell) -> None:
        """Raise `AttemptFailed` if `usage` shows another model or a truncated prompt. Record the prefix's length."""
        if self.served_by and usage.served_by and usage.served_by != self.served_by:
            raise AttemptFailed(
                "changed",
                f"{self.host} now serves {usage.served_by} instead of {self.served_by}, and their responses cannot be "
                "pooled. To use the new model, screen with a new --out, or score with --model.",
                usage=usage,
            )
        if not usage.prompt_tokens:
            return
        reported_tokens = self._prefix_token_counts.get(transcript.digest)
        min_tokens = 0.9 * reported_tokens if reported_tokens else _estimate_min_tokens(transcript)
        if usage.prompt_tokens < min_tokens - _MAX_TEMPLATE_TOKENS_PER_MESSAGE:
            raise AttemptFailed(
                "rejected",
                f"{self.host} {TRUNCATION_PHRASE} {usage.prompt_tokens:,} tokens of a transcript of about "
                f"{transcript.tokens:,}. Raise the server's context length, or lower --max-tokens.",
                usage=usage,
            )
        prefix_tokens = max(1, usage.prompt_tokens - _estimate_question_tokens(cell))
        self._prefix_token_counts.setdefault(transcript.digest, prefix_tokens)


def open_hosted_model(request: ModelRequest, stored_identity: Identity | None) -> HostedModel:
    """Create the model without sending a request. If `stored_identity` describes it, its options are reused."""
    if stored_identity is not None and stored_identity.spec != request.spec:
        stored_identity = None
    endpoint = resolve_endpoint(request, stored_identity.address if stored_identity else None)
    provider = PROVIDERS[request.provider]
    if request.service_tier and provider.protocol != "chat":
        raise InputError(f'{request.provider} does not support --service-tier "{request.service_tier}". Omit the flag.')
    if request.responses_api and not provider.has_responses_api:
        raise InputError(f"{request.provider} does not support --responses-api. Omit the flag.")
    connection = Connection(provider, endpoint, is_flex=request.service_tier == "flex")
    model = HostedModel(request, endpoint, connection, _presume_options(request))
    if stored_identity is None or request.read not in ("auto", stored_identity.read):
        return model
    try:
        stored_options = RequestOptions.model_validate(stored_identity.settings)
    except ValidationError:
        raise InputError(f"The saved settings of {stored_identity.spec} are invalid.") from None
    has_other_effort = request.reasoning_effort not in (None, stored_options.reasoning_effort)
    if has_other_effort or (request.responses_api and not stored_options.responses_api):
        return model
    if request.max_reasoning_tokens and stored_options.reasoning_tokens:
        stored_options = stored_options.model_copy(update={"max_reasoning_tokens": request.max_reasoning_tokens})
    restored_model = model.configure(stored_options, stored_identity.weights.partition(_SERVED_AS_SEPARATOR)[2])
    return restored_model if restored_model.identity.weights == stored_identity.weights else model


def _presume_options(request: ModelRequest) -> RequestOptions:
    """Return the options that the offline estimate assumes."""
    family = get_model_family(request.name)
    effort = request.reasoning_effort or ("low" if family.always_reasons else "none")
    max_tokens = request.max_reasoning_tokens or MAX_REASONING_TOKENS
    return RequestOptions(
        reasoning=f"{PROVIDERS[request.provider].effort_style} {effort}" if request.reasoning_effort else "",
        reasoning_tokens=min(max_tokens, _EXPECTED_REASONING_TOKENS.get(effort, MAX_REASONING_TOKENS)),
        max_reasoning_tokens=max_tokens,
        top_logprobs=20 if can_request_logprobs(request) and effort == "none" else 0,
        markers=family is not UNKNOWN_FAMILY,
        responses_api=request.responses_api,
    )


def _estimate_min_tokens(transcript: Transcript) -> float:
    """Return a lower bound for common tokenizers: 0.8 tokens per word, or one per 7 non-repeating characters."""
    text = " ".join(message.content for message in transcript.messages)
    character_count = len(re.sub(r"(.)\1\1+", r"\1", text, flags=re.DOTALL))
    return min(transcript.tokens, max(0.8 * len(text.split()), character_count / 7))


def _estimate_question_tokens(cell: Cell) -> int:
    return len(cell.question.encode()) // BYTES_PER_TOKEN + 2 * _TEMPLATE_TOKENS_PER_MESSAGE
