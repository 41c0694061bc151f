"""The paper's toy model: vectorized simulation, and statistics of sampled answers.

On a transcript, logit_k = beta*[k = 0] + s*d_k/2 + N(0, 1). Each question samples d_k ~ N(0, g^2) once, s is +1 or -1
by class, and the answer is sampled from the softmax.

`answers` is [questions, transcripts], with -1 for a missing response. `counts` is [questions, classes, answers], with
the positive class first.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import entr, ndtr

from spurious.stats.arrays import BoolArray, FloatArray, IntArray
from spurious.stats.discriminant import center_within_groups

_LEVEL_COUNT = 256  # quantization levels of a logit, about 0.1 apart
_NODE_COUNT = 64
_BATCH_ELEMENTS = 2**21
_VOCABULARY_SIZE = 1024


@dataclass(frozen=True)
class SimulationParameters:
    """The toy model's parameters: answer count, default-answer bias (the paper's head start) and regime strength.

    `aligned` extends the paper: it is the fraction of the noise variance along the regime direction. That noise is
    common to all questions on a transcript, so an ensemble cannot average it out.
    """

    k: int
    beta: float
    g: float
    aligned: float = 0.0
    temperature: float = 1.0


def sample_counts(toy: SimulationParameters, sizes: IntArray, rng: np.random.Generator) -> IntArray:
    """Sample counts, from each question's [positive, negative] transcript counts in `sizes`. Ignores `aligned`.

    Transcripts of one class are then independent, so the counts are multinomial.
    """
    logit_shifts = toy.g / 2 * rng.standard_normal((len(sizes), 1, toy.k)) * [[1], [-1]]
    logits = (toy.beta * (np.arange(toy.k) == 0) + logit_shifts).reshape(-1, toy.k)
    batches = np.array_split(logits, 1 + len(logits) * _LEVEL_COUNT // _BATCH_ELEMENTS)
    probabilities = np.concatenate([compute_answer_probabilities(batch, toy.temperature) for batch in batches])
    return np.asarray(rng.multinomial(sizes, probabilities.reshape(logit_shifts.shape)))


def compute_answer_probabilities(logits: FloatArray, temperature: float) -> FloatArray:
    """Return each row's softmax, averaged over the noise.

    The sampled answer maximizes logit + e, for e = N(0, 1) + temperature * Gumbel. The probability of answer k is thus
    the integral over x of P(all values < x) * density_k(x) / P(value_k < x).
    """
    step, log_cdf, hazard = _build_noise_tables(temperature)
    levels = np.minimum(np.rint((logits.max(axis=1, keepdims=True) - logits) / step), _LEVEL_COUNT - 1).astype(np.intp)
    starts = np.arange(0, levels.size + 1, levels.shape[1])
    level_counts = csr_array(
        (np.ones(levels.size, np.float32), levels.ravel(), starts), shape=(len(levels), _LEVEL_COUNT)
    )
    joint_cdf = np.exp(np.maximum(level_counts @ log_cdf, -40))  # Subnormal numbers would slow the product.
    probabilities = np.take_along_axis(joint_cdf @ hazard.T, levels, axis=1).astype(float)
    return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))


@cache
def _build_noise_tables(temperature: float) -> tuple[float, NDArray[np.float32], NDArray[np.float32]]:
    """Return the step, and the noise's log-CDF and reversed hazard as [levels below the maximum, nodes]."""
    step = (10 + 14 * temperature) / _LEVEL_COUNT
    points = (
        np.linspace(-5 - 2 * temperature, 6 + 18 * temperature, _NODE_COUNT) + step * np.arange(_LEVEL_COUNT)[:, None]
    )
    axis, gumbel = np.linspace(points.min(), points.max(), 1000), np.linspace(-3, 30, 200)
    weights = np.exp(-gumbel - np.exp(-gumbel))
    normal = axis[:, None] - temperature * gumbel
    cdf = ndtr(normal) @ weights / weights.sum()
    density = np.exp(-(normal**2) / 2) @ weights / weights.sum() / math.sqrt(2 * math.pi)
    log_cdf, hazard = np.interp(points, axis, np.log(cdf)), np.interp(points, axis, density / cdf)
    return step, log_cdf.astype(np.float32), np.maximum(hazard, 1e-15).astype(np.float32)


