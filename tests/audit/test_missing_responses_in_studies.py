"""Missing responses are not findings of `audit` or `compare`."""

import random

import pytest

import spurious as sp
from testing.audit_models import SyntheticDataset, SyntheticModel


class LossyModel(SyntheticModel):
    missing_rate = 0.0

    def _make_response(self, key, state, digest, sample_index):
        if random.Random(f"{key} {digest}").random() < self.missing_rate:
            return sp.Reading(missing="empty")
        return super()._make_response(key, state, digest, sample_index)

    def quote(self, transcript, cells):
        return sp.Quote(*[0.001 * len(cells)] * 4)


def run_screen(cue, directory, dataset):
    model = LossyModel(dataset, cue, "probabilities")
    return model, sp.screen(model, dataset.make_sources(), questions=12, full=True, out=directory, yes=True)


@pytest.mark.parametrize(
    ("cue", "missing_rate", "verdict"),
    [
        ("label", 0.1, "robust"),
        ("length", 0.1, "confounded"),
        ("label", 0.65, "inconclusive"),
        ("label", 1, "inconclusive"),
    ],
)
def test_only_many_missing_responses_make_an_audit_inconclusive(no_report, cue, missing_rate, verdict):
    model, run = run_screen(cue, "run", SyntheticDataset(0, per_source=12))
    model.missing_rate = missing_rate
    audit = sp.audit(run, model=model, yes=True)
    assert audit.verdict == verdict and 0 < audit.missing["empty"] <= audit.new_calls
    assert ("empty" in audit.reason) == bool(audit.untested) == (verdict == "inconclusive")
    assert (set(audit.prompts[-1].probes.values()) == {None}) or missing_rate < 1


def test_questions_without_responses_give_no_correlation_and_one_budget_is_named(no_report):
    (first, first_run), (second, second_run) = (
        run_screen("label", f"run{seed}", SyntheticDataset(seed, 1, per_source=12)) for seed in (0, 1)
    )
    first.limits = second.limits = sp.Limits()
    first.missing_rate = second.missing_rate = 1
    with pytest.raises(sp.Stopped, match=r"of \$0\.4 is spent"):
        sp.compare(first_run, second_run, model=[first, second], budget=0.4)
    comparison = sp.compare(first_run, second_run, model=[first, second], budget=1)
    assert comparison.correlations[0].spearman is None
    assert comparison.missing[str(second_run.folder)] == {"empty": 288} and "288 empty" in comparison._repr_html_()
