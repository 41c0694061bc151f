from itertools import combinations

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import fisher_exact
from sklearn.metrics import balanced_accuracy_score

from spurious.stats.boundary import compute_stopping_boundary
from spurious.stats.calibration import fit_platt_slope
from spurious.stats.discriminant import allocate_samples, fit_ridge_discriminant
from spurious.stats.metrics import (
    compute_accuracy_interval,
    compute_auc,
    compute_balanced_accuracy,
    compute_prediction_interval,
)
from spurious.stats.rules import compute_question_p_value, find_best_rule
from spurious.stats.shrinkage import estimate_rate_differences

POSITIVE = np.arange(50) < 30


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("sampled", [True, False])
def test_the_best_rule_is_the_one_that_trying_every_rule_finds(seed, sampled):
    rng = np.random.default_rng(seed)
    values = np.eye(4)[rng.integers(4, size=50)] if sampled else rng.normal(size=(50, 3)).round(1)
    values[rng.random(50) < 0.1] = np.nan
    read = ~np.isnan(values[:, 0])
    tried = [balanced_accuracy_score(POSITIVE[read], column >= cut) for column in values[read].T for cut in set(column)]
    assert find_best_rule(values, POSITIVE).accuracy == pytest.approx(max(max(tried), 1 - min(tried)))


def test_a_question_with_no_response_under_a_label_has_no_rule():
    assert find_best_rule(np.where(POSITIVE[:, None], 1.0, np.nan), POSITIVE) is None


def test_a_p_value_is_fishers_times_the_rules_tried():
    frog = np.arange(50) % 30 < np.where(POSITIVE, 24, 5)
    table = [[24, 6], [5, 15]]
    values = np.column_stack([frog, ~frog]).astype(float)
    assert compute_question_p_value(values, POSITIVE) == pytest.approx(4 * fisher_exact(table, "greater").pvalue)


@pytest.mark.parametrize("sampled", [True, False])
def test_p_values_hold_their_level_when_labels_mean_nothing(sampled):
    rng = np.random.default_rng(0)
    draws = (np.eye(5)[rng.integers(5, size=50)] if sampled else rng.normal(size=(50, 5)) for _ in range(600))
    assert np.mean([compute_question_p_value(values, POSITIVE) <= 0.05 for values in draws]) < 0.07


@pytest.mark.parametrize("seed", range(5))
def test_accuracy_and_auc_match_their_definitions(seed):
    logits = (np.random.default_rng(seed).normal(size=50) + POSITIVE).round(1) + 0.01
    assert compute_balanced_accuracy(logits, POSITIVE) == pytest.approx(balanced_accuracy_score(POSITIVE, logits > 0))
    assert compute_auc(logits, POSITIVE) == pytest.approx(
        np.mean(np.sign(logits[POSITIVE, None] - logits[~POSITIVE]) + 1) / 2
    )


@pytest.mark.parametrize(("recalls", "copies"), [((0.5, 0.5), 1), ((0.97, 0.7), 1), ((0.8, 0.8), 5)])
def test_the_accuracy_interval_covers_even_when_transcripts_come_in_groups(recalls, copies):
    rng, groups, covered = np.random.default_rng(0), np.arange(50) // copies, []
    for _ in range(400):
        is_correct = rng.random(50)[groups] < np.where(POSITIVE, *recalls)
        low, high = compute_accuracy_interval(np.where(is_correct == POSITIVE, 1.0, -1.0), POSITIVE, groups.astype(str))
        covered.append(low <= np.mean(recalls) <= high)
    assert np.mean(covered) >= 0.94


def test_the_interval_for_new_sources_covers_and_needs_three_a_label():
    rng, sources, covered = np.random.default_rng(0), np.arange(180) // 30, []
    positive = sources < 3
    for _ in range(200):
        margins = rng.normal(1, 0.8, 8)
        logits = (margins[sources] + rng.normal(size=180)) * np.where(positive, 1, -1)
        low, high = compute_prediction_interval(logits, positive, sources.astype(str))
        covered.append(low <= np.mean(margins[6:, None] + rng.normal(size=(2, 1000)) > 0) <= high)
    assert np.mean(covered) >= 0.93
    assert compute_prediction_interval(logits[30:], positive[30:], sources[30:].astype(str)) is None


def test_calibration_recovers_a_known_slope():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=20_000) * 4
    assert fit_platt_slope(scores, rng.random(20_000) < expit(0.4 * scores)) == pytest.approx(0.4, rel=0.05)


@pytest.mark.parametrize("target", [0.7, 0.8, 1.0])
def test_the_boundary_misses_at_most_five_percent_over_every_order(target):
    rounds = ((2, 1), (4, 3), (6, 4), (8, 6), (10, 7))
    boundary, sizes = compute_stopping_boundary(rounds, target), np.array(rounds)

    def paths(side, hits):
        orders = [
            np.isin(np.arange(rounds[-1][side]), chosen) for chosen in combinations(range(rounds[-1][side]), hits)
        ]
        return np.cumsum(orders, axis=1)[:, sizes[:, side] - 1]

    misses = [
        1
        - (paths(1, false_positives)[None] <= boundary[np.arange(5), paths(0, is_correct)][:, None]).all(axis=2).mean()
        for is_correct in range(11)
        for false_positives in range(8)
        if (1 + is_correct / 10 - false_positives / 7) / 2 >= target
    ]
    assert max(misses) <= 0.05
    assert boundary[1, 1] < 3, "a hopeless rule should be dropped by the second look"


def test_shrinkage_removes_the_winners_curse():
    rng, positive = np.random.default_rng(0), np.arange(120) < 60
    logit_shifts = rng.normal(0, 0.5, 2000)
    is_answer = rng.random((2000, 120)) < expit(np.outer(logit_shifts, positive - 0.5))
    raw, truth = (
        is_answer[:, positive].mean(axis=1) - is_answer[:, ~positive].mean(axis=1),
        expit(logit_shifts / 2) - expit(-logit_shifts / 2),
    )
    shrunk = np.array(
        [
            difference[0]
            for _, difference in estimate_rate_differences(list(is_answer[:, :, None].astype(float)), positive)
        ]
    )
    winners = np.argsort(-raw)[:50]
    assert np.mean(raw[winners] - truth[winners]) > 0.08
    assert np.mean(shrunk[winners] - truth[winners]) == pytest.approx(0, abs=0.03)


def test_the_discriminant_matches_the_textbook_solution():
    values = np.random.default_rng(0).normal(size=(50, 80)) * np.arange(1, 81) + POSITIVE[:, None]
    sides = values[POSITIVE], values[~POSITIVE]
    within = sum(np.cov(side.T, bias=True) for side in sides) / 2
    deviations = np.sqrt((30 * sides[0].var(axis=0) + 20 * sides[1].var(axis=0)) / 50)
    expected = np.linalg.solve(within + 0.7 * np.diag(deviations**2), sides[0].mean(axis=0) - sides[1].mean(axis=0))
    assert fit_ridge_discriminant(values, POSITIVE, 0.7) == pytest.approx(expected, rel=1e-2, abs=1e-5)


def test_calls_go_to_a_question_that_adds_something_rather_than_to_a_twin():
    twins = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1.0]])
    draws, _ = allocate_samples(np.array([1, 1, 0.8]), twins, np.full(3, 0.1), 2)
    assert draws.tolist() == [1, 0, 1]
