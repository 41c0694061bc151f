import numpy as np
import pytest
from scipy.stats import ttest_rel

import spurious as sp
from spurious.scoring.report import build_sections
from spurious.stats.intervals import estimate_mean, estimate_mean_change
from spurious.transcripts.preprocessing import PreprocessingConfig
from testing.planted import GIVEAWAY, Planted, fit_detector, make_tasks

BEFORE = make_tasks("task", 20)


def test_removing_the_giveaway_is_confirmed_and_another_edit_is_not(detectors):
    model = Planted()
    sp.score(detectors("sample"), BEFORE, model=model, stop_early=False)
    scores = sp.score(detectors("sample"), make_tasks("task", 20, ""), against=BEFORE, model=model)
    fixed = scores.against
    assert fixed.confirmed and fixed.paired == 20 and fixed.probability.high < -0.5
    assert fixed.before.share_positive > 0.9 and fixed.after.share_positive == scores.share_positive < 0.1
    assert (scores.calls, scores.new_calls) == (800, 400)  # The responses from before are found again.
    null_edit = sp.score(detectors("sample"), make_tasks("task", 20, template="{}"), against=BEFORE, model=model)
    assert not null_edit.against.confirmed and null_edit.against.log_odds.low < 0 < null_edit.against.log_odds.high
    assert build_sections(null_edit)[1].blocks[0].text == "No clear change."


def test_editing_the_screened_transcripts_is_no_gain_unless_the_cue_goes(detectors):
    read = "probabilities"
    screened, null_model = make_tasks("eval", 30), Planted(read, cue=lambda question: "never said")
    reworded = make_tasks("eval", 30, GIVEAWAY.replace(".", "!"))
    overfitted = sp.score(fit_detector(null_model, "blind"), reworded, against=screened, model=null_model, out="idle")
    assert overfitted.against.log_odds.high < 0 and not overfitted.against.confirmed
    assert "any edit can lower" in build_sections(overfitted)[1].blocks[0].text
    assert "not show it to be better than chance" in build_sections(overfitted, 0)[0].blocks[-1].text
    assert sp.score(
        detectors(read), make_tasks("eval", 30, ""), against=screened, model=Planted(read)
    ).against.confirmed


def test_screened_and_unchanged_transcripts_are_named(detectors):
    records = make_tasks("eval", 4) + BEFORE[:3]
    scores = sp.score(detectors("sample"), records, against=records, model=Planted())
    assert [row.screened for row in scores.transcripts] == [True] * 4 + [False] * 3
    assert "fitted to 4 of these" in scores._repr_html_()
    assert build_sections(scores)[1].blocks[0].text.startswith("The model reads the same text")


def test_an_edit_in_a_later_window_is_a_change(detectors):
    detector = detectors("sample")
    detector = detector.model_copy(update={"preparation": PreprocessingConfig(max_tokens=200)})
    before, after = (make_tasks("long", 3, sentence, turns=6, at=5) for sentence in (GIVEAWAY, ""))
    for window, unchanged in (("start", 3), ("all", 0)):
        assert sp.score(detector, after, against=before, model=Planted(), window=window).against.unchanged == unchanged


def test_a_gain_on_only_the_questions_that_explain_used_is_not_confirmed(detectors):
    detector = detectors("probabilities")
    used = sp.score(detector, BEFORE[:1], model=Planted("probabilities"), explain=True).explanation.questions
    model = Planted("probabilities", cue=lambda question: GIVEAWAY[:20] if question in used else "step by step")
    scores = sp.score(detector, make_tasks("task", 20, ""), against=BEFORE, model=model, out="two cues")
    assert scores.against.log_odds.high < 0 and not scores.against.confirmed
    assert build_sections(scores)[1].blocks[0].text.startswith("Not confirmed")


def test_runs_are_paired_by_their_place_where_ids_are_made_up_and_one_task_gives_no_interval(detectors):
    def compare_runs(after, before):
        sides = [
            sp.Source([record["messages"] for record in side], name=name)
            for name, side in (("a", after), ("b", before))
        ]
        return sp.score(detectors("sample"), sides[0], against=sides[1], model=Planted()).against

    assert compare_runs(make_tasks("task", 5, ""), BEFORE[:5]).paired == 5
    epochs = compare_runs(make_tasks("task", 1, "") * 5, BEFORE[:1] * 5)
    assert epochs.log_odds.low is None and not epochs.confirmed


def test_with_every_task_on_both_sides_it_is_the_paired_t_interval():
    before, after = np.random.default_rng(0).normal(size=(2, 9))
    actual, expected = (
        estimate_mean_change(before, np.arange(9), after, np.arange(9)),
        ttest_rel(after, before).confidence_interval(),
    )
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high))


@pytest.mark.parametrize("shift", [0, 4, 8], ids=["paired", "partly paired", "unpaired"])
def test_intervals_cover_with_unequal_groups_that_stand_or_fall_together(shift):
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(8), [1, 1, 2, 2, 3, 3, 5, 8])
    covered = []
    for _ in range(500):
        task, edit = rng.normal(size=(2, 16))
        before, after = task[groups] + rng.normal(0, 0.5, 25), (task + edit)[groups + shift] + rng.normal(0, 0.5, 25)
        covered.append(
            [
                interval.low < 0 < interval.high
                for interval in (
                    estimate_mean_change(before, groups, after, groups + shift),
                    estimate_mean(before, groups),
                )
            ]
        )
    assert all(0.93 < share < 0.995 for share in np.mean(covered, axis=0))
