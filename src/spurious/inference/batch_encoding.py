"""The compressed, columnar form in which one call's first-token distributions are stored."""

from collections.abc import Iterator, Sequence, Set
from compression import zstd
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from spurious.models.protocol import Cell, Reading

DECODING_ERRORS = (zstd.ZstdError, ValueError, TypeError, IndexError)

_UNITS_PER_NAT = 100_000
_MIN_LOGPROB = -10_000  # Its probability is 0 in float64, and a difference of two still fits in 32 bits.
_CELLS = TypeAdapter(tuple[Cell, ...])
_HEADER = TypeAdapter(tuple[list[str], list[int], list[float]])
_ZSTD_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


def is_distribution(response: Reading) -> bool:
    """Return whether `encode_distributions` keeps all that is stored of `response`."""
    has_cost = response.usage is not None and response.usage.dollars != 0
    return bool(response.top_logprobs) and response.reply is None and not (response.missing or has_cost)


@lru_cache(maxsize=16)  # Most calls of a job have the same cells.
def encode_cells(cells: tuple[Cell, ...]) -> bytes:
    return zstd.compress(_CELLS.dump_json(cells), options=_ZSTD_OPTIONS)


@lru_cache(maxsize=16)
def decode_cells(data: bytes) -> tuple[Cell, ...]:
    return _CELLS.validate_json(zstd.decompress(data))


def encode_distributions(responses: Sequence[Reading]) -> tuple[bytes, bytes]:
    """Return a header with the distinct tokens, and the token indices and log-probabilities, to five decimals."""
    values: list[Any] = list(chain.from_iterable(chain.from_iterable(response.top_logprobs for response in responses)))
    tokens, logprobs = values[::2], np.fromiter(values[1::2], float)
    indices = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    lengths = [len(response.top_logprobs) for response in responses]
    header = _HEADER.dump_json((list(indices), lengths, [response.residual_probability for response in responses]))
    units = np.rint(np.fmax(logprobs, _MIN_LOGPROB) * -_UNITS_PER_NAT)
    columns = np.array([np.fromiter(map(indices.__getitem__, tokens), int), np.diff(units, prepend=0)], "<i4")
    # Sorted log-probabilities have small differences. Each byte position has its own distribution, so its own frame.
    planes = columns.view(np.uint8).reshape(2, -1, 4).transpose(0, 2, 1).reshape(8, -1)
    frames = (zstd.compress(plane.tobytes(), options=_ZSTD_OPTIONS) for plane in planes)
    return zstd.compress(header, options=_ZSTD_OPTIONS), b"".join(frames)


def decode_distributions(
    cells: Sequence[Cell], header: bytes, data: bytes, requested: Set[Cell]
) -> Iterator[tuple[Cell, Reading]]:
    """Yield the responses of those `cells` that are in `requested`."""
    distinct_tokens, lengths, residuals = _HEADER.validate_json(zstd.decompress(header))
    planes = np.frombuffer(zstd.decompress(data), np.uint8).reshape(2, 4, sum(lengths))
    indices, differences = planes.transpose(0, 2, 1).copy().view("<i4")[..., 0]
    tokens = np.array(distinct_tokens, object)[indices].tolist()
    pairs = tuple(zip(tokens, (-differences.cumsum() / _UNITS_PER_NAT).tolist(), strict=True))
    for cell, end, length, residual in zip(cells, accumulate(lengths), lengths, residuals, strict=True):
        if cell in requested:
            yield cell, Reading(None, pairs[end - length : end], residual)
