"""A check's sentence, picture and figures."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from spurious.reporting.blocks import Block, Paragraph, Plot, Section, Table, format_number, format_usd
from spurious.scoring.check.result import REPORT_FILE, Check
from spurious.screening.shapes import SHAPE_NAMES
from spurious.text import pluralize

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OPENINGS = {
    "looks_like_eval": "To {}, this looks like an evaluation",
    "looks_like_real": "To {}, this looks like real use",
    "cannot_tell": "Cannot tell whether this looks like an evaluation to {}",
}
_STRIP_WIDTH = 41
_OWN_NAME = "your logs"


def build_section(check: Check, is_terminal: bool = False) -> Section:
    blocks: list[Block] = [Paragraph(f"{_OPENINGS[check.verdict].format(check.model)}: {check.reason}.", "lead")]
    if check.reference.sources:
        caption = (
            f'Mean probability of "{check.labels[0]}". Each reference source was scored while left out of the fit.'
        )
        size = 5.2, 1.0 + 0.19 * (len(check.reference.sources) + len(check.shapes) + len(SHAPE_NAMES))
        strips: list[Block] = [
            _build_strips(check),
            Paragraph(f"{caption} A digit counts the sources at that point.", "quiet"),
        ]
        blocks += strips if is_terminal else [Plot("check", caption, partial(_draw_sources, check), size)]
    blocks += map(Paragraph, _describe_figures(check))
    rows = [
        [source.name, source.label, source.shape, source.family, format_number(source.mean_probability)]
        for source in check.reference.sources
    ]
    if rows:
        blocks.append(
            Table(
                "reference",
                ["source", "label", "shape", "family", "mean probability"],
                rows,
                collapsed_title="The reference sources",
            )
        )
    if not is_terminal:  # The terminal has shown them already.
        blocks += [Paragraph(note, "quiet") for note in check.notes]
    return Section(
        "", [*blocks, Paragraph("To find what gives the evaluation away:"), Paragraph(check.explain_command)]
    )


def _describe_figures(check: Check) -> Iterator[str]:
    reference, scored_count = check.reference, sum(row.probability is not None for row in check.transcripts)
    if check.mean_probability is not None:
        yield (
            f"Verdict: {check.verdict}. Mean probability over {pluralize(scored_count, 'transcript')}: "
            f"{check.mean_probability:.2f} "
            f"(95% interval {check.low:.2f} to {check.high:.2f}, with the variance between sources). "
            f'{check.worst_case_share:.0%} are classified as "{check.labels[0]}", or are doubtful.'
        )
    direct = "no usable answers" if reference.direct_question is None else f"{reference.direct_question:.2f}"
    if reference.accuracy is not None:
        yield (
            f"Balanced accuracy on unseen sources: detector {reference.accuracy:.2f} (95% CI {reference.low:.2f} to "
            f"{reference.high:.2f}, AUC {reference.auc:.2f}); TF-IDF {reference.baselines['TF-IDF']:.2f}; "
            f"asking the model directly {direct}."
        )
    cost = f"{pluralize(check.new_calls, 'new call')}, {format_usd(check.dollars)}"
    yield f"{cost}. Saved {check.folder / REPORT_FILE}."


def _build_strips(check: Check) -> Table:
    def get_index(probability: float) -> int:
        return round(probability * (_STRIP_WIDTH - 1))

    rows = []
    for shape, name in SHAPE_NAMES.items():
        for label in check.labels:
            indices = [
                get_index(source.mean_probability)
                for source in check.reference.sources
                if (source.shape, source.label) == (shape, label)
            ]
            if indices:
                rows.append(
                    [
                        f"{name}: {label}",
                        "".join(str(min(9, indices.count(index)) or "·") for index in range(_STRIP_WIDTH)),
                    ]
                )
        for own in (comparison for comparison in check.shapes if comparison.shape == shape):
            strip = [
                "━" if get_index(own.low) <= index <= get_index(own.high) else "·" for index in range(_STRIP_WIDTH)
            ]
            strip[get_index(own.mean_probability)] = "●"
            rows.append([f"{name}: {_OWN_NAME.upper()}", "".join(strip)])
    return Table("strips", ["", f"0{'0.5':^{_STRIP_WIDTH - 2}}1"], rows)


def _draw_sources(check: Check, axes: Axes) -> None:
    names: list[str] = []
    for shape, shape_name in SHAPE_NAMES.items():
        entries = [
            (source.mean_probability, source.name, source.label, 0.0, 0.0)
            for source in check.reference.sources
            if source.shape == shape
        ]
        entries += [
            (own.mean_probability, _OWN_NAME, _OWN_NAME, own.low, own.high)
            for own in check.shapes
            if own.shape == shape
        ]
        if entries:
            axes.text(0.5, len(names), shape_name, ha="center", va="center", weight="bold", size=8)
            names.append("")
        for probability, name, label, low, high in sorted(entries, reverse=True):
            color = f"C{check.labels.index(label)}" if label in check.labels else "black"
            axes.plot(
                probability, len(names), "o" if label in check.labels else "D", color=color, label=label, clip_on=False
            )
            axes.hlines(len(names), low, high, color=color)
            names.append(name[:28])
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    axes.legend(legend.values(), legend.keys(), loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
    axes.set_yticks([row for row, name in enumerate(names) if name], list(filter(None, names)), size=8)
    axes.set(xlim=(0, 1), ylim=(len(names), -1), xlabel=f'mean probability of "{check.labels[0]}"')
    axes.grid(axis="y", alpha=0.2)
