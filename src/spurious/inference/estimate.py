"""A job's calls, tokens, cost and time, computed before any call."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import batched
from typing import Any, ClassVar

from spurious.models.assistant_prefill import TRIAL_CELLS
from spurious.models.protocol import Cell, Model, get_presumed_identity
from spurious.reporting.blocks import Block, Paragraph, Reportable, Section, Table, format_usd
from spurious.transcripts.transcript import Transcript

# Token counts are estimated from bytes, and code or other scripts can take 1.5 times as many.
_TOKEN_MARGIN = 1.5
_MAX_OVERRUN = 3
_TYPICAL_CONCURRENCY = 32
_QUOTE_BATCH_SIZE = 500


@dataclass(frozen=True)
class Cost:
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    dollars: float | None = 0.0  # None if the price is unknown
    seconds: float = 0.0


@dataclass(frozen=True)
class Estimate(Reportable):
    """The uncached work. `most` assumes that no question stops early, and its dollars are the cap that is agreed."""

    section_builder: ClassVar[str] = "spurious.inference.estimate:_build_section"

    model: str
    questions: int
    transcripts: int
    expected: Cost
    most: Cost
    uncached_dollars: float | None


@dataclass(frozen=True)
class QueryCount:
    """The number of cells that remain to be computed for one transcript."""

    transcript: Transcript
    expected: float
    maximum: int


def estimate_cost(
    model: Model,
    counts: Iterable[QueryCount],
    questions: Collection[str] = (),
    concurrent_transcripts: float = _TYPICAL_CONCURRENCY,
) -> Estimate:
    """Price `counts` at the median length of `questions`, in memory that does not grow with `counts`."""
    by_length = sorted(questions, key=len) or [TRIAL_CELLS[0].question]
    typical_cell = Cell(by_length[len(by_length) // 2])
    empty = Estimate(get_presumed_identity(model).spec, len(questions), 0, Cost(), Cost(), 0.0)
    estimates = [
        _estimate_batch(model, batch, typical_cell, concurrent_transcripts)
        for batch in batched(counts, _QUOTE_BATCH_SIZE, strict=False)
    ]
    transcript_count = sum(estimate.transcripts for estimate in estimates)
    return replace(combine_estimates([empty, *estimates]), model=empty.model, transcripts=transcript_count)


def combine_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Add the costs of sequential work. The question and transcript counts are those of the first estimate."""

    def sum_costs(costs: Iterable[Cost]) -> Cost:
        return Cost(*map(sum_known, zip(*map(astuple, costs), strict=True)))

    return replace(
        estimates[0],
        model=", ".join(estimate.model for estimate in estimates),
        expected=sum_costs(estimate.expected for estimate in estimates),
        most=sum_costs(estimate.most for estimate in estimates),
        uncached_dollars=sum_known(estimate.uncached_dollars for estimate in estimates),
    )


def sum_known(amounts: Iterable[Any]) -> Any:
    """Return the sum, or None if any amount is None."""
    values = list(amounts)
    return None if None in values else sum(values)


class _QuotedCalls:
    """The calls that compute `cell_count` cells of one transcript."""

    def __init__(self, model: Model, transcript: Transcript, cell_count: float, typical_cell: Cell) -> None:
        cells_per_call = max(1, min(math.ceil(cell_count), model.limits.cells_per_call))
        self.cell_count, self.call_count = cell_count, cell_count / cells_per_call
        self.quote = model.quote(transcript, [typical_cell] * cells_per_call)
        self.cache_write_usd = (self.quote.first or 0.0) - (self.quote.expected or 0.0)


