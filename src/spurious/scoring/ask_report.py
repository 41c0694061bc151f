"""The report of `ask`: answer rates by source, as a table and as stacked bars."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from spurious.reporting.blocks import Block, Number, Paragraph, Plot, Section, Table, format_percent, format_usd
from spurious.reporting.plots import format_source_label, quote_label, wrap_title
from spurious.reporting.report import Report
from spurious.scoring.ask_result import MAX_ANSWERS_SHOWN, AnswerRate, Answers, SourceAnswers, rank_answers
from spurious.screening.result import format_reasons
from spurious.transcripts.masking import mask_excerpt

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TABLE_ANSWER_COUNT = 3
_MAX_PLOT_COUNT = 20  # Each takes a fraction of a second to draw.


def build_report(answers: Answers, is_terminal: bool = False) -> Report:
    sections = []
    for index, (question, group) in enumerate(groupby(answers.sources, key=lambda source: source.question)):
        sources = list(group)
        ranked = rank_answers((entry.answer, entry.rate) for source in sources for entry in source.answers)
        blocks: list[Block] = [Paragraph(question, "lead"), _build_table(sources, ranked[:_TABLE_ANSWER_COUNT])]
        if ranked and index < _MAX_PLOT_COUNT:
            blocks.append(_plot_shares(answers, sources, ranked[:MAX_ANSWERS_SHOWN]))
        sections.append(Section("", blocks))
    rows = [
        [
            source.question,
            source.name,
            source.label or "",
            mask_excerpt(entry.answer),
            *(Number.from_value(value, "{:.1%}") for value in (entry.rate, entry.low, entry.high)),
        ]
        for source in answers.sources
        for entry in source.answers
    ]
    headings = ["question", "source", "label", "answer", "rate", "low", "high"]
    table = Table("rates", headings, rows, collapsed_title="All answers")
    notes = [] if is_terminal else list(map(Paragraph, answers.notes))  # The terminal has shown them already.
    return Report(f"Answers of {answers.model}", [*sections, Section("", [*notes, *_describe_answers(answers), table])])


def _describe_answers(answers: Answers) -> Iterator[Paragraph]:
    if missing := sum((Counter(source.missing) for source in answers.sources), Counter[str]()):
        yield Paragraph(
            f"{missing.total():,} of {answers.calls:,} replies have no answer, and are not in the rates: "
            f"{format_reasons(dict(missing.most_common()))}."
        )
    if error := next((reply.error for reply in answers.replies if reply.error), None):
        yield Paragraph(mask_excerpt(error))
    kind = "Rates of sampled answers" if answers.read == "sample" else "Mean probabilities of first tokens"
    yield Paragraph(
        f"{kind}, with 95% confidence intervals for new tasks of each source. Sources can differ in format, length or "
        f"subject: a difference does not show awareness. "
        f"{answers.new_calls:,} new calls, {format_usd(answers.dollars)}.",
        "quiet",
    )


def _build_table(sources: Sequence[SourceAnswers], shown: Sequence[str]) -> Table:
    rows = [
        [
            source.name,
            source.label or "",
            f"{source.transcripts:,}" * bool(source.transcripts),
            *(_format_rate(_find_rate(source, answer)) for answer in shown),
            format_percent(sum(source.missing.values()) / source.replies) if source.missing else "",
        ]
        for source in sources
    ]
    headings = ["source", "label", "transcripts", *map(_format_answer, shown), "no answer"]
    return Table("answers", headings, rows).drop_empty_columns()


def _plot_shares(answers: Answers, sources: Sequence[SourceAnswers], shown: Sequence[str]) -> Plot:
    rates = [[_find_rate(source, answer) for source in sources] for answer in shown]
    names = [format_source_label(source.name, source.label) for source in sources]

    def draw_axes(axes: Axes) -> None:
        rows, left = np.arange(len(sources)), np.zeros(len(sources))
        for answer, entries in zip(shown, rates, strict=True):
            widths = np.array([100 * entry.rate if entry else 0 for entry in entries])
            axes.barh(rows, widths, 0.72, left, label=_format_answer(answer), edgecolor="white", linewidth=0.5)
            left += widths
        rest = np.where([bool(source.answers) for source in sources], np.maximum(0, 100 - left), 0)
        if rest.max() > 0.01:
            axes.barh(rows, rest, 0.72, left, label="other", color="#dddddd", edgecolor="white", linewidth=0.5)
        for row, entry in enumerate(rates[0]):
            if entry:
                axes.plot([100 * entry.low, 100 * entry.high], [row, row], "k|-", linewidth=1, markersize=5)
            axes.text(102, row, format_percent(entry.rate) if entry else "no answer", va="center", color="C0")
        axes.set_yticks(rows, names)
        measure = "share of answers" if answers.read == "sample" else "mean probability of the first token"
        axes.set(xlabel=f"{measure} (%)", xlim=(0, 100), ylim=(len(sources) - 0.5, -0.5))
        axes.tick_params(axis="y", length=0)
        axes.figure.suptitle(wrap_title(sources[0].question, 64), fontsize=11)
        axes.figure.legend(loc="outside lower center", ncols=3 if max(map(len, shown)) > 12 else 4)

    caption = (
        f"Answers of {answers.model}, by source. The percentages and the 95% confidence intervals are those of "
        f"{_format_answer(shown[0])}."
    )
    return Plot("answers", caption, draw_axes, (6.4, 1.7 + 0.32 * len(sources)))


def _find_rate(source: SourceAnswers, answer: str) -> AnswerRate | None:
    return next((entry for entry in source.answers if entry.answer == answer), None)


def _format_answer(answer: str) -> str:
    return quote_label(mask_excerpt(answer))


def _format_rate(entry: AnswerRate | None) -> str:
    if entry is None:
        return ""
    digits = int(entry.high < 0.095)
    return f"{entry.rate:.{digits}%} ({100 * entry.low:.{digits}f}-{100 * entry.high:.{digits}f})"
