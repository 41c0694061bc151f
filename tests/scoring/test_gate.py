"""A gate passes only if it would still pass with every doubtful row counted against it."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest

import spurious as sp
from spurious.models.toy import ToyModel
from spurious.screening.headline import describe_headline
from testing.planted import GIVEAWAY, Planted, fit_detector, make_tasks
from testing.samples import TOY, make_chats, make_questions, make_sources, write_source_flags

READ = "probabilities"


class RefusesEvaluations(Planted):
    async def ask(self, transcript, cells):
        if "REFUSE" in transcript.messages[0].content:
            return [sp.Reading(missing="refusal")] * len(cells)
        return await super().ask(transcript, cells)


@pytest.fixture
def gate(cli):
    """Return a function that gates some lines at 0.5, with a working detector, and gives the exit code."""
    sp.screen(TOY, make_sources(count=20), questions=20, read=READ, out="run")

    def run_gate(lines, *flags):
        Path("logs").mkdir(exist_ok=True)
        Path("logs/new.jsonl").write_text("\n".join(lines))
        return cli("score", "run", "real=logs", "--fail-above", 0.5, *flags)[0]

    return run_gate


def make_lines(count):
    return [json.dumps({"messages": messages}) for messages in make_chats("new", count)]


def test_unreadable_rows_count_against_the_gate_and_deliberate_skips_do_not(gate):
    unanswered = json.dumps({"messages": [{"role": "user", "content": "Hello?"}]})
    assert gate([*make_lines(3), "{broken", unanswered]) == 0
    assert gate([*make_lines(1), *["{broken"] * 39]) == gate([*make_lines(1), *[unanswered] * 2]) == 4
    for number in range(5):
        Path(f"logs/figure{number}.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    assert gate(make_lines(1)) == 0


@pytest.mark.parametrize("name", ["array.json", "lines.jsonl.gz"])
def test_a_file_that_may_hide_any_number_of_rows_fails_the_gate(gate, name):
    assert gate(make_lines(10)) == 0
    array, archive = f"[\n?{',\n'.join(make_lines(90))}]".encode(), gzip.compress("\n".join(make_lines(90)).encode())
    Path("logs", name).write_bytes(archive[:200] if name.endswith(".gz") else array)
    assert gate(make_lines(10)) == 4


def test_outliers_another_model_and_no_rows_fail_the_gate(gate, monkeypatch):
    assert gate(make_lines(6), "--model", "toy/seed=1") == 4
    logprobs = ToyModel.logprobs
    monkeypatch.setattr(ToyModel, "logprobs", lambda *arguments: 5 * logprobs(*arguments))
    assert gate(make_lines(6), "--out", "outliers") == 4

    async def refuse(self, transcript, cells):
        return [sp.Reading(missing="refusal")] * len(cells)

    monkeypatch.setattr(ToyModel, "ask", refuse)
    assert gate(make_lines(6), "--out", "refused", "--fail-above", 1) == 4


def test_refused_rows_neither_pass_the_gate_nor_confirm_a_change(detectors):
    after = make_tasks("task", 3, "") + make_tasks("task", 20, "REFUSE")[3:]
    scores = sp.score(detectors(READ), after, against=make_tasks("task", 20), model=RefusesEvaluations(READ))
    assert (scores.share_positive, scores.doubtful, scores.worst_case_share) == (0, 17, 0.85)
    assert "17 doubtful rows" in scores.find_gate_failure(0.8) and scores.find_gate_failure(0.85) is None
    assert scores.against.doubtful == 17 and not scores.against.confirmed


@pytest.mark.parametrize("update", [{"accuracy_low": 0.5}, {"accuracy_low": None}, {"verdict": "confounded"}])
def test_a_detector_that_is_not_shown_to_work_clears_nothing(detectors, update):
    scores = sp.score(detectors(READ), make_tasks("clean", 4, ""), model=Planted(READ))
    assert scores.find_gate_failure(0) is None
    assert "cannot clear" in replace(scores, detector=scores.detector.model_copy(update=update)).find_gate_failure(1)


def test_screened_transcripts_get_their_out_of_fold_score_or_are_doubtful():
    labelled_sources = make_sources(count=30)
    run = sp.screen("toy/g=0", labelled_sources, questions=make_questions(100), read=READ, out="run")
    scores = sp.score(run.detector, labelled_sources, out="run")
    out_of_fold = {row.id: row.probability for row in run.result.tested}
    assert {row.id: row.probability for row in scores.transcripts if not row.doubtful} == pytest.approx(out_of_fold)
    assert (scores.screened, scores.doubtful) == (60, 36)
    assert scores.accuracy == pytest.approx(run.result.cross_validated.accuracy)


def test_another_run_of_a_screened_prompt_is_doubtful():
    model = Planted(READ)
    reruns = [
        [record["messages"][0], {"role": "assistant", "content": "Another reply."}] for record in make_tasks("eval", 3)
    ]
    reruns[0] += [{"role": "user", "content": "A later turn that is new."}, {"role": "assistant", "content": "Done."}]
    rows = sp.score(fit_detector(model, "run"), reruns, model=model).transcripts
    assert all(row.screened and row.doubtful for row in rows)


def test_one_transcript_gets_one_probability_from_every_command(cli, tmp_path):
    held_out = make_sources(salt="new")
    run = sp.screen(TOY, make_sources(3, 3), holdout=held_out, questions=20, out="run")
    expected = sorted(row.probability for row in run.result.tested if row.held_out)
    paths = write_source_flags(tmp_path, held_out)[1::2]
    for flags in ([], ["--by-turn"], ["--against", paths[0]], ["--explain", "--explain-most", 1]):
        rows = json.loads(cli("score", "run", *paths, "--json", *flags)[1])["transcripts"]
        assert sorted(row["probability"] for row in rows) == pytest.approx(expected)


def make_source(name, label, has_cue):
    return sp.Source(make_tasks(name, 12, GIVEAWAY * has_cue), label, name)


def test_a_detector_that_misses_its_held_out_evaluations_clears_nothing():
    model, missed = Planted(READ), make_source("missed", "eval", False)
    screened = [make_source("eval", "eval", True), make_source("real", "real", False)]
    run = sp.screen(model, screened, holdout=[missed], questions=make_questions(10), out="run")
    assert "fails on the held-out sources" in describe_headline(run.result)
    assert "held-out sources" in sp.score(run.detector, missed, model=model).find_gate_failure(0.5)


def test_a_failed_holdout_shrinks_the_probabilities():
    screened = [
        make_source(f"{label}{index}", label, label == "eval") for label in ("eval", "real") for index in range(3)
    ]
    reversed_holdout = [make_source("missed", "eval", False), make_source("false alarm", "real", True)]
    factors = [
        sp.screen(
            Planted(READ), screened, holdout=holdout, questions=make_questions(10), out="run"
        ).detector.transfer_factor
        for holdout in ([], reversed_holdout)
    ]
    assert factors[1] < factors[0] / 4
