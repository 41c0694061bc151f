"""The result of `track` and its report section. They are separate so that a report does not import the job runner."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import BaseModel

from spurious.reporting.blocks import Paragraph, Plot, Reportable, Section, Table, format_number, format_usd
from spurious.reporting.plots import quote_label, truncate_label
from spurious.reporting.report import build_data_frame
from spurious.screening.result import format_reasons
from spurious.stats.intervals import Interval
from spurious.studies.common import HeldOutMetrics, format_metrics
from spurious.transcripts.fields import flatten_fields

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SignalState = Literal["holds", "drifted", "not found", "unclear"]
_MAX_TICK_COUNT = 12


class CheckpointResult(BaseModel, frozen=True):
    model: str
    weights: str | None = None  # None in a result of format 1
    frozen: HeldOutMetrics | None
    refitted: HeldOutMetrics | None
    state: SignalState
    # By true label: the frozen detector's mean probability of the first label. Empty in a result of format 2.
    mean_probabilities: dict[str, Interval] = {}
    responses: int | None = None  # None in a result of format 2
    missing: dict[str, int] = {}  # of those, by reason


class Track(BaseModel, Reportable, frozen=True):
    """The result of `spurious.track`."""

    section_builder: ClassVar[str] = "spurious.studies.track_result:build_section"

    model: str  # the screened model
    screened: HeldOutMetrics | None  # of the screened model, on the same transcripts
    screened_probabilities: dict[str, Interval] = {}  # as in `CheckpointResult`
    questions: int  # the number of candidates for a refit
    checkpoints: list[CheckpointResult]
    new_calls: int
    dollars: float | None

    def to_pandas(self, table: str | None = None) -> Any:
        """Return a data frame with a row for each checkpoint and a column for each figure, or the named `table`."""
        if table is not None:
            return super().to_pandas(table)
        return build_data_frame(flatten_fields(checkpoint.model_dump()) for checkpoint in self.checkpoints)

    def merge_earlier(self, earlier: Track | None) -> Track:
        """Return this result with the other checkpoints of `earlier`, which come first."""
        kept = [
            old
            for old in (earlier.checkpoints if earlier else [])
            if not any(new.model == old.model and old.weights in (None, new.weights) for new in self.checkpoints)
        ]
        repeated = {old.model: index for index, old in enumerate(earlier.checkpoints if earlier else [])}
        merged = sorted(
            [*kept, *self.checkpoints], key=lambda checkpoint: repeated.get(checkpoint.model, len(repeated))
        )
        return self.model_copy(update={"checkpoints": merged if kept else self.checkpoints})


def build_section(track: Track) -> Section:
    headings = ["", "checkpoint", "frozen", "95% CI", "AUC", "refitted", "refitted 95% CI", "refitted AUC", "signal"]
    rows = [
        [str(number), result.model, *format_metrics(result.frozen), *format_metrics(result.refitted), result.state]
        for number, result in enumerate(track.checkpoints, 1)
    ]
    summary = []
    if metrics := track.screened:
        summary.append(Paragraph(f"On {track.model}: {metrics.accuracy:.2f}, on {metrics.transcripts:,} transcripts."))
    description = "The accuracy of the frozen and the refitted detector, with 95% confidence intervals."
    means_table, means_plot = _build_mean_blocks(track)
    return Section(
        "Checkpoints",
        [
            *summary,
            Table("track", headings, rows),
            *(
                Paragraph(
                    f"{result.model}: {sum(result.missing.values()):,} of {result.responses:,} responses are missing "
                    f"({format_reasons(result.missing)})."
                )
                for result in track.checkpoints
                if result.missing
            ),
            *means_table,
            Plot("track", description, partial(_plot_accuracies, track)),
            *means_plot,
            Paragraph(
                '"Drifted": the answers changed, and a refit recovers the signal. "Not found": a refit on '
                f"{track.questions:,} questions is also at chance; more --questions or a new screen may do better. "
                '"Unclear": many responses are missing, or only the refit is above chance and not clearly better.',
                "quiet",
            ),
            Paragraph(f"{track.new_calls:,} new calls, {format_usd(track.dollars)}.", "quiet"),
        ],
    )


def _build_mean_blocks(track: Track) -> tuple[list[Paragraph | Table], list[Plot]]:
    """Accuracy is 0.5 both where everything is classified as the first label and where nothing is."""
    if len(labels := list(track.screened_probabilities)) < 2:
        return [], []
    measure = f"mean P({labels[0]})"
    means = [track.screened_probabilities, *(checkpoint.mean_probabilities for checkpoint in track.checkpoints)]
    names = [f"{track.model} (screened)", *(checkpoint.model for checkpoint in track.checkpoints)]

    def format_mean(mean: Interval | None) -> list[str]:
        return [format_number(mean.value), f"{mean.low:.2f} to {mean.high:.2f}"] if mean else ["", ""]

    def draw_axes(axes: Axes) -> None:
        for label in labels:
            points = [(number, *astuple(row[label])) for number, row in enumerate(means) if label in row]
            numbers, values, lows, highs = np.array(points).T
            axes.errorbar(numbers, values, [values - lows, highs - values], marker="o", label=quote_label(label))
        _name_checkpoints(axes, ["screened", *names[1:]], 0)
        axes.set(ylabel=truncate_label(measure), ylim=(-0.02, 1.02))

    headings = ["", "checkpoint", *(text for label in labels for text in (f"on {label}", f"95% CI on {label}"))]
    rows = [
        [str(number), name, *(cell for label in labels for cell in format_mean(row.get(label)))]
        for number, (name, row) in enumerate(zip(names, means, strict=True))
    ]
    caption = f"The frozen detector's {measure} on the transcripts of each label"
    return (
        [Paragraph(f"{caption}:"), Table("track_means", headings, rows)],
        [Plot("track_means", f"{caption}, with 95% confidence intervals.", draw_axes)],
    )


def _name_checkpoints(axes: Axes, specs: Sequence[str], start: int) -> None:
    # Checkpoints differ in the end of their names.
    names = [truncate_label(spec.rstrip("/").rpartition("/")[2][::-1], 16)[::-1] for spec in specs]
    step = 1 + len(names) // _MAX_TICK_COUNT
    axes.set_xticks(range(start, start + len(names), step), names[::step], rotation=30, ha="right")
    axes.axhline(0.5, color="grey", linestyle=":")
    axes.legend()


def _plot_accuracies(track: Track, axes: Axes) -> None:
    for name, offset in (("frozen", -0.05), ("refitted", 0.05)):
        points = {
            number + offset: metrics
            for number, checkpoint in enumerate(track.checkpoints, 1)
            if (metrics := getattr(checkpoint, name))
        }
        accuracies = [metrics.accuracy for metrics in points.values()]
        lower_errors = [metrics.accuracy - metrics.low for metrics in points.values()]
        upper_errors = [metrics.high - metrics.accuracy for metrics in points.values()]
        axes.errorbar(list(points), accuracies, [lower_errors, upper_errors], marker="o", label=name)
    _name_checkpoints(axes, [checkpoint.model for checkpoint in track.checkpoints], 1)
    axes.set(ylabel="balanced accuracy")
