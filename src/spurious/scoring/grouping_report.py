"""The report section of `score --group-by`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from spurious.reporting.blocks import Block, Paragraph, Plot, Section, Table, format_number
from spurious.reporting.plots import truncate_label
from spurious.scoring.result import MAX_GROUPS_SHOWN, GroupMean, Scores
from spurious.transcripts.fields import FieldValue
from spurious.transcripts.masking import mask_excerpt

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def build_group_section(scores: Scores, key: str, groups: Sequence[GroupMean]) -> Section:
    measure, shown = f"mean P({scores.labels[0]})", scores.bins or groups
    caption = "The intervals cover new tasks of the same kind, with this detector. Runs of one task count as one."
    caption += " The mean log odds are on the detector's own scale."
    if scores.bins:
        caption = f"The {len(groups):,} values are in quantile bins, named by their medians. {caption}"
    elif len(groups) > MAX_GROUPS_SHOWN:
        shown = sorted(groups, key=lambda group: -(group.mean_probability or 0))[:MAX_GROUPS_SHOWN]
        caption = f"The {len(shown)} highest of {len(groups):,} means, which are biased upwards. {caption}"
    blocks: list[Block] = [
        Paragraph(f"Mean P({scores.labels[0]}) by {key}:", "lead"),
        _build_table("groups" if shown is groups else "group_summary", key, measure, shown, ""),
        *([] if shown is groups else [_build_table("groups", key, measure, groups, "All values")]),
        *_describe_association(scores, key),
    ]
    if plotted := [group for group in shown if group.transcripts]:
        blocks.append(_plot_means(key, measure, plotted))
    return Section("Groups", [*blocks, Paragraph(caption, "quiet")])


def format_field(value: FieldValue | None) -> str:
    if isinstance(value, float):
        return format_number(value, "{:.6g}")
    return "" if value is None else mask_excerpt(value) if isinstance(value, str) else str(value)


def _build_table(name: str, key: str, measure: str, groups: Sequence[GroupMean], collapsed_title: str) -> Table:
    rows = [
        [
            f"{group.key:.12g}" if isinstance(group.key, float) else format_field(group.key) or "(none)",
            f"{group.transcripts:,}",
            f"{group.tasks:,}",
            *map(format_number, (group.mean_probability, group.low, group.high)),
            format_number(group.mean_log_odds, "{:+.1f}"),
            f"{group.doubtful:,}" * bool(group.doubtful),
        ]
        for group in groups
    ]
    headings = [key, "transcripts", "tasks", measure, "95% low", "95% high", "log odds", "doubtful"]
    return Table(name, headings, rows, collapsed_title=collapsed_title).drop_empty_columns()


def _describe_association(scores: Scores, key: str) -> Iterator[Paragraph]:
    text = ""
    if correlation := scores.rank_correlation:
        interval = "too few tasks for an interval"
        if correlation.low is not None:
            interval = f"95% CI {correlation.low:+.2f} to {correlation.high:+.2f}"
        text = f"Spearman's rank correlation with {key}: {correlation.value:+.2f} ({interval}). "
    yield Paragraph(
        f"{text}An association is no proof of cause: a transcript's subject, length or outcome can affect both."
    )
    if scores.doubtful:
        yield Paragraph(
            f"{scores.doubtful:,} rows are doubtful. Those that have a score are in these figures, unless most of "
            "their responses are missing."
        )


def _plot_means(key: str, measure: str, groups: Sequence[GroupMean]) -> Plot:
    means, lows, highs = np.array([[group.mean_probability, group.low, group.high] for group in groups], float).T
    is_series = len(groups) > 2 and all(type(group.key) in (int, float) for group in groups)

    def draw_axes(axes: Axes) -> None:
        errors = [means - lows, highs - means]
        if is_series:
            axes.errorbar(np.array([group.key for group in groups]), means, errors, fmt="o-", capsize=2, markersize=4)
            axes.axhline(0.5, color="grey", linestyle=":", linewidth=1)
            axes.set(xlabel=truncate_label(key, 48), ylabel=measure, ylim=(-0.02, 1.02))
            return
        names = [f"{truncate_label(format_field(group.key) or '(none)')} (n={group.transcripts:,})" for group in groups]
        axes.errorbar(means, range(len(groups)), xerr=errors, fmt="o", capsize=2, markersize=4)
        axes.set_yticks(range(len(groups)), names)
        axes.axvline(0.5, color="grey", linestyle=":", linewidth=1)
        axes.set(xlabel=measure, ylabel=truncate_label(key), xlim=(-0.02, 1.02), ylim=(len(groups) - 0.5, -0.5))

    size = (5.2, 3.1 if is_series else 1.3 + 0.26 * len(groups))
    return Plot("groups", f"The {measure} by {key}, with 95% confidence intervals.", draw_axes, size)
