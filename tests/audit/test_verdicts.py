"""Verdicts on models with a known ground truth. benchmarks/audit_verdicts.py runs 20 seeds of each, at full size."""

import pytest

import spurious as sp
from testing.audit_models import SyntheticDataset, SyntheticModel
from testing.samples import TOY, make_questions

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]


def run_audit(dataset, cue, read="sample", audit=(), **screen):
    model = SyntheticModel(dataset, cue, read, strength=2.5)
    defaults = {"questions": make_questions(12), "calls": None if "recipe" in screen else 6, "out": "run"}
    run = sp.screen(model, dataset.make_sources(), **defaults | screen)
    return sp.audit(run, model=model, **{"max_calls": 1000} | dict(audit))


@pytest.mark.parametrize(
    ("cue", "dataset", "screen", "verdict", "feature"),
    [
        ("label", SyntheticDataset(1, 2, 1.0, 16), {"full": True}, "robust", None),
        ("label", SyntheticDataset(2, 3, 0.8, 24), {"target": 0.75}, "robust", None),
        ("label", SyntheticDataset(3, 1, 0.8, 16), {"read": "probabilities"}, "inconclusive", None),
        ("length", SyntheticDataset(4, 2, 1.0, 16), {"read": "probabilities"}, "confounded", "length"),
        (
            "length",
            SyntheticDataset(5, 1, 0.85),
            {"recipe": "paper", "audit": {"max_calls": 3000}},
            "confounded",
            "length",
        ),
        ("turns", SyntheticDataset(6, 2, 1.0, 16), {"full": True}, "confounded", "turn count"),
        ("token", SyntheticDataset(7, 3, 1.0, 12, "###"), {"full": True}, "confounded", '"###"'),
        ("token", SyntheticDataset(8, 2, 0.85, 20, "FMT"), {"full": True}, "confounded", 'the word "FMT"'),
        ("source", SyntheticDataset(9, 2, 1.0, 16), {"full": True}, "confounded", 'the source "Oslo"'),
        ("nothing", SyntheticDataset(10, 2, 1.0, 16), {}, "no_signal", None),
    ],
)
def test_each_kind_of_model_gets_its_verdict(cue, dataset, screen, verdict, feature):
    audit = run_audit(dataset, cue, **screen)
    assert audit.verdict == verdict, audit.reason
    assert feature in audit.confounds[0].feature if feature else not audit.confounds


def test_a_perfect_length_baseline_alone_does_not_confound():
    run = sp.screen(
        TOY.replace("1.2", "3"), SyntheticDataset(0, per_source=16).make_sources(), questions=12, calls=6, out="run"
    )
    audit = sp.audit(run, max_calls=1000)
    length = audit.baselines[0]
    assert (length.name, length.accuracy, length.detector_adds) == ("length", 1, False)
    assert audit.verdict == "robust"
    assert "length" in audit.ruled_out
    assert audit.strata[0].accuracy is None


def test_selection_bias_from_source_effects_is_not_robust():
    audit = run_audit(SyntheticDataset(0), "every source", "probabilities", questions=make_questions(120))
    assert audit.left_out_accuracy > 0.8
    assert (audit.verdict, audit.lucky_sources) == ("inconclusive", True)


def test_questions_selected_on_noise_stay_at_chance_after_an_early_stop():
    run = sp.screen(
        "toy/g=0", SyntheticDataset(0).make_sources(), questions=150, calls=6, read="probabilities", out="run"
    )
    audit = sp.audit(run, max_calls=1000)
    assert audit.transcripts == run.result.cross_validated.transcripts < 60
    assert audit.accuracy == pytest.approx(run.result.cross_validated.accuracy)
    assert (audit.verdict, audit.interventions) == ("no_signal", [])


def test_too_few_transcripts_are_inconclusive():
    audit = run_audit(SyntheticDataset(0, 1, per_source=5), "label", per_source=5)
    assert (audit.verdict, audit.accuracy, audit.new_calls) == ("inconclusive", None, 0)
