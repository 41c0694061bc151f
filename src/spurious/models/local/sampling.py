"""Reading a decoder: the likeliest first tokens, or sampled replies."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from spurious.errors import InputError
from spurious.models.local.decoder import Decoder, Prompt

_BUCKET_SIZE = 256
# SplitMix64's constants, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_UNIFORM_BITS = 23  # With one more for the midpoint, a variate is exact in float32, and is never 0 or 1.


def compute_top_logprobs(
    decoder: Decoder, prompts: Sequence[Prompt], temperature: float, count: int
) -> tuple[Tensor, Tensor]:
    """Return the `count` likeliest tokens after each prompt, and their log-probabilities, on the CPU."""
    order, tokens, logprobs = [], [], []
    for batch in decoder.plan_batches(prompts):
        logits = decoder.start([prompts[index] for index in batch]).float()
        top = (logits if temperature == 1 else logits / temperature).log_softmax(-1).topk(min(count, logits.shape[1]))
        order += batch
        tokens.append(top.indices)
        logprobs.append(top.values)
    rows = torch.tensor(order).argsort()
    return torch.cat(tokens).cpu()[rows], _require_numbers(torch.cat(logprobs).cpu()[rows])


def sample_replies(
    decoder: Decoder,
    prompts: Sequence[Prompt],
    seeds: Sequence[int],
    temperature: float,
    max_length: int,
    is_finished: Callable[[int, list[int]], bool],
) -> list[list[int]]:
    """Sample tokens until `is_finished(prompt index, reply)`. `seeds` are signed 64-bit integers."""
    replies: list[list[int]] = [[] for _ in prompts]
    for active in decoder.plan_batches(prompts, max_length - 1):
        logits = decoder.start([prompts[index] for index in active], max_length - 1)
        for step in range(max_length):
            active_seeds = torch.tensor([seeds[index] for index in active], device=logits.device)
            tokens = sample_tokens(logits.float().div_(temperature), active_seeds, step).tolist()
            _require_numbers(logits[:, 0])
            for index, token in zip(active, tokens, strict=True):
                replies[index].append(token)
            rows = [row for row, index in enumerate(active) if not is_finished(index, replies[index])]
            if not rows or step + 1 == max_length:
                break
            active, logits = [active[row] for row in rows], decoder.step(rows, [tokens[row] for row in rows])
    return replies


def _require_numbers(values: Tensor) -> Tensor:
    if values.isnan().any():
        raise InputError("The model's logits are NaN: its weights are damaged, or overflow in this --dtype.")
    return values


def sample_tokens(logits: Tensor, seeds: Tensor, step: int) -> Tensor:
    """Sample one token a row by Gumbel-max: first a bucket of the vocabulary, then a token in it.

    Rounding differs between batches. It would often change an inverse-CDF sample, and rarely changes this one. Buckets
    avoid a random number for every token.
    """
    padded = torch.nn.functional.pad(logits.softmax(-1), (0, -logits.shape[1] % _BUCKET_SIZE))
    buckets = padded.unflatten(1, (-1, _BUCKET_SIZE))
    counts = [buckets.shape[1], _BUCKET_SIZE]
    bucket_noise, token_noise = _generate_exponentials(seeds, step * sum(counts), sum(counts)).split(counts, dim=1)
    bucket = (buckets.sum(-1) / bucket_noise).argmax(-1)
    offset = (buckets[torch.arange(len(bucket), device=logits.device), bucket] / token_noise).argmax(-1)
    return torch.add(offset, bucket, alpha=_BUCKET_SIZE)


def _generate_exponentials(seeds: Tensor, start: int, count: int) -> Tensor:
    """Return `count` variates of each seed's SplitMix64 stream, from index `start`. Any device gives the same bits."""
    bits = seeds[:, None] + torch.arange(start + 1, start + count + 1, device=seeds.device) * _INCREMENT
    for shift, multiplier in _MIXING_ROUNDS:
        bits = (bits ^ _shift_right(bits, shift)) * multiplier
    return -((_shift_right(bits, 64 - _UNIFORM_BITS).float() + 0.5) * 2.0**-_UNIFORM_BITS).log()


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """A logical shift of signed integers."""
    return torch.bitwise_and(bits >> shift, 2 ** (64 - shift) - 1)