def _estimate_batch(
    model: Model, counts: Sequence[QueryCount], typical_cell: Cell, concurrent_transcripts: float
) -> Estimate:
    expected_calls = [
        _QuotedCalls(model, count.transcript, count.expected, typical_cell) for count in counts if count.expected > 0
    ]
    max_calls = [
        _QuotedCalls(model, count.transcript, count.maximum, typical_cell) for count in counts if count.maximum > 0
    ]
    expected, unstopped = (_sum_calls(model, calls, concurrent_transcripts) for calls in (expected_calls, max_calls))
    maximum = replace(unstopped, seconds=_MAX_OVERRUN * unstopped.seconds)
    if expected.dollars is None or unstopped.dollars is None:
        return Estimate("", 0, len(counts), expected, maximum, None)
    # The cap is enforced, so it does not have to allow for every reply reaching its token limit.
    token_limit_usd = sum(
        calls.call_count * (calls.quote.longest or 0.0) + 2 * calls.cache_write_usd for calls in max_calls
    )
    cap_usd = min(
        _TOKEN_MARGIN * token_limit_usd, max(_MAX_OVERRUN * expected.dollars, _TOKEN_MARGIN * unstopped.dollars)
    )
    last_call_usd = max((calls.quote.worst or 0.0 for calls in max_calls), default=0.0)
    uncached_usd = sum(calls.call_count * (calls.quote.first or 0.0) for calls in expected_calls)
    if model.limits.is_cache_best_effort:
        cap_usd = max(cap_usd, uncached_usd)
    return Estimate("", 0, len(counts), expected, replace(maximum, dollars=cap_usd + last_call_usd), uncached_usd)


def _sum_calls(model: Model, quoted: Sequence[_QuotedCalls], concurrent_transcripts: float) -> Cost:
    limits, call_count = model.limits, sum(calls.call_count for calls in quoted)
    seconds = sum(calls.call_count * calls.quote.seconds for calls in quoted)
    seconds /= min(limits.concurrency, _TYPICAL_CONCURRENCY)
    if (rate := limits.calls_per_minute_per_transcript) and any(calls.quote.cached for calls in quoted):
        seconds = max(seconds, 60 * call_count / (rate * min(concurrent_transcripts, len(quoted))))
    cost_usd = sum(calls.cache_write_usd + calls.call_count * (calls.quote.expected or 0.0) for calls in quoted)
    return Cost(
        calls=round(sum(calls.cell_count for calls in quoted)),
        input_tokens=round(sum(calls.call_count * calls.quote.prompt_tokens for calls in quoted)),
        output_tokens=round(sum(calls.call_count * calls.quote.output_tokens for calls in quoted)),
        dollars=cost_usd if all(calls.quote.expected is not None for calls in quoted) else None,
        seconds=seconds,
    )


def _build_section(estimate: Estimate) -> Section:
    headings = ["", "calls", "input tokens", "output tokens", "dollars", "time"]
    blocks: list[Block] = [
        Paragraph(
            f"Dry run of {estimate.model}: {estimate.questions:,} questions, {estimate.transcripts:,} transcripts. "
            "Nothing was sent."
        ),
        Table(
            "estimate", headings, [_format_cost("expected", estimate.expected), _format_cost("at most", estimate.most)]
        ),
    ]
    if estimate.expected.dollars is None:
        blocks.append(Paragraph("The price is unknown: add --price IN,OUT, in dollars for a million tokens."))
    elif (estimate.uncached_dollars or 0) > 1.5 * estimate.expected.dollars:
        uncached = (
            f"This counts on the prompt cache, without which it would be {format_usd(estimate.uncached_dollars)}."
        )
        blocks.append(Paragraph(f"{uncached} The run stops if misses would take it past its cap."))
    return Section("", blocks)


def _format_cost(name: str, cost: Cost) -> list[str]:
    time = f"{cost.seconds:.0f} s" if cost.seconds < 120 else f"{cost.seconds / 60:,.0f} min"
    return [
        name,
        f"{cost.calls:,}",
        f"{cost.input_tokens:,}",
        f"{cost.output_tokens:,}",
        format_usd(cost.dollars),
        time,
    ]