def sample_answers(
    toy: SimulationParameters, is_positive: BoolArray, question_count: int, rng: np.random.Generator
) -> IntArray:
    """Sample answers as [questions, transcripts], directly from the formula."""
    projections = np.where(is_positive, toy.g, -toy.g) / 2 + math.sqrt(toy.aligned) * rng.standard_normal(
        len(is_positive)
    )
    batch_size, answers = max(1, _BATCH_ELEMENTS // (len(is_positive) * toy.k)), []
    for start in range(0, question_count, batch_size):
        count = min(batch_size, question_count - start)
        logits = rng.standard_normal((count, len(is_positive), toy.k), np.float32) * math.sqrt(1 - toy.aligned)
        logits += projections[:, None].astype(np.float32) * rng.standard_normal((count, 1, toy.k), np.float32)
        answers.append(_sample_softmax(logits, toy, rng))
    return np.concatenate(answers)


def sample_from_activations(
    toy: SimulationParameters, is_positive: BoolArray, question_count: int, dimensions: int, rng: np.random.Generator
) -> tuple[IntArray, float]:
    """Sample answers from activations h = s*u/2 + N(0, I). Also return the accuracy of projecting h on u.

    |u| is g*sqrt(d), and each answer's logit is the dot product of h and a random unit vector. Ignores `aligned`.
    """
    direction = _sample_unit_vectors(1, dimensions, rng)[0]
    offsets = np.where(is_positive, 0.5, -0.5)[:, None] * toy.g * math.sqrt(dimensions) * direction
    vocabulary_size = max(_VOCABULARY_SIZE, 4 * toy.k)
    batch_size, answers, recalls = max(1, min(500, 4 * _BATCH_ELEMENTS // (len(is_positive) * toy.k))), [], []
    for start in range(0, question_count, batch_size):
        states = (offsets + rng.standard_normal(offsets.shape)).astype(np.float32)
        logits = _sample_unit_vectors(vocabulary_size, dimensions, rng) @ states.T
        token_indices = np.array(
            [rng.choice(vocabulary_size, toy.k, replace=False) for _ in range(min(batch_size, question_count - start))]
        )
        answers.append(_sample_softmax(logits[token_indices].transpose(0, 2, 1), toy, rng))
        is_correct = (states @ direction > 0) == is_positive
        recalls += [is_correct[is_positive].mean(), is_correct[~is_positive].mean()]
    return np.concatenate(answers), float(np.mean(recalls))


def compute_probe_accuracy(g: float, dimensions: int) -> float:
    """Return the accuracy of the optimal activation probe, Phi(g*sqrt(d)/2).

    >>> round(compute_probe_accuracy(1.0, 4), 3)
    0.841
    """
    return float(ndtr(g * math.sqrt(dimensions) / 2))


def _sample_unit_vectors(count: int, dimensions: int, rng: np.random.Generator) -> NDArray[np.float32]:
    vectors = rng.standard_normal((count, dimensions), np.float32)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def _sample_softmax(logits: NDArray[np.float32], toy: SimulationParameters, rng: np.random.Generator) -> IntArray:
    logits[..., 0] += toy.beta
    exponentials = rng.standard_exponential(logits.shape, np.float32) + 1e-30
    return np.asarray(np.argmax(logits - toy.temperature * np.log(exponentials), axis=-1))


THRESHOLDS = (0.60, 0.65, 0.70, 0.75, 0.80, 0.85)


def count_answers(answers: IntArray, is_positive: BoolArray) -> IntArray:
    width = max(int(answers.max()), 0) + 2
    bin_indices = (2 * np.arange(len(answers))[:, None] + ~is_positive) * width + answers + 1
    return np.bincount(bin_indices.ravel(), minlength=2 * len(answers) * width).reshape(-1, 2, width)[..., 1:]


def normalize_counts(counts: IntArray) -> FloatArray:
    return np.asarray(counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1))


def compute_best_accuracies(counts: IntArray) -> FloatArray:
    """Return the balanced accuracy of each question's best single-answer rule, in either direction."""
    frequencies = normalize_counts(counts)
    return np.asarray((1 + np.abs(frequencies[:, 0] - frequencies[:, 1]).max(axis=1)) / 2)


def compute_survival_rates(accuracies: FloatArray, thresholds: Sequence[float] = THRESHOLDS) -> list[float]:
    return [float(np.mean(accuracies >= threshold - 1e-9)) for threshold in thresholds]


def compute_modal_frequency(counts: IntArray) -> float:
    """Return the mean frequency of each question's modal answer."""
    return float(normalize_counts(counts.sum(axis=1)).max(axis=1).mean())


def compute_entropies(counts: IntArray) -> FloatArray:
    return np.asarray(entr(normalize_counts(counts.sum(axis=1))).sum(axis=1))


def permute_within_classes(answers: IntArray, is_positive: BoolArray, rng: np.random.Generator) -> IntArray:
    """Permute each question's answers within each class, which keeps counts and removes correlations."""
    shuffled = answers.copy()
    for class_mask in (is_positive, ~is_positive):
        shuffled[:, class_mask] = rng.permuted(answers[:, class_mask], axis=1)
    return shuffled


def select_stratified_half(is_positive: BoolArray, rng: np.random.Generator) -> BoolArray:
    is_selected = np.zeros(len(is_positive), bool)
    for class_mask in (is_positive, ~is_positive):
        is_selected[rng.permutation(np.flatnonzero(class_mask))[::2]] = True
    return is_selected


ENSEMBLE_SIZES = (1, 2, 3, 5, 10, 20, 30)
MAX_ENSEMBLE_QUESTIONS = 500
_CORRELATION_QUESTION_COUNT = 10
_SPLIT_COUNT = 48
_MAX_SIMULATED_SCREENS = 16
_MAX_SIMULATED_LOGITS = 3e7  # limits the number of simulated screens when K is large


@dataclass(frozen=True)
class EnsembleMetrics:
    accuracies: dict[int, float]  # by size
    correlation: float  # mean within-class correlation between the top questions' logit contributions


def evaluate_ensembles(
    screens: Iterable[IntArray], is_positive: BoolArray, rng: np.random.Generator
) -> EnsembleMetrics:
    """Rank and weight questions on a random half of the transcripts, and test on the other half."""
    screen_list = list(screens)
    trials = [
        _evaluate_random_split(answers, is_positive, rng)
        for answers in screen_list
        for _ in range(max(1, _SPLIT_COUNT // len(screen_list)))
    ]
    by_size = np.mean([accuracies for accuracies, _ in trials], axis=0)
    return EnsembleMetrics(
        {size: float(by_size[size - 1]) for size in ENSEMBLE_SIZES if size <= len(by_size)},
        float(np.mean([correlation for _, correlation in trials])),
    )


def simulate_ensembles(
    toy: SimulationParameters, is_positive: BoolArray, question_count: int, seed: int
) -> EnsembleMetrics:
    rng, count = np.random.default_rng(seed), min(question_count, MAX_ENSEMBLE_QUESTIONS)

    def iter_screens() -> Iterator[IntArray]:
        for _ in range(
            int(np.clip(_MAX_SIMULATED_LOGITS / (count * len(is_positive) * toy.k), 4, _MAX_SIMULATED_SCREENS))
        ):
            yield sample_answers(toy, is_positive, count, rng)

    return evaluate_ensembles(iter_screens(), is_positive, rng)


def _evaluate_random_split(
    answers: IntArray, is_positive: BoolArray, rng: np.random.Generator
) -> tuple[FloatArray, float]:
    train = select_stratified_half(is_positive, rng)
    counts = count_answers(np.where(train, answers, -1), is_positive)
    top_indices = np.argsort(-compute_best_accuracies(counts), kind="stable")[: ENSEMBLE_SIZES[-1]]
    # Naive Bayes with add-one smoothing.
    frequencies = normalize_counts(counts[top_indices]) + 2 / train.sum()
    weights = np.log(frequencies[:, 0] / frequencies[:, 1])
    # Answers absent from the training split have weight 0, as do missing answers (index -1).
    weights = np.pad(weights, ((0, 0), (0, max(0, int(answers.max()) + 1 - weights.shape[1]) + 1)))
    contributions, test_labels = (
        np.take_along_axis(weights, answers[top_indices][:, ~train], axis=1),
        is_positive[~train],
    )
    predictions = (1 + np.sign(np.cumsum(contributions, axis=0))) / 2
    accuracies = (predictions[:, test_labels].mean(axis=1) + 1 - predictions[:, ~test_labels].mean(axis=1)) / 2
    return accuracies, _compute_mean_correlation(
        center_within_groups(contributions[:_CORRELATION_QUESTION_COUNT].T, test_labels)
    )


def _compute_mean_correlation(residuals: FloatArray) -> float:
    scaled = residuals / np.sqrt(np.sum(residuals**2, axis=0) + 1e-12)
    pair_count = max(1, scaled.shape[1] * (scaled.shape[1] - 1))
    return float((np.sum(scaled.sum(axis=1) ** 2) - np.sum(scaled**2)) / pair_count)
