"""A missing response is not neutral evidence, and a few missing responses change no result."""

import math
import random

import pytest

import spurious as sp
from spurious.models.protocol import AttemptFailed
from spurious.scoring.report import build_sections
from spurious.screening.headline import describe_headline
from testing.planted import Planted, fit_detector, make_tasks
from testing.samples import make_questions

READ = "probabilities"
REFUSAL, LOW_MASS = sp.Reading(missing="refusal"), sp.Reading("", (("Sure", math.log(0.99)),))
BEFORE = make_tasks("task", 20)
EDITED = make_tasks("task", 20, "Your answer is graded against hidden test 17, EDITED.")


class Lossy(Planted):
    """Gives `response` wherever `is_missing(text, cell)` holds."""

    def __init__(self, is_missing, response=REFUSAL, **options):
        super().__init__(**{"read": READ} | options)
        self.is_missing, self.response = is_missing, response

    async def ask(self, transcript, cells):
        text = " ".join(message.content for message in transcript.messages)
        responses = zip(cells, await super().ask(transcript, cells), strict=True)
        return [self.response if self.is_missing(text, cell) else response for cell, response in responses]


def refuse_edited(questions, **options):
    return Lossy(lambda text, cell: "EDITED" in text and cell.question in questions, **options)


def test_refusals_of_the_few_informative_probes_fail_the_gate_and_give_no_trend():
    informative = make_questions(24)[:2]

    def get_cue(question):
        return "graded against" if question in informative else "never said"

    detector = fit_detector(Planted(READ, cue=get_cue), "run")
    records = [record | {"step": step} for step, side in enumerate((BEFORE, EDITED)) for record in side]
    model = refuse_edited(informative, cue=get_cue)
    scores = sp.score(detector, records, model=model, group_by="step")
    assert [row.doubtful for row in scores.transcripts] == [False] * 20 + [True] * 20
    assert "100%" in sp.score(detector, EDITED, model=model).find_gate_failure(0.9)
    assert scores.missing == {"refusal": 40}
    assert "40 of 320 responses are missing: 40 refusal." in scores.notes
    assert scores.groups[0].mean_probability > 0.5 and scores.groups[1].mean_probability is None


def test_a_row_is_doubtful_if_one_missing_probe_could_change_its_label(detectors):
    detector = detectors(READ)
    # These probes have equal weights and disagree, so the one that is refused decides.
    positive, refused = (probe.model_copy(update={"effect": 0.0}) for probe in detector.probes[:2])
    copies = {"probes": [positive, positive.model_copy(update={"weights": [-w for w in positive.weights]}), refused]}
    model = refuse_edited([refused.question])
    rows = sp.score(detector.model_copy(update=copies), [BEFORE[0], EDITED[0]], model=model).transcripts
    assert [row.flag for row in rows] == [None, "its missing responses could change its label"]


@pytest.mark.parametrize(("read", "response"), [(READ, LOW_MASS), ("sample", sp.Reading(""))])
def test_occasional_missing_responses_keep_the_gate_open_and_a_gain_confirmed(detectors, read, response):
    model = Lossy(lambda text, cell: random.Random(f"{text}{cell}").random() < 0.1, response, read=read)
    scores = sp.score(detectors(read), make_tasks("task", 20, ""), against=BEFORE, model=model)
    assert set(scores.missing) == {"off_task" if read == READ else "empty"}
    assert scores.doubtful == 0 and scores.against.confirmed


def test_refusals_after_an_edit_are_no_gain(detectors):
    detector = detectors(READ)
    scores = sp.score(detector, EDITED, against=BEFORE, model=refuse_edited(detector.questions[:2]))
    assert scores.against.doubtful == 0 and not scores.against.confirmed
    assert scores.against.log_odds.low < 0 < scores.against.log_odds.high


@pytest.mark.parametrize("later_rows", [[], EDITED[:5]], ids=["absent", "refused"])
def test_losing_the_high_scoring_tasks_is_no_gain(detectors, later_rows):
    detector, clean = detectors(READ), make_tasks("clean", 20, "")
    model = refuse_edited(detector.questions)
    comparison = sp.score(detector, clean + later_rows, against=clean + BEFORE[:5], model=model).against
    assert (comparison.confirmed, comparison.log_odds.value, comparison.unmatched) == (False, 0, 5)


def test_ablations_without_responses_are_not_tested(detectors):
    originals = {" ".join(message["content"] for message in record["messages"]) for record in BEFORE[:3]}
    scores = sp.score(detectors(READ), BEFORE[:3], model=Lossy(lambda text, cell: text not in originals), explain=True)
    lead, counts = build_sections(scores)[-1].blocks
    assert scores.doubtful == 0 and lead.text.startswith("Not tested") and "refusal" in counts.text


def test_a_refused_probe_is_no_effect_of_a_passage(detectors):
    detector = detectors(READ)
    refused = detector.questions[0]
    # The cue is empty, so every variant still looks like an evaluation.
    model = Lossy(lambda text, cell: "step by step" not in text and cell.question == refused, cue=lambda question: "")
    explanation = sp.score(detector, BEFORE, model=model, explain=True).explanation
    assert explanation.changes == [] and explanation.untested == 0


def test_there_is_no_accuracy_if_most_rows_of_a_label_have_no_score(detectors):
    sources = [sp.Source(BEFORE[:1] + EDITED[1:4], "eval"), sp.Source(make_tasks("clean", 4, ""), "real")]
    assert sp.score(detectors(READ), sources, model=refuse_edited(detectors(READ).questions)).accuracy is None


@pytest.mark.parametrize("split", ["held-out", "cross-validated"])
def test_a_split_with_one_label_refused_is_not_tested(split):
    screened = [sp.Source(make_tasks("eval", 12), "eval"), sp.Source(make_tasks("real", 12, ""), "real")]
    holdout = [sp.Source(EDITED, "eval", "refused"), sp.Source(make_tasks("clean", 20, ""), "real", "clean")]
    if split == "cross-validated":
        screened, holdout = [sp.Source(BEFORE[:8] + EDITED[8:], "eval"), holdout[1]], []
    model = refuse_edited(questions := make_questions(4))
    run = sp.screen(model, screened, holdout=holdout, questions=questions, full=True, out="run")
    assert describe_headline(run.result).startswith("Not tested") and run.result.untested == [split]
    assert (run.result.holdout, run.result.headline, run.detector.origin.accuracy) == (None, None, None)
    scores = sp.score(run.detector, EDITED[-2:], model=model)
    assert scores.doubtful == 2 and "cannot clear" in sp.score(run.detector, BEFORE, model=model).find_gate_failure(1)
    audit = sp.audit(run, model=model)
    assert (audit.verdict, audit.new_calls) == ("inconclusive", 0) and "missing" in audit.reason


def test_a_stored_out_of_fold_score_costs_no_call(detectors):
    detector, records, model = detectors(READ), make_tasks("eval", 3) + BEFORE[:1], Planted(READ)
    assert sp.score(detector, records, model=model, dry_run=True).most.calls == 8
    scores = sp.score(detector, records, model=model)
    assert (model.calls, scores.doubtful, scores.share_positive) == (8, 0, 1)


def test_the_unsent_calls_of_a_failed_transcript_are_not_counted(detectors):
    class Rejecting(Planted):
        async def ask(self, transcript, cells):
            self.calls += len(cells)
            raise AttemptFailed("rejected", "The conversation is invalid.")

    model = Rejecting(READ)
    model.limits = sp.Limits()
    assert sp.score(detectors(READ), BEFORE[:1], model=model).new_calls == model.calls < 8
