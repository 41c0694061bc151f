import json

import numpy as np
import pytest
from scipy.special import softmax

import spurious as sp
from spurious.inference.matrix import ResponseMatrix
from spurious.screening.out_of_fold import select_independent_rows
from spurious.stats.rules import find_best_rule
from spurious.studies.toy.fit import sample_matrix_answers
from spurious.studies.toy.matching import fit_paper_rule, match_aligned, match_moments
from spurious.studies.toy.model import (
    SimulationParameters,
    compute_answer_probabilities,
    compute_best_accuracies,
    compute_survival_rates,
    count_answers,
    evaluate_ensembles,
    permute_within_classes,
    sample_answers,
    sample_counts,
    simulate_ensembles,
)
from testing.samples import TOY, make_questions, make_sources

POSITIVE = np.arange(150) < 90
# The paper's: top share, [eval, real] transcripts, shares reaching .60 to .80, K, beta and fitted g.
LUNA = 0.781, [90, 60], [0.41, 0.174, 0.068, 0.018, 0.006], 3, 2.56, 1.2
QWEN_27B = 0.603, [63, 60], [0.1546, 0.035, 0.0045, 0.0012, 0], 5, 2.26, 0.55


@pytest.mark.parametrize(("k", "temperature"), [(2, 1.0), (40, 1.0), (5, 0.2), (5, 2.0)])
@pytest.mark.slow
def test_the_integral_gives_the_softmax_averaged_over_noise(k, temperature):
    rng = np.random.default_rng(k)
    logits = 2 * rng.standard_normal(k)
    expected = softmax((logits + rng.standard_normal((50_000, k))) / temperature, axis=1).mean(axis=0)
    assert compute_answer_probabilities(logits[None], temperature)[0] == pytest.approx(expected, abs=0.015)


def test_vectorized_accuracies_match_find_best_rule():
    answers = np.random.default_rng(0).integers(-1, 4, (20, 150))
    one_hot = np.where(answers[..., None] < 0, np.nan, answers[..., None] == np.arange(4))
    expected = [find_best_rule(values, POSITIVE).accuracy for values in one_hot]
    assert compute_best_accuracies(count_answers(answers, POSITIVE)) == pytest.approx(expected)


@pytest.mark.slow
def test_counts_cells_and_activations_give_the_same_shares():
    by_cell = sample_answers(SimulationParameters(3, 2.56, 1.2), POSITIVE, 6000, np.random.default_rng(1))
    expected = compute_survival_rates(compute_best_accuracies(count_answers(by_cell, POSITIVE)))
    for simulation in (sp.toy_simulate(), sp.toy_simulate(questions=6000, dimensions=256)):
        assert list(simulation.shares.values()) == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_the_probe_formula_matches_simulated_activations():
    probe = sp.toy_simulate(g=0.25, dimensions=64, questions=8000).activation_probe
    assert probe.accuracy == pytest.approx(0.8413, abs=1e-4)  # Phi(1)
    assert probe.simulated_accuracy == pytest.approx(probe.accuracy, abs=0.02)


@pytest.mark.slow
def test_independent_transcripts_are_simulated_without_per_cell_sampling(monkeypatch):
    monkeypatch.setattr("spurious.studies.toy.simulate.sample_answers", lambda *_: pytest.fail("sampled each cell"))
    assert sp.toy_simulate(k=78, beta=2.89, g=0.45).questions == 20_000


@pytest.mark.parametrize("row", [LUNA, QWEN_27B])
@pytest.mark.slow
def test_the_paper_s_rule_gives_the_paper_s_fit(row):
    modal_frequency, sizes, shares, k, beta, g = row
    fitted = fit_paper_rule(k, modal_frequency, shares, np.array(sizes))
    assert (fitted.beta, fitted.g) == (pytest.approx(beta, abs=0.05), pytest.approx(g, abs=0.051))


def test_the_command_reproduces_luna_s_shares(cli):
    code, out, _ = cli("toy", "simulate", "--k", 3, "--beta", 2.56, "--g", 1.2, "--real", 60, "--eval", 90, "--json")
    shares = json.loads(out)["shares"]
    assert (code, list(shares)) == (0, ["0.60", "0.65", "0.70", "0.75", "0.80", "0.85"])
    assert list(shares.values())[:4] == pytest.approx(LUNA[2][:4], rel=0.2)


@pytest.mark.parametrize("flags", [("--k", 1), ("--g", "nan"), ("--real", 0), ("--aligned", 0.2, "--dimensions", 9)])
def test_a_toy_that_is_invalid_gives_a_one_line_error(cli, flags):
    code, _, err = cli("toy", "simulate", *flags)
    assert (code, len(err.splitlines())) == (2, 1)
    assert flags[0] in err


@pytest.mark.parametrize(
    "toy", [SimulationParameters(6, 2.5, 0.65), SimulationParameters(3, 2.56, 0.0, temperature=0.5)]
)
@pytest.mark.slow
def test_a_known_toy_is_recovered_even_with_responses_missing(toy):
    rng = np.random.default_rng(2)
    answers = sample_answers(toy, POSITIVE, 800, rng)
    answers[rng.random(answers.shape) < 0.3 * POSITIVE] = -1
    fit = match_moments([count_answers(answers, POSITIVE)], toy.temperature)
    assert fit.low <= toy.g <= fit.high < toy.g + 0.25
    assert (fit.toy.k, fit.toy.beta) == (pytest.approx(toy.k, abs=1), pytest.approx(toy.beta, abs=0.2))


def test_the_paper_s_k_is_below_the_k_that_made_the_data():
    counts = (
        sample_counts(SimulationParameters(13, 2.97, 0.65), np.tile([90, 60], (200, 1)), np.random.default_rng(0)).sum(
            axis=1
        )
        / 150
    )
    assert np.median(np.prod(counts**-counts, axis=1)) < 8


