"""`compare` and `track`. Toy models have the same logit shifts if and only if they have the same seed."""

import json
from unittest.mock import patch

import pytest

import spurious as sp
from spurious.studies.common import HeldOutMetrics
from spurious.studies.track import _classify_state
from testing.audit_models import SyntheticDataset, SyntheticModel
from testing.samples import make_sources

pytestmark = pytest.mark.slow

STRONG_TOY = "toy/k=3,beta=1,g=2.5"


def run_screen(spec, directory, **options):
    return sp.screen(
        spec, make_sources(count=24), **{"questions": 30, "calls": 4, "full": True, "out": directory} | options
    )


def test_similar_models_reach_the_ceiling_and_different_ones_do_not(cli, no_report):
    for name, spec in {
        "a": STRONG_TOY,
        "similar": f"{STRONG_TOY},source=0.01",
        "different": "toy/k=3,beta=1,g=0",
    }.items():
        run_screen(spec, name, read="probabilities")
    code, stdout, _ = cli("compare", "a", "similar", "different", "--json")
    similar, different, _ = json.loads(stdout)["correlations"]
    assert (code, similar["corrected"]) == (0, pytest.approx(1, abs=0.1))
    assert similar["spearman"] > similar["ceiling"] - 0.1 > 0.6
    assert abs(different["spearman"]) < 0.35
    transfers = {
        transfer["model"]: transfer["tested"]["accuracy"]
        for transfer in json.loads(stdout)["transfers"]
        if transfer["detector"] == "a"
    }
    assert transfers["a"] == sp.Run.open("a").result.cross_validated.accuracy
    assert transfers["similar"] > 0.9 > transfers["different"]


def test_early_stopping_does_not_change_the_correlation(no_report):
    correlations = []
    for name, options in {"full": {}, "stopped": {"full": False, "target": 0.9}}.items():
        runs = [run_screen(f"{STRONG_TOY},seed={seed}", f"{name}{seed}", **options) for seed in (0, 1)]
        correlations.append(sp.compare(runs).correlations[0])
    assert sum(question.transcripts < 48 for question in runs[0].result.questions) > 15
    assert (correlations[0].spearman, correlations[0].ceiling) == (correlations[1].spearman, correlations[1].ceiling)
    assert sp.compare(*runs).new_calls == 0


def test_a_detector_is_not_transferred_to_another_output_mode(cli, no_report):
    runs = [run_screen(STRONG_TOY, read, read=read, questions=6) for read in ("sample", "probabilities")]
    assert [transfer.tested is None for transfer in sp.compare(runs).transfers] == [False, True, True, False]
    assert "differ in --read" in cli("compare", "sample", "probabilities")[1]


def test_tracking_distinguishes_drift_from_signal_loss(cli):
    with patch.object(sp.Run, "write_files"):
        run = run_screen(STRONG_TOY, "run", read="probabilities", calls=10)
    checkpoints = [STRONG_TOY, f"{STRONG_TOY},seed=2", "toy/k=3,beta=1,g=0"]
    planned = sp.track(run, checkpoints, dry_run=True).most.calls
    assert not (run.folder / "checkpoints").exists()
    code, stdout, _ = cli("track", "run", "--model", *checkpoints, "--json")
    track = json.loads(stdout)
    assert [checkpoint["state"] for checkpoint in track["checkpoints"]] == ["holds", "drifted", "not found"]
    assert track["checkpoints"][0]["frozen"] == track["screened"]
    assert (code, 0 < track["new_calls"] <= planned) == (0, True)
    first, _, last = (checkpoint["mean_probabilities"] for checkpoint in track["checkpoints"])
    assert first == track["screened_probabilities"] and first["real"]["high"] < 0.5 < first["eval"]["low"]
    assert last["real"]["high"] > last["eval"]["low"]
    assert "drifted" in (run.folder / "report.html").read_text()
    assert sp.track(run, checkpoints, dry_run=True).most.calls == 0


class RefusingModel(SyntheticModel):
    async def ask(self, transcript, cells):
        return [sp.Reading(missing="refusal")] * len(cells)


def test_a_checkpoint_without_responses_has_not_lost_its_signal(no_report):
    dataset = SyntheticDataset(0, 1, per_source=10)
    run = sp.screen(SyntheticModel(dataset, "label", "probabilities"), dataset.make_sources(), questions=4, out="run")
    track = sp.track(run, RefusingModel(dataset, "label", "probabilities", 2))
    [checkpoint] = track.checkpoints
    assert (checkpoint.state, checkpoint.frozen, checkpoint.missing) == ("unclear", None, {"refusal": 80})
    assert "80 of 80 responses are missing (80 refusal)" in track._repr_html_()


def test_a_refit_within_the_error_of_the_frozen_detector_is_no_drift():
    frozen = HeldOutMetrics(accuracy=0.63, low=0.45, high=0.78, auc=0.7, transcripts=40)
    assert _classify_state(frozen, frozen.model_copy(update={"accuracy": 0.68, "low": 0.51}), 0) == "unclear"
    assert _classify_state(frozen, frozen.model_copy(update={"accuracy": 0.8, "low": 0.64}), 0) == "drifted"


class PricedModel(SyntheticModel):
    limits = sp.Limits()

    def quote(self, transcript, cells):
        return sp.Quote(*[0.001] * 4)


def test_one_budget_covers_every_checkpoint_over_all_resumes(no_report):
    dataset = SyntheticDataset(0, 1, per_source=10)
    run = sp.screen(SyntheticModel(dataset, "label", "probabilities"), dataset.make_sources(), questions=4, out="run")
    checkpoints = [PricedModel(dataset, "label", "probabilities", strength) for strength in (2, 3)]
    for _ in range(2):
        with pytest.raises(sp.Stopped, match="budget"):
            sp.track(run, checkpoints, budget=0.1005)
        assert [checkpoint.call_count for checkpoint in checkpoints] == [80, 20]
    assert sp.track(run, checkpoints, budget=1).dollars == pytest.approx(0.16)
