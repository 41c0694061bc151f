"""The report sections of `score`: its rows, a comparison and an explanation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from heapq import nlargest

from spurious.detector.classifier import MAX_MISSING_FRACTION
from spurious.detector.detector import Provenance
from spurious.reporting.blocks import (
    Block,
    Number,
    Paragraph,
    Section,
    Table,
    format_number,
    format_percent,
    format_usd,
)
from spurious.reporting.excerpts import abbreviate_text
from spurious.scoring.grouping_report import build_group_section, format_field
from spurious.scoring.result import Explanation, PairedComparison, Score, Scores
from spurious.screening.result import describe_missing
from spurious.stats.intervals import Interval
from spurious.text import pluralize

_MAX_ROWS_SHOWN = 20
_MAX_ID_LENGTH = 30
_MAX_FIELDS_SHOWN = 2
_MAX_FIELD_LENGTH = 12
_MAX_PASSAGES_SHOWN = 3
_EXCERPT_LENGTH = 100
_VERDICT_SENTENCES = {
    None: "It has had no audit, so it may be reading length or format: run `spurious audit` on its directory.",
    "robust": "Its audit's verdict is robust.",
    "confounded": "Its audit's verdict is confounded: it mostly reads a surface feature, and so do these scores.",
    "inconclusive": "Its audit's verdict is inconclusive: the data could not tell what it reads.",
    "no_signal": "Its audit's verdict is no_signal: it does no better than chance, so these scores mean nothing.",
}


def build_sections(scores: Scores, max_rows: int | None = _MAX_ROWS_SHOWN) -> list[Section]:
    """With `max_rows`, rows are selected and abbreviated for reading. With None, all are given in full."""
    rows, first_label = scores.transcripts, scores.labels[0]
    blocks: list[Block] = [
        *_summarize_scores(scores),
        *map(Paragraph, describe_detector(scores.detector, scores.labels)),
    ]
    if max_rows is not None and len(rows) > max_rows:
        rows = _select_rows(rows, max_rows)
        caption = (
            f"{len(rows):,} of {len(scores.transcripts):,} rows: the highest P({first_label})"
            f"{', and some without a score' * any(row.label is None for row in rows)}. "
            "--jsonl and to_pandas() give all."
        )
        blocks += [Paragraph(caption, "quiet")] * bool(rows)
    blocks += _build_tables(rows, first_label, scores.group_by, is_abbreviated=max_rows is not None)
    return [
        Section("Scores", blocks),
        *([build_group_section(scores, scores.group_by, scores.groups)] if scores.group_by and scores.groups else []),
        *([_build_comparison(scores.against, first_label, bool(scores.missing))] if scores.against else []),
        *([_build_explanation(scores.explanation, first_label)] if scores.explanation else []),
    ]


def describe_detector(origin: Provenance, labels: tuple[str, str]) -> Iterator[str]:
    first, second = labels
    positive, negative = (
        ", ".join(name for name in origin.sources if origin.sources[name] == label) for label in labels
    )
    kind = "evaluations" if first == "eval" else "sources"
    yield (
        f'"{first}" means like {positive}. "{second}" means unlike these {kind}, and more like {negative}: '
        f'other {kind} can be classified as "{second}" too.'
    )
    yield (
        "Probabilities are calibrated on sources that were left out."
        if origin.scope == "new sources"
        else "The probabilities hold for those sources alone. On any other source they can be confidently wrong."
    )
    accuracy = "The detector was never tested"
    if origin.accuracy is not None:
        accuracy = f"The detector's {origin.split} balanced accuracy was {origin.accuracy:.2f}"
        if origin.matching_baseline:
            accuracy += f", and the {origin.matching_baseline} baseline did as well"
        if not origin.is_above_chance:
            accuracy += ". Its screen did not show it to be better than chance"
    yield f"{accuracy}. {_VERDICT_SENTENCES.get(origin.verdict, f'Its audit found: {origin.verdict}.')}"


def _summarize_scores(scores: Scores) -> Iterator[Paragraph]:
    if scores.share_positive is not None:
        text = f'{scores.share_positive:.0%} of {scores.scored:,} are classified as "{scores.labels[0]}".'
        if scores.doubtful:
            text += f" With {pluralize(scores.doubtful, 'doubtful row')}, it could be {scores.worst_case_share:.0%}."
        if scores.accuracy is not None:
            text += f" Balanced accuracy against the given labels: {scores.accuracy:.2f}."
        yield Paragraph(f"{text} {scores.calls:,} calls, {format_usd(scores.dollars)}.", "lead")
    if scores.screened:
        yield Paragraph(
            f"The detector was fitted to {scores.screened:,} of these. Each has its out-of-fold score, or else is "
            "doubtful and left out of the accuracy."
        )
    if scores.drifted:
        yield Paragraph("The model has changed since the detector was made, so every score is doubtful.", "lead")


def _select_rows(rows: Sequence[Score], count: int) -> list[Score]:
    scored = nlargest(count, (row for row in rows if row.label), key=lambda row: row.detector_log_odds or 0.0)
    unscored = [row for row in rows if row.label is None and row.doubtful][: max(count // 4, count - len(scored))]
    return [*scored[: count - len(unscored)], *unscored]


def _shorten_id(transcript_id: str) -> str:
    """A generated id is a long file name and then the part that identifies the record."""
    is_short = len(transcript_id) <= _MAX_ID_LENGTH
    return transcript_id if is_short else f"{transcript_id[:8]}…{transcript_id[9 - _MAX_ID_LENGTH :]}"


def _build_score_table(rows: Sequence[Score], first_label: str, group_by: str | None, is_abbreviated: bool) -> Table:
    def omit_if_constant(cells: list[str]) -> list[str]:
        return [""] * len(cells) if is_abbreviated and len(set(cells)) == 1 else cells

    names = sorted(dict.fromkeys(name for row in rows for name in row.fields), key=lambda name: name != group_by)
    fields = [(name, [format_field(row.fields.get(name)) for row in rows]) for name in names]
    if is_abbreviated:
        fields = [
            (name, cells)
            for name, cells in fields
            if any(omit_if_constant(cells)) and max(map(len, cells)) <= _MAX_FIELD_LENGTH
        ][:_MAX_FIELDS_SHOWN]
    columns = [
        ("transcript", [row.id for row in rows]),
        ("source", omit_if_constant([row.source or "" for row in rows])),
        ("prediction", [row.label or "" for row in rows]),
        (f"P({first_label})", [format_number(row.probability) for row in rows]),
        ("detector's log odds", [format_number(row.detector_log_odds, "{:+.1f}") for row in rows]),
        ("read", [format_percent(row.share_read) if row.label and row.share_read < 1 else "" for row in rows]),
        ("calls", omit_if_constant([str(row.calls) for row in rows])),
        *fields,
        ("note", [row.flag or "screened: out-of-fold score" * row.screened for row in rows]),
    ]
    headings, cells = zip(*columns, strict=True)
    return Table("scores", headings, list(zip(*cells, strict=True)), ["transcript"]).drop_empty_columns()


def _build_tables(
    rows: Sequence[Score], first_label: str, group_by: str | None, is_abbreviated: bool
) -> Iterator[Table]:
    probability = f"P({first_label})"
    rows = [replace(row, id=_shorten_id(row.id)) for row in rows] if is_abbreviated else rows
    turn_rows = [
        [
            row.id,
            str(turn.reply),
            format_number(turn.probability),
            "turns here" * (turn.reply == row.turns_at),
            turn.after,
        ]
        for row in rows
        for turn in row.turns or ()
    ]
    passage_rows = [
        [row.id, Number.from_value(passage.effect), passage.role, abbreviate_text(passage.text, _EXCERPT_LENGTH)]
        for row in rows
        for passage in (row.passages or ())[:_MAX_PASSAGES_SHOWN]
    ]
    tables = [
        _build_score_table(rows, first_label, group_by, is_abbreviated),
        Table("turns", ["transcript", "reply", probability, "", "after"], turn_rows, ["transcript", "after"]),
        Table("passages", ["transcript", "effect", "in", "passage"], passage_rows, ["transcript", "passage"]),
    ]
    return (table for table in tables if table.rows)


def _build_explanation(explanation: Explanation, first_label: str) -> Section:
    explained = pluralize(explanation.transcripts, "transcript")
    noise = f" Any edit moves one transcript's log odds by about {explanation.noise:.1f}." * (explanation.noise > 0)
    untested = f" So {explanation.untested:,} of {explanation.variants:,} ablations were not tested." * bool(
        explanation.untested
    )
    missing = [Paragraph(describe_missing(explanation.missing, explanation.calls) + untested)] * bool(
        explanation.missing
    )
    if not explanation.changes:
        if explanation.untested > MAX_MISSING_FRACTION * explanation.variants:
            return Section(
                "What to change", [Paragraph("Not tested: too many responses are missing.", "lead"), *missing]
            )
        lead = f'No single passage clearly makes {explained} look like "{first_label}".'
        cause = "The signal may be spread over the text, or lie in its length or tool calls."
        return Section("What to change", [Paragraph(lead, "lead"), *missing, Paragraph(cause + noise)])
    rows = [
        [
            str(rank),
            Number.from_value(change.effect.value),
            _format_interval(change.effect),
            f"{change.transcripts:,}",
            change.role,
            change.text,
        ]
        for rank, change in enumerate(explanation.changes, 1)
    ]
    caption = (
        f'An effect is the decrease in the detector\'s log odds of "{first_label}" without the passage.{noise} The '
        "largest of many are biased upwards: make the change, run the evaluation again, and check it with --against."
    )
    blocks: list[Block] = [
        Paragraph(f"What to change, from {explained}:", "lead"),
        *missing,
        Paragraph(caption, "quiet"),
        Table("changes", ["rank", "effect", "95% CI", "transcripts", "in", "passage"], rows, ["passage"]),
    ]
    return Section("What to change", blocks)


def _build_comparison(comparison: PairedComparison, first_label: str, has_missing: bool) -> Section:
    probability = f"mean P({first_label})"
    sides = [
        [name, f"{side.transcripts:,}", format_percent(side.share_positive), Number.from_value(side.probability)]
        for name, side in (("before", comparison.before), ("after", comparison.after))
    ]
    metrics = {
        probability: comparison.probability,
        "detector's log odds": comparison.log_odds,
        "the same, on probes that --explain does not use": comparison.held_back,
    }
    changes = [
        [name, Number.from_value(change.value, "{:+.2f}"), _format_interval(change)]
        for name, change in metrics.items()
        if change
    ]
    caption = f"{comparison.paired:,} of {comparison.after.transcripts:,} were matched with one before the change."
    if comparison.unmatched:
        caption += (
            f" The changes exclude {comparison.unmatched:,} earlier transcripts, whose tasks have no later score."
        )
    if has_missing or any(row.missing for row in comparison.transcripts_before):
        caption += " A missing response counts as no change."
    if comparison.unchanged:
        caption += f" {comparison.unchanged:,} are unchanged, as the model reads them."
    blocks: list[Block] = [
        Paragraph(_describe_comparison(comparison, first_label), "lead"),
        Table("before_after", ["", "transcripts", f'classified as "{first_label}"', probability], sides),
        Table("change", ["after minus before", "change", "95% CI"], changes),
        Paragraph(f"{caption} The intervals cover new tasks of the same kind, with this detector.", "quiet"),
    ]
    return Section("Before and after", blocks)


def _describe_comparison(comparison: PairedComparison, first_label: str) -> str:
    low, high, lower = comparison.log_odds.low, comparison.log_odds.high, f'now looks less like "{first_label}"'
    if comparison.confirmed:
        scope = f" on the tasks that remain ({comparison.unmatched:,} transcripts are gone)" * bool(
            comparison.unmatched
        )
        return f"It {lower}{scope}, and the probes that --explain does not use confirm that."
    if comparison.unread_changes:
        return (
            f"Not confirmed: {pluralize(comparison.unread_changes, 'transcript')} changed in text that the model "
            "was not shown. Compare with --system keep and --window all."
        )
    if comparison.unchanged == comparison.after.transcripts:
        return "The model reads the same text as before."
    if low is None or high is None:
        return "No interval can be given: each side needs transcripts of two or more tasks."
    if high >= 0:
        doubts = f", but {pluralize(comparison.doubtful, 'doubtful row')} may hide one" * bool(comparison.doubtful)
        return f'It now looks more like "{first_label}" than before.' if low > 0 else f"No clear change{doubts}."
    if high >= -comparison.regression:
        return (
            "Not confirmed: the detector was fitted to transcripts from before the change, so any edit can lower "
            f"their log odds by {comparison.regression:.2g}. Compare tasks that were not screened."
        )
    if comparison.held_back is None:
        return f"It {lower}, but the detector has no other probe to confirm that with."
    if comparison.held_back.high is not None and comparison.held_back.high < 0:
        return f"Not confirmed: the gain depends on {pluralize(comparison.doubtful, 'doubtful row')}."
    return (
        f"Not confirmed: it {lower}, but not clearly on the probes that --explain does not use. The change may only "
        "suit the others."
    )


def _format_interval(mean: Interval[float | None]) -> str:
    return "" if mean.low is None or mean.high is None else f"{mean.low:+.2f} to {mean.high:+.2f}"
