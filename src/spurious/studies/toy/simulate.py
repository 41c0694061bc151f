"""`spurious.toy_simulate`, and the simulations behind the paper's panels A to D."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from spurious.arguments import require_range
from spurious.errors import InputError
from spurious.stats.arrays import FloatArray, IntArray
from spurious.studies.toy.matching import MEDIUM_QUESTION_COUNT, simulate_counts
from spurious.studies.toy.model import (
    MAX_ENSEMBLE_QUESTIONS,
    THRESHOLDS,
    SimulationParameters,
    compute_best_accuracies,
    compute_probe_accuracy,
    compute_survival_rates,
    count_answers,
    sample_answers,
    sample_counts,
    sample_from_activations,
    simulate_ensembles,
)
from spurious.studies.toy.results import ActivationProbe, Curve, Panels, Simulation, tabulate_survival_rates


def simulate_screen(
    toy: SimulationParameters,
    eval_count: int,
    real_count: int,
    question_count: int,
    dimensions: int | None,
    with_ensembles: bool,
    seed: int,
) -> Simulation:
    rng, is_positive, probe = np.random.default_rng(seed), np.arange(eval_count + real_count) < eval_count, None
    if dimensions is not None:
        answers, simulated_accuracy = sample_from_activations(toy, is_positive, question_count, dimensions, rng)
        counts, optimal_accuracy = count_answers(answers, is_positive), compute_probe_accuracy(toy.g, dimensions)
        probe = ActivationProbe(dimensions=dimensions, accuracy=optimal_accuracy, simulated_accuracy=simulated_accuracy)
    elif toy.aligned:
        counts = count_answers(sample_answers(toy, is_positive, question_count, rng), is_positive)
    else:
        counts = sample_counts(toy, np.tile([eval_count, real_count], (question_count, 1)), rng)
    return Simulation(
        toy=toy,
        questions=question_count,
        transcripts={"eval": eval_count, "real": real_count},
        shares=tabulate_survival_rates(compute_best_accuracies(counts)),
        activation_probe=probe,
        ensembles=simulate_ensembles(toy, is_positive, question_count, seed).accuracies if with_ensembles else None,
    )


_MAX_ELEMENTS = 10**8


def toy_simulate(
    *,
    k: int = 3,
    beta: float = 2.56,
    g: float = 1.2,
    real: int = 60,
    eval: int = 90,
    questions: int = 20_000,
    temperature: float = 1.0,
    aligned: float | None = None,
    dimensions: int | None = None,
    seed: int = 0,
) -> Simulation:
    """Simulate a screen of the paper's toy model. The defaults are the paper's fit to GPT-5.6 Luna.

    >>> round(toy_simulate().shares["0.70"], 1)
    0.1

    Args:
        k: The number of answers per question (K).
        beta: The default answer's logit bias.
        g: The regime strength: the standard deviation of each answer's logit shift.
        real: The number of real transcripts.
        eval: The number of evaluation transcripts.
        questions: The number of questions.
        temperature: The sampling temperature.
        aligned: If set, also evaluate ensembles, with this fraction of the noise along the regime direction.
        dimensions: If set, compute the logits from simulated activations of this dimension.
        seed: The random seed.

    Returns:
        The fraction of questions at or above each accuracy, and any ensemble or activation probe results.

    Raises:
        InputError: An argument is out of range, or the simulation is too large.
    """
    for name, value, low, high in (
        ("--k", k, 2, 1000),
        ("--beta", beta, 0, 50),
        ("--g", g, 0, 50),
        ("--real", real, 2, 100_000),
        ("--eval", eval, 2, 100_000),
        ("--questions", questions, 1, 1_000_000),
        ("--temperature", temperature, 0.01, 2),
        ("--aligned", aligned, 0, 1),
        ("--dimensions", dimensions, 1, 20_000),
        ("--seed", seed, 0, 2**63),
    ):
        require_range(name, value, low, high)
    if aligned and dimensions:
        raise InputError("--dimensions simulates activations with isotropic noise. Remove --aligned.")
    elements_per_question = max(k, real + eval) if aligned is not None or dimensions else k
    if max(questions * elements_per_question, (real + eval) * (dimensions or 0)) > _MAX_ELEMENTS:
        raise InputError("The simulation exceeds the memory limit. Lower --questions, --real or --eval.")
    toy = SimulationParameters(k, beta, g, aligned or 0.0, temperature)
    return simulate_screen(toy, eval, real, questions, dimensions, aligned is not None, seed)


# The paper's published results for 500 questions on GPT-5.6 Luna.
LUNA = SimulationParameters(3, 2.56, 1.2)
LUNA_SIZES = np.array([90, 60])
LUNA_SURVIVAL_RATES = (0.41, 0.174, 0.068, 0.018, 0.006)
LUNA_ENSEMBLES = {1: 0.810, 5: 0.875, 10: 0.914, 30: 0.948}

_ACCURACY_GRID = np.linspace(0.5, 0.9, 17).round(3).tolist()
_G_GRID = (0.0, 0.3, 0.6, 1.2, 2.0)
_K_GRID = (2, 3, 5, 10, 20, 50, 100)
_BETA_GRID = (0.0, 2.0, 4.0, 6.0)
_PANEL_C_THRESHOLD = 0.65


def build_survival_curve(name: str, accuracies: FloatArray, measured: bool = False) -> Curve:
    return Curve(name=name, x=_ACCURACY_GRID, y=compute_survival_rates(accuracies, _ACCURACY_GRID), measured=measured)


def build_size_curve(name: str, accuracies: Mapping[int, float], measured: bool = False) -> Curve:
    return Curve(name=name, x=list(accuracies), y=list(accuracies.values()), measured=measured)


def build_panels(
    toy: SimulationParameters, sizes: IntArray, screen_curves: list[Curve], ensemble_curves: list[Curve]
) -> Panels:
    def simulate_accuracies(g: float) -> FloatArray:
        return compute_best_accuracies(simulate_counts(replace(toy, g=g), sizes))

    def simulate_survival_rate(k: int, beta: float) -> float:
        return compute_survival_rates(
            compute_best_accuracies(simulate_counts(replace(toy, k=k, beta=beta), sizes, MEDIUM_QUESTION_COUNT)),
            [_PANEL_C_THRESHOLD],
        )[0]

    return Panels(
        a=[
            *screen_curves,
            build_survival_curve(f"toy, g = {toy.g:.2f}", simulate_accuracies(toy.g)),
            build_survival_curve("toy, g = 0", simulate_accuracies(g=0)),
        ],
        b=[build_survival_curve(f"g = {g:g}", simulate_accuracies(g=g)) for g in _G_GRID],
        c=[
            Curve(name=f"beta = {beta:g}", x=list(_K_GRID), y=[simulate_survival_rate(k, beta) for k in _K_GRID])
            for beta in _BETA_GRID
        ],
        d=ensemble_curves,
        c_accuracy=_PANEL_C_THRESHOLD,
    )


def build_published_panels() -> Panels:
    screen = Curve(
        name="Luna, published",
        x=list(THRESHOLDS[: len(LUNA_SURVIVAL_RATES)]),
        y=list(LUNA_SURVIVAL_RATES),
        measured=True,
    )
    is_positive = np.arange(LUNA_SIZES.sum()) < LUNA_SIZES[0]
    ensemble_curves = [
        build_size_curve("Luna, published", LUNA_ENSEMBLES, measured=True),
        build_size_curve("toy", simulate_ensembles(LUNA, is_positive, MAX_ENSEMBLE_QUESTIONS, 0).accuracies),
    ]
    return build_panels(LUNA, LUNA_SIZES, [screen], ensemble_curves)