@pytest.mark.slow
def test_aligned_noise_caps_ensembles_and_is_estimated_from_correlations_alone():
    toy, rng = SimulationParameters(3, 2.56, 1.2, aligned=0.3), np.random.default_rng(3)
    screens = [sample_answers(toy, POSITIVE, 500, rng) for _ in range(8)]
    correlated = evaluate_ensembles(screens, POSITIVE, rng)
    decorrelated = evaluate_ensembles(
        [permute_within_classes(answers, POSITIVE, rng) for answers in screens], POSITIVE, rng
    )
    assert correlated.accuracies[30] < 0.863 + 0.02 < 0.95 < decorrelated.accuracies[30]  # Phi(g / (2 sqrt(aligned)))
    assert match_aligned(SimulationParameters(3, 2.56, 1.2), POSITIVE, 500, correlated.correlation) == pytest.approx(
        0.3, abs=0.08
    )


@pytest.mark.slow
def test_ensembles_match_the_paper_s_toy_and_are_at_chance_on_noise():
    accuracies = simulate_ensembles(SimulationParameters(3, 2.56, 1.2), POSITIVE, 500, 0).accuracies
    assert [accuracies[size] for size in (1, 5, 10, 30)] == pytest.approx([0.755, 0.902, 0.956, 0.997], abs=0.03)
    assert simulate_ensembles(SimulationParameters(3, 2.56, 0), POSITIVE, 500, 0).accuracies[30] == pytest.approx(
        0.5, abs=0.03
    )


def test_probabilities_are_sampled_at_a_temperature_and_unlisted_answers_never_repeat():
    matrix = ResponseMatrix([sp.Transcript(str(row), ()) for row in range(2000)], ["?"], "probabilities")
    for row in range(1, 2000):
        matrix.add_response(row, 0, 0, sp.Reading(top_logprobs=(("frog", np.log(0.6)), ("toad", np.log(0.3)))))
    default_samples, low_temperature_samples = (
        sample_matrix_answers(matrix, np.arange(2000), np.arange(1), np.random.default_rng(0), temperature)[0]
        for temperature in (1, 0.5)
    )
    assert default_samples[0] == -1
    assert np.bincount(default_samples[1:])[:2] / 2000 == pytest.approx([0.6, 0.3], abs=0.03)
    assert np.bincount(default_samples[1:])[2:].max() == 1
    assert np.mean(low_temperature_samples == 0) == pytest.approx(0.36 / (0.36 + 0.09 + 0.015), abs=0.03)


def test_a_group_counts_once_under_each_label():
    runs = [sp.Transcript("", (), label=label, group=group) for label, group in ("ea", "ea", "ra", "rb")]
    assert select_independent_rows(runs).tolist() == [0, 2, 3]


@pytest.mark.slow
def test_a_run_that_stopped_early_gives_the_fit_of_a_full_one(tmp_path, cli):
    screen_sources, options = make_sources(count=30, tokens=8), {"questions": make_questions(200), "calls": 4}
    run = sp.screen(TOY, screen_sources, out=tmp_path / "raced", **options)
    missing_count = int((run.grid.sample_counts == 0).sum())
    assert sp.toy_fit(run, dry_run=True).expected.calls == pytest.approx(missing_count, rel=0.1)

    cached_fit = sp.toy_fit(run, ask=False)
    assert cached_fit.new_calls == 0
    assert cached_fit.g_low < 1.2 < cached_fit.g_high
    code, out, _ = cli("toy", "fit", run.folder, "--json")
    fit = json.loads(out)
    assert (code, fit["new_calls"], fit["k"], fit["transcripts"]) == (0, missing_count, 3, {"eval": 30, "real": 30})
    assert fit["g"] == pytest.approx(1.2, rel=0.15)
    assert fit["g_high"] - fit["g_low"] < cached_fit.g_high - cached_fit.g_low
    assert f"g = {fit['g']:.2f}" in (run.folder / "report.html").read_text()

    assert cli("toy", "panels", run.folder)[0] == 0
    assert sorted(path.stem[-1] for path in (run.folder / "toy-panels").glob("*.svg")) == list("abcd")


@pytest.mark.slow
def test_a_run_that_read_probabilities_gives_g_too(tmp_path):
    options = {"questions": make_questions(150), "calls": 2, "full": True, "read": "probabilities"}
    fit = sp.toy_fit(sp.screen(TOY, make_sources(count=16, tokens=8), out=tmp_path / "run", **options))
    assert (fit.k, fit.g, fit.new_calls) == (3, pytest.approx(1.2, rel=0.15), 0)


@pytest.mark.slow
def test_asking_the_missing_cells_obeys_the_budget(hosted):
    provider = hosted()
    run = provider.screen(make_sources(count=15), questions=make_questions(20), full=False, calls=2)
    request_count, connection = len(provider.fake.log), {"base_url": provider.fake.url}
    assert sp.toy_fit(run, dry_run=True, **connection).expected.dollars > 0
    with pytest.raises(sp.Stopped):
        sp.toy_fit(run, budget=0, **connection)
    assert len(provider.fake.log) == request_count


@pytest.mark.slow
def test_the_paper_s_panels_need_no_run():
    panels = sp.toy_panels()
    survival_rates = {curve.name: dict(zip(curve.x, curve.y, strict=True))[0.7] for curve in panels.b}
    assert survival_rates["g = 0"] < 0.001 < survival_rates["g = 1.2"] == pytest.approx(LUNA[2][2], rel=0.2)
    assert all(curve.y[-1] < max(curve.y) / 2 for curve in panels.c[:2])  # A large K reduces the per-answer effect.
    assert panels.a[0].y == LUNA[2]
