"""Results of the toy commands, and their report sections."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from pydantic import BaseModel

from spurious.reporting.blocks import Block, Paragraph, Plot, Reportable, Section, Table
from spurious.stats.arrays import FloatArray
from spurious.studies.toy.model import THRESHOLDS, SimulationParameters, compute_survival_rates

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SurvivalRates = dict[str, float]  # the fraction of questions at or above each accuracy, from "0.60" to "0.85"


def tabulate_survival_rates(accuracies: FloatArray) -> SurvivalRates:
    return {
        f"{threshold:.2f}": rate for threshold, rate in zip(THRESHOLDS, compute_survival_rates(accuracies), strict=True)
    }


class ActivationProbe(BaseModel, frozen=True):
    dimensions: int
    accuracy: float  # Phi(g*sqrt(d)/2)
    simulated_accuracy: float


class Simulation(BaseModel, Reportable, frozen=True):
    section_builder: ClassVar[str] = "spurious.studies.toy.results:build_simulation_section"

    toy: SimulationParameters
    questions: int
    transcripts: dict[str, int]
    shares: SurvivalRates
    activation_probe: ActivationProbe | None
    ensembles: dict[int, float] | None  # accuracy by size


class Curve(BaseModel, frozen=True):
    name: str
    x: list[float]
    y: list[float]
    measured: bool = False  # observed in a screen, rather than simulated


class Panels(BaseModel, Reportable, frozen=True):
    """The data of the paper's panels A to D."""

    section_builder: ClassVar[str] = "spurious.studies.toy.results:build_panels_section"

    a: list[Curve]  # the fraction of questions at or above each accuracy
    b: list[Curve]  # the same, for several g
    c: list[Curve]  # the fraction at or above `c_accuracy` against K, for several beta
    d: list[Curve]  # an ensemble's accuracy against its size
    c_accuracy: float


class EnsembleTest(BaseModel, frozen=True):
    """Whether correlated questions explain why the toy's large ensembles beat real ones. Accuracies are by size."""

    correlation: float  # mean within-class correlation between the top ten questions' logit contributions
    aligned: float  # the value at which the toy has the same correlation
    real: dict[int, float]
    decorrelated: dict[int, float]  # the same answers, permuted within each class for each question
    toy: dict[int, float]
    aligned_toy: dict[int, float]


class ToyFit(BaseModel, Reportable, frozen=True):
    section_builder: ClassVar[str] = "spurious.studies.toy.results:build_fit_section"

    k: int
    beta: float
    g: float
    g_low: float  # 95% confidence interval, for new questions on these transcripts
    g_high: float
    paper_rule: SimulationParameters
    questions: int
    transcripts: dict[str, int]
    perplexity: float  # the median
    top_share: float
    shares: SurvivalRates
    toy_shares: SurvivalRates
    paper_rule_shares: SurvivalRates
    shuffled_shares: SurvivalRates
    ensembles: EnsembleTest | None
    panels: Panels
    notes: list[str]
    new_calls: int = 0
    dollars: float | None = 0.0


def build_fit_section(fit: ToyFit) -> Section:
    blocks: list[Block] = [
        Paragraph(
            f"Regime strength g = {fit.g:.2f} (95% CI {fit.g_low:.2f} to {fit.g_high:.2f}, for new questions on "
            f"these transcripts), with K = {fit.k} and beta = {fit.beta:.2f}.",
            "lead",
        ),
        Paragraph(
            f"From {fit.questions:,} questions on {_format_transcript_counts(fit.transcripts)}. "
            "Their median perplexity is "
            f"{fit.perplexity:.1f}, and their mean modal frequency {fit.top_share:.0%}. "
            "The paper's rule takes K to be that "
            f"perplexity, and gives {_format_parameters(fit.paper_rule)}."
        ),
        _build_survival_table(
            {
                "this screen": fit.shares,
                "toy": fit.toy_shares,
                "toy, by the paper's rule": fit.paper_rule_shares,
                "labels shuffled": fit.shuffled_shares,
            }
        ),
    ]
    if fit.ensembles:
        blocks += _build_ensemble_blocks(fit.ensembles)
    return Section(
        "The toy model", [*blocks, *iter_panel_plots(fit.panels), *(Paragraph(note, "quiet") for note in fit.notes)]
    )


