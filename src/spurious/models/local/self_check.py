"""Choosing the fastest decoder that matches plain forward passes on the loaded network.

Rounding in bfloat16 is larger than the effect of a real bug, so the comparison is first made in float32. Windows and
RoPE limits are reduced for its duration, so that short prompts cross them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spurious.models.local.decoder import Decoder, Prompt, Tokens
from spurious.models.local.fallback_decoders import BatchedDecoder, PlainDecoder
from spurious.models.local.long_rope import LIMIT_KEY, create_decoder, get_long_rope_parameters
from spurious.models.local.patching import override_attribute
from spurious.models.local.tree.decoder import TreeDecoder

_REDUCED_LIMITS = {"sliding_window": 8, "attention_chunk_size": 8, "floor_scale": 8}
_REDUCED_ROPE_LIMIT = 21
_STEP_COUNT = 2

# Errors are relative to the standard deviation of the reference's logits.
_FLOAT32_TOLERANCE = 5e-3
_ROUNDING_MULTIPLE = 4  # In its own dtype, a decoder may have this multiple of a plain pass's rounding error.
_UNCALIBRATED_TOLERANCE = 0.2  # for quantized layers that cannot run in float32

# An architecture can reject a shortcut in any of these ways.
_ARCHITECTURE_ERRORS = (TypeError, RuntimeError, ValueError, AttributeError, LookupError, AssertionError)
_HALF_DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class DecoderChoice:
    decoder_class: type[Decoder]
    fallback_reason: str | None = None  # why `TreeDecoder` was rejected


@dataclass(frozen=True)
class _Comparison:
    create_context: Callable[[], AbstractContextManager[Any]]
    expected_logits: Tensor
    tolerance: float
    reduce: Callable[[Tensor], Tensor]  # over prompts


@torch.inference_mode()
def choose_decoder(network: Any, sample_tokens: Tokens) -> DecoderChoice:
    """Test decoders on prompts made of `sample_tokens`, and return the first that passes."""
    prompts = _build_prompts(sample_tokens)
    reasons: list[str] = []
    with _reduce_limits(network):
        comparisons = _build_comparisons(network, prompts)
        for decoder_class in (TreeDecoder, BatchedDecoder):
            reason = _find_mismatch(decoder_class, network, prompts, comparisons)
            if reason is None:
                return DecoderChoice(decoder_class, *reasons)
            reasons.append(reason)
    return DecoderChoice(PlainDecoder, reasons[0])


def _build_prompts(sample_tokens: Tokens) -> list[Prompt]:
    """Two prefixes can share a pass. The third exceeds the reduced RoPE limit, and one suffix exceeds a window."""
    tokens = cycle(sample_tokens)
    first, second, third, shared = (list(islice(tokens, length)) for length in (9, 5, 22, 2))
    shapes = ((first, 8), (first, 1), (second, 2), (third, 1))
    return [Prompt(prefix, [*shared, *islice(tokens, length)]) for prefix, length in shapes]


def _build_comparisons(network: Any, prompts: Sequence[Prompt]) -> list[_Comparison]:
    native_logits = _compute_plain_logits(network, prompts)
    if network.dtype == torch.float32:
        return [_Comparison(nullcontext, native_logits, _FLOAT32_TOLERANCE, torch.max)]
    # The median ignores prompts for which rounding selects a different expert.
    try:
        with _Float32Mode():
            exact_logits = _compute_plain_logits(network, prompts)
    except _ARCHITECTURE_ERRORS:
        return [_Comparison(nullcontext, native_logits, _UNCALIBRATED_TOLERANCE, torch.median)]
    rounding_error = float(_compute_errors(native_logits, exact_logits).median())
    return [
        _Comparison(_Float32Mode, exact_logits, _FLOAT32_TOLERANCE, torch.max),
        # Fused kernels run only in the network's own dtype.
        _Comparison(nullcontext, exact_logits, _FLOAT32_TOLERANCE + _ROUNDING_MULTIPLE * rounding_error, torch.median),
    ]


def _find_mismatch(
    decoder_class: type[Decoder], network: Any, prompts: Sequence[Prompt], comparisons: Sequence[_Comparison]
) -> str | None:
    for comparison in comparisons:
        try:
            with comparison.create_context():
                logits = _compute_logits(create_decoder(decoder_class, network), prompts)
        except torch.OutOfMemoryError:
            raise
        except _ARCHITECTURE_ERRORS as error:
            return str(error).partition("\n")[0]
        relative_error = float(comparison.reduce(_compute_errors(logits, comparison.expected_logits)))
        if not relative_error <= comparison.tolerance:
            return f"its logits differ from a plain pass's by {relative_error:.2g} standard deviations"
    return None


def _get_continuation(prompts: Sequence[Prompt], index: int) -> Tokens:
    """Return the tokens that a prompt is extended by. The first prompt has fewer, so that a step drops a row."""
    return prompts[index].prefix[: _STEP_COUNT - (index == 0)]


def _compute_plain_logits(network: Any, prompts: Sequence[Prompt]) -> Tensor:
    logits = []
    for index, (prefix, suffix) in enumerate(prompts):
        continuation = _get_continuation(prompts, index)
        token_ids = torch.tensor([[*prefix, *suffix, *continuation]], device=network.device)
        logits.append(network(token_ids, use_cache=False, logits_to_keep=len(continuation) + 1).logits[0])
    return torch.cat(logits).float()


def _compute_logits(decoder: Decoder, prompts: Sequence[Prompt]) -> Tensor:
    """Return the logits after each prompt and after each token of its continuation."""
    logits: dict[tuple[int, int], Tensor] = {}
    for batch in decoder.plan_batches(prompts, _STEP_COUNT):
        output = decoder.start([prompts[index] for index in batch], _STEP_COUNT)
        for step in range(_STEP_COUNT + 1):
            logits.update(zip(((index, step) for index in batch), output, strict=True))
            rows = [row for row, index in enumerate(batch) if step < len(_get_continuation(prompts, index))]
            if not (batch := [batch[row] for row in rows]):
                break
            output = decoder.step(rows, [_get_continuation(prompts, index)[step] for index in batch])
    return torch.stack([logits[key] for key in sorted(logits)]).float()


def _compute_errors(logits: Tensor, expected_logits: Tensor) -> Tensor:
    return (logits - expected_logits).std(-1) / expected_logits.std(-1).clamp(min=1e-6)


@contextmanager
def _reduce_limits(network: Any) -> Iterator[None]:
    config = network.config.get_text_config()
    with ExitStack() as overrides:
        for target in (config, *network.get_decoder().modules()):
            for name, limit in _REDUCED_LIMITS.items():
                if getattr(target, name, None):
                    overrides.enter_context(override_attribute(target, name, limit))
        if rope_parameters := get_long_rope_parameters(network):
            reduced = rope_parameters | {LIMIT_KEY: _REDUCED_ROPE_LIMIT}
            overrides.enter_context(override_attribute(config, "rope_parameters", reduced))
            if hasattr(config, LIMIT_KEY):  # Transformers copies it back into `rope_parameters`.
                overrides.enter_context(override_attribute(config, LIMIT_KEY, _REDUCED_ROPE_LIMIT))
        yield


class _Float32Mode(TorchFunctionMode):
    """Runs every operation in float32, converting one weight at a time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__get__":  # an attribute, such as `shape`
            return func(*args)
        if func is torch.nn.functional.embedding:
            return func(*args, **kwargs or {}).float()
        return func(*map(_upcast, args), **{name: _upcast(value) for name, value in (kwargs or {}).items()})


def _upcast(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALF_DTYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF_DTYPES else value
