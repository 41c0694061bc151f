"""A screen's plots."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from spurious.detector.detector import SplitName
from spurious.models.assistant_prefill import FORMAT_INSTRUCTION
from spurious.reporting.blocks import Plot, format_percent
from spurious.reporting.plots import format_source_label, quote_label, truncate_label, wrap_title
from spurious.screening.result import Ensemble, NullCurve, Result, TopProbe
from spurious.stats.arrays import BoolArray, FloatArray
from spurious.stats.metrics import compute_clopper_pearson_interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Predictions = Mapping[SplitName, tuple[FloatArray, BoolArray]]  # probabilities, and which rows are positive

_GREY = "#777777"
_CALIBRATION_BINS = 5
_RATE_PLOT_COUNT = 3
_LEGEND_ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 2, "borderaxespad": 0}


def group_predictions(result: Result) -> Predictions:
    """Return the held-out and the cross-validated predictions, if they have both labels."""
    splits: dict[SplitName, tuple[FloatArray, BoolArray]] = {}
    for name in result.evaluations:
        if name != "leave-one-source-out":
            rows = [prediction for prediction in result.tested if prediction.held_out == (name == "held-out")]
            is_positive = np.array([row.label == result.labels[0] for row in rows])
            splits[name] = np.array([row.probability for row in rows]), is_positive
    return splits


def compute_calibration_bins(probabilities: FloatArray, is_positive: BoolArray) -> Iterator[tuple[float, float, int]]:
    """Yield each bin's mean probability, positive fraction and size. The classes have equal total weight."""
    weights = np.where(is_positive, 1 / is_positive.sum(), 1 / (~is_positive).sum())
    bins = np.minimum(probabilities * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    for mask in (bins == index for index in np.unique(bins)):
        predicted, actual = np.average([probabilities[mask], is_positive[mask]], axis=1, weights=weights[mask])
        yield float(predicted), float(actual), int(mask.sum())


def plot_accuracies(result: Result) -> Plot:
    rows: list[tuple[str, float, tuple[float, float], str]] = [
        (name, figure.accuracy, (figure.low, figure.high), "C0") for name, figure in result.evaluations.items()
    ]
    split_name, headline = next(iter(result.evaluations.items()))
    baselines = sorted(headline.baselines.items(), key=lambda item: -item[1])
    rows[1:1] = [
        (name, accuracy, headline.baseline_intervals.get(name, (accuracy, accuracy)), _GREY)
        for name, accuracy in baselines
    ]

    def draw_axes(axes: Axes) -> None:
        for row, (_, accuracy, limits, color) in enumerate(rows):
            axes.plot(limits, [row, row], color=color)
            axes.plot(accuracy, row, "s" if color == _GREY else "o", color=color, markersize=5)
        axes.set_yticks(range(len(rows)), [name for name, *_ in rows])
        for label, (*_, color) in zip(axes.get_yticklabels(), rows, strict=True):
            label.set_color("#555555" if color == _GREY else color)
        if len(result.evaluations) > 1:
            axes.axhline(len(baselines) + 0.5, color="#dddddd", linewidth=1)
        axes.axvline(0.5, color=_GREY, linestyle=":", linewidth=1)
        left = min(0.45, *(limits[0] for _, _, limits, _ in rows)) - 0.02
        axes.set(xlabel="balanced accuracy", xlim=(left, 1.02), ylim=(len(rows) - 0.5, -0.5))

    caption = f"The detector (circles) and the {split_name} baselines (squares). Lines are 95% confidence intervals."
    return Plot("accuracy", caption, draw_axes)


def plot_answer_rates(result: Result) -> list[Plot]:
    """Return a plot for each of the best probes. Those that the hold-out was asked come first."""
    holdout_names = {source.name for source in result.sources if source.held_out}
    probes = sorted(
        result.probes, key=lambda probe: bool(holdout_names) and holdout_names.isdisjoint(probe.source_rates)
    )
    return [_plot_probe(result, probe) for probe in probes[:_RATE_PLOT_COUNT]]


def _plot_probe(result: Result, probe: TopProbe) -> Plot:
    rated = (source for source in result.sources if source.name in probe.source_rates)
    sources = sorted(rated, key=lambda source: result.labels.index(source.label))
    question = probe.question.removesuffix(FORMAT_INSTRUCTION)
    measure = f"{'rate' if result.read == 'sample' else 'mean probability'} of {quote_label(probe.answer)}"

    def draw_axes(axes: Axes) -> None:
        handles: dict[str, Any] = {}
        for row, source in enumerate(sources):
            index, rate = result.labels.index(source.label), probe.source_rates[source.name]
            limits = probe.source_intervals.get(source.name, (rate, rate))
            axes.plot(100 * np.array(limits), [row, row], color=f"C{index}", linewidth=1.2)
            style: dict[str, Any] = {"color": f"C{index}", "markerfacecolor": "white" if source.held_out else None}
            [marker] = axes.plot([100 * rate], [row], "o^"[index], **style, clip_on=False)
            handles.setdefault(quote_label(source.label), marker)
        names = [format_source_label(source.name, "held out" * source.held_out) for source in sources]
        axes.set_yticks(range(len(sources)), names)
        axes.set(xlabel=f"{measure} (%)", xlim=(0, 100 if result.read == "sample" else None))
        axes.set_ylim(len(sources) - 0.5, -0.5)
        axes.legend(handles.values(), handles, **_LEGEND_ABOVE)
        axes.figure.suptitle(wrap_title(question, 48), fontsize=10.5)

    caption = f'"{truncate_label(question, 120)}" The {measure} after each source'
    caption += ", with 95% confidence intervals." if probe.source_intervals else "."
    return Plot("rates", caption, draw_axes, (4.4, max(3.1, 1.2 + 0.19 * len(sources))))


def plot_null_curve(null: NullCurve, question_count: int) -> Plot:
    def draw_axes(axes: Axes) -> None:
        for fractions, style, color, label in (
            (null.real, "-", "C0", "true labels"),
            (null.shuffled, "--", _GREY, "shuffled labels"),
        ):
            percentages = np.where(np.array(fractions) > 0, 100 * np.array(fractions), np.nan)
            axes.plot(null.accuracies, percentages, style, color=color, label=label)
        limits = 100 * np.array([compute_clopper_pearson_interval(rate, question_count) for rate in null.real])
        axes.fill_between(null.accuracies, limits[:, 0], limits[:, 1], where=limits[:, 0] > 0, alpha=0.18, linewidth=0)
        axes.set(xlabel="accuracy of the best rule", ylabel="questions that reach it (%)", yscale="log")
        axes.set(xlim=(0.5, 1), ylim=(min(0.5, 20 / question_count), 130))
        axes.grid(axis="y", color="#eeeeee")
        axes.legend(**_LEGEND_ABOVE)

    index = int(np.argmax(np.abs(np.subtract(null.real, null.shuffled))))
    caption = (
        f"The screen against shuffled labels, with a 95% band over questions. They differ most at "
        f"{null.accuracies[index]:.2f}, reached by {format_percent(null.real[index])} of the questions, and by "
        f"{format_percent(null.shuffled[index])} after shuffling."
    )
    return Plot("null", caption, draw_axes)


def plot_ensembles(ensembles: Sequence[Ensemble]) -> Plot:
    sizes, accuracies = [ensemble.questions for ensemble in ensembles], [ensemble.accuracy for ensemble in ensembles]
    limits = np.array([ensemble.interval or (ensemble.accuracy, ensemble.accuracy) for ensemble in ensembles])

    def draw_axes(axes: Axes) -> None:
        axes.plot(sizes, accuracies, "o-", markersize=4)
        axes.vlines(sizes, *limits.T, linewidth=1)
        axes.axhline(0.5, color=_GREY, linestyle=":", linewidth=1)
        axes.set(xlabel="questions in the detector", ylabel="out-of-sample accuracy", xscale="log", ylim=(None, 1.02))

    figures = ", ".join(f"{ensemble.accuracy:.2f} with {ensemble.questions:,}" for ensemble in ensembles)
    intervals = ", with 95% confidence intervals" * bool(ensembles[0].interval)
    return Plot("ensembles", f"Accuracy by the number of questions{intervals}: {figures}.", draw_axes)


def plot_roc(splits: Predictions, result: Result) -> Plot:
    def draw_axes(axes: Axes) -> None:
        from sklearn.metrics import roc_curve

        for name, (probabilities, is_positive) in splits.items():
            [line] = axes.plot(*roc_curve(is_positive, probabilities)[:2], label=name)
            classes = [probabilities[mask] > 0.5 for mask in (~is_positive, is_positive)]
            x, y = (float(flags.mean()) for flags in classes)
            x_limits, y_limits = (compute_clopper_pearson_interval(flags.mean(), len(flags)) for flags in classes)
            axes.plot(x_limits, [y, y], [x, x], y_limits, color=line.get_color(), linewidth=1, alpha=0.5)
            axes.scatter(x, y, color=line.get_color())
        _draw_unit_square(axes, "false positive rate", f"recall of {quote_label(result.labels[0])}")

    areas = ", ".join(f"{result.evaluations[name].auc:.2f} {name}" for name in splits)
    caption = f"ROC curve. The AUC is {areas}. A mark is the detector's threshold, with approximate 95% intervals."
    return Plot("roc", caption, draw_axes)


def plot_calibration(splits: Predictions, result: Result) -> Plot:
    label = quote_label(result.labels[0])
    bins = {name: np.array(list(compute_calibration_bins(*predictions))).T for name, predictions in splits.items()}

    def draw_axes(axes: Axes) -> None:
        for name, (predicted, actual, sizes) in bins.items():
            [line] = axes.plot(predicted, actual, linewidth=1, label=name)
            limits = np.array(list(map(compute_clopper_pearson_interval, actual, sizes, strict=True)))
            axes.vlines(predicted, *limits.T, color=line.get_color(), linewidth=1, alpha=0.5)
            axes.scatter(predicted, actual, 8 + 200 * sizes / sizes.sum(), line.get_color(), clip_on=False)
        _draw_unit_square(axes, f"predicted probability of {label}", f"fraction that is {label}")

    errors = ", ".join(
        f"{np.average(np.abs(predicted - actual), weights=sizes):.2f} {name}"
        for name, (predicted, actual, sizes) in bins.items()
    )
    caption = (
        f"Calibration, with approximate 95% intervals. A mark's area shows its transcript count. "
        f"The expected calibration error is {errors}."
    )
    return Plot("calibration", caption, draw_axes)


def _draw_unit_square(axes: Axes, x_label: str, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], ":", color=_GREY, linewidth=1)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    axes.legend(**_LEGEND_ABOVE)