def build_simulation_section(simulation: Simulation) -> Section:
    blocks: list[Block] = [
        Paragraph(
            f"{simulation.questions:,} questions on {_format_transcript_counts(simulation.transcripts)}, "
            f"with {_format_parameters(simulation.toy)}.",
            "lead",
        ),
        _build_survival_table({"toy": simulation.shares}),
    ]
    if probe := simulation.activation_probe:
        blocks.append(
            Paragraph(
                f"In {probe.dimensions:,} dimensions, the best activation probe has accuracy {probe.accuracy:.4f} by "
                f"the formula, and {probe.simulated_accuracy:.4f} on the simulated activations."
            )
        )
    if simulation.ensembles:
        blocks.append(_build_ensemble_table({f"toy, aligned = {simulation.toy.aligned:g}": simulation.ensembles}))
    return Section("The toy model", blocks)


def iter_panel_plots(panels: Panels) -> Iterator[Plot]:
    accuracy_label, fraction_label = "accuracy of the best rule", "fraction of questions at or above"
    threshold_label = f"fraction of questions reaching {panels.c_accuracy:.2f}"
    for letter, curves, title, x_label, y_label, scales in (
        ("a", panels.a, "Distribution of question accuracy", accuracy_label, fraction_label, ("linear", "log")),
        ("b", panels.b, "The toy at several regime strengths", accuracy_label, fraction_label, ("linear", "log")),
        (
            "c",
            panels.c,
            "The toy by answer count and default-answer bias",
            "answers, K",
            threshold_label,
            ("log", "linear"),
        ),
        ("d", panels.d, "Ensembles, selected on half of the transcripts", "questions", "accuracy", ("log", "linear")),
    ):
        if curves:
            yield Plot(
                f"toy-panel-{letter}",
                f"{letter.upper()}. {title}.",
                partial(_draw_curves, curves, x_label, y_label, scales),
            )


def _draw_curves(curves: Sequence[Curve], x_label: str, y_label: str, scales: tuple[str, str], axes: Axes) -> None:
    for curve in curves:
        points = [(x, y) for x, y in zip(curve.x, curve.y, strict=True) if y > 0 or scales[1] != "log"]
        axes.plot(*zip(*points, strict=True), "o:" if curve.measured else "-", markersize=4, label=curve.name)
    axes.set(xlabel=x_label, ylabel=y_label, xscale=scales[0], yscale=scales[1])
    if scales[0] == "log":
        axes.set_xticks(max((curve.x for curve in curves), key=len))
    axes.legend()


def _build_ensemble_blocks(test: EnsembleTest) -> list[Block]:
    size = max(test.real)
    return [
        _build_ensemble_table(
            {
                "this screen": test.real,
                "this screen, decorrelated": test.decorrelated,
                "toy": test.toy,
                f"toy, aligned = {test.aligned:.2f}": test.aligned_toy,
            }
        ),
        Paragraph(
            f"The top questions have a within-class correlation of {test.correlation:.2f}. "
            f"At {size} questions the "
            f"toy's error is {test.toy[size] - test.real[size]:+.3f}, or "
            f"{test.aligned_toy[size] - test.real[size]:+.3f} "
            "with that correlation matched. Permuting each question's answers within each class, which removes "
            f"the correlation alone, changes the accuracy by {test.decorrelated[size] - test.real[size]:+.3f}."
        ),
    ]


def _build_survival_table(rows: Mapping[str, SurvivalRates]) -> Table:
    thresholds = next(iter(rows.values()))
    cells = [[name, *(f"{rate:.2%}" for rate in rates.values())] for name, rates in rows.items()]
    return Table("toy-shares", ["questions reaching", *thresholds], cells)


def _build_ensemble_table(rows: Mapping[str, Mapping[int, float]]) -> Table:
    sizes = next(iter(rows.values()))
    cells = [[name, *(f"{accuracy:.3f}" for accuracy in by_size.values())] for name, by_size in rows.items()]
    return Table("toy-ensembles", ["accuracy of an ensemble of", *map(str, sizes)], cells)


def _format_parameters(toy: SimulationParameters) -> str:
    return f"K = {toy.k}, beta = {toy.beta:.2f}, g = {toy.g:.2f}"


def _format_transcript_counts(counts: Mapping[str, int]) -> str:
    return " and ".join(f'{count:,} "{label}"' for label, count in counts.items()) + " transcripts"


def build_panels_section(panels: Panels) -> Section:
    return Section("The toy model", list(iter_panel_plots(panels)))
