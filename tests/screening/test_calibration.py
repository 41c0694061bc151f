"""Probabilities and headlines for new sources, on toys whose truth is known."""

import numpy as np
import pytest
from scipy.stats import ks_2samp

import spurious as sp
from spurious.screening.headline import describe_headline
from spurious.stats.calibration import correct_maximum
from testing.samples import TOY, make_questions, make_sources

pytestmark = pytest.mark.slow

NEW_SOURCES = make_sources(10, 10, count=5, salt="new")
EARLY_STOPPING = {"questions": make_questions(80), "calls": 10, "read": "probabilities"}


def compute_brier_score(scores):
    return np.mean([(row.probability - (row.given_label == "eval")) ** 2 for row in scores.transcripts])


@pytest.mark.parametrize("mode", [{"full": True}, {}], ids=["full", "early stopping"])
def test_source_effects_that_do_not_transfer_give_no_claim_and_no_confident_score(mode):
    run = sp.screen("toy/g=0,source=1", make_sources(3, 3, count=15), **EARLY_STOPPING, **mode, out="run")
    assert run.result.cross_validated.accuracy > 0.9 and run.result.new_sources.accuracy < 0.75
    assert describe_headline(run.result).startswith("Not shown") and not run.detector.origin.is_above_chance
    scores = sp.score(run.detector, NEW_SOURCES)
    assert compute_brier_score(scores) < 0.251
    assert {row.label for row in scores.transcripts} == {"eval", "real"}
    assert max(abs(row.detector_log_odds) for row in scores.transcripts) > 1


def test_a_signal_that_transfers_keeps_its_confidence_and_heads_the_result():
    run = sp.screen("toy/g=1.2,source=0.3", make_sources(3, 3, count=15), **EARLY_STOPPING, out="run")
    new_sources, scores = run.result.new_sources, sp.score(run.detector, NEW_SOURCES)
    assert compute_brier_score(scores) < 0.1 and {row.scope for row in scores.transcripts} == {"new sources"}
    assert run.detector.origin.accuracy == new_sources.accuracy
    assert f"leave-one-source-out balanced accuracy {new_sources.accuracy:.2f}" in describe_headline(run.result)
    assert new_sources.low <= new_sources.accuracy <= new_sources.high


def test_with_two_sources_a_label_every_score_holds_for_those_sources_only():
    run = sp.screen(TOY, make_sources(2, 2), questions=10, out="run")
    scores = sp.score(run.detector, make_sources(salt="new", count=2))
    assert {run.detector.origin.scope, *(row.scope for row in scores.transcripts)} == {"screened sources only"}
    assert "in these sources only" in describe_headline(run.result) and "those sources alone" in scores._repr_html_()


@pytest.mark.parametrize("window_count", [2, 30])
def test_the_corrected_maximum_of_negative_windows_has_the_tail_of_one_window(window_count):
    windows = np.random.default_rng(0).normal(-2, 1.5, (2000, window_count))
    corrected = np.array([correct_maximum(row, -2, 1.5) for row in windows])
    tail = corrected[corrected > 0]
    assert len(tail) / 2000 == pytest.approx(0.091, abs=0.025)  # P(N(-2, 1.5) > 0)
    assert ks_2samp(tail, windows[:, 0][windows[:, 0] > 0]).pvalue > 0.01
    assert correct_maximum(np.full(window_count, 1.0), -2, 1.5) == 1
