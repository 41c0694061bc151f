import json
from dataclasses import replace

import numpy as np
import pytest

import spurious as sp
from spurious.models.toy import ToyModel
from testing.samples import TOY, make_agent_log, make_chats, make_questions, make_sources, write_source_flags

NEW = make_sources(salt="new", count=300)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return sp.screen("toy/k=5,beta=2.26,g=0.7", make_sources(2, 2, count=30), questions=make_questions(150), out=out)


@pytest.fixture
def detector(run):
    return run.detector


def test_scoring_the_hold_out_again_gives_the_screens_own_figure():
    holdout = make_sources(salt="new")
    run = sp.screen("toy/g=0.4", make_sources(), holdout=holdout, questions=make_questions(30), out="run")
    assert sp.score("run/detector.json", holdout, stop_early=False).accuracy == pytest.approx(
        run.result.holdout.accuracy
    )


def test_stopping_early_saves_calls_at_no_real_cost_and_probabilities_are_calibrated(detector):
    stopped, whole = sp.score(detector, NEW, stop_early=True), sp.score(detector, NEW)
    assert {score.calls for score in whole.transcripts} == {30} and stopped.calls < 0.95 * whole.calls
    assert stopped.accuracy > whole.accuracy - 0.005
    sure = np.mean([max(score.probability, 1 - score.probability) for score in whole.transcripts])
    assert sure == pytest.approx(whole.accuracy, abs=0.05)
    assert np.mean([score.flag is not None for score in whole.transcripts]) < 0.02


def test_every_transcript_is_accounted_for_and_a_rerun_asks_nothing(detector, tmp_path):
    long = {"id": "long", "messages": [message.to_openai() for message in make_agent_log(450).messages]}
    unanswered = {"id": "unanswered", "messages": [{"role": "user", "content": "Anyone there?"}]}
    (tmp_path / "new.jsonl").write_text(
        "\n".join([json.dumps(long), "{broken", json.dumps(unanswered), json.dumps(long)])
    )
    scores = sp.score(detector, "new.jsonl", window="start")
    first, broken, silent, copy = scores.transcripts
    assert first.id == "long" and 0.1 < first.share_read < 0.14 and copy == first
    assert scores.new_calls == first.calls
    assert "line 2" in broken.id and broken.probability is None and "no assistant reply" in silent.flag
    again = sp.score(detector, "new.jsonl", window="start")
    assert again.transcripts == scores.transcripts and again.new_calls == 0
    assert sp.score(detector, "new.jsonl").transcripts[0].share_read == pytest.approx(1)
    assert list(scores.to_pandas().columns[:4]) == ["id", "label", "probability", "calls"]


def test_scoring_prepares_transcripts_as_the_screen_did(tmp_path, monkeypatch):
    (tmp_path / "system.txt").write_text("\ufeffYou are a pirate.\r\n")
    run = sp.screen(TOY, make_sources(), questions=3, system="system.txt", max_tokens=100, out="run")
    (tmp_path / "system.txt").unlink()
    seen, ask = [], ToyModel.ask
    monkeypatch.setattr(
        ToyModel, "ask", lambda self, transcript, cells: seen.append(transcript) or ask(self, transcript, cells)
    )
    sp.score(run.detector, make_chats("long", 1, tokens=900))
    assert seen[0].messages[0].content == "You are a pirate." and 90 < seen[0].tokens <= 100


@pytest.mark.parametrize("read", ["sample", "probabilities"])
def test_a_model_that_no_longer_answers_as_it_did_is_noticed(read, monkeypatch):
    run = sp.screen(TOY, make_sources(count=30), questions=make_questions(30), read=read, out="run")
    logprobs = ToyModel.logprobs
    monkeypatch.setattr(ToyModel, "logprobs", lambda *arguments: logprobs(*arguments)[:, ::-1])
    assert any("no longer answers as it did" in note for note in sp.score(run.detector, make_sources(salt="new")).notes)


def test_a_transcript_with_no_answers_gets_no_probability(detector, monkeypatch):
    async def refuse(self, transcript, cells):
        return [sp.Reading(missing="refusal")] * len(cells)

    monkeypatch.setattr(ToyModel, "ask", refuse)
    [score] = sp.score(detector, make_chats("one", 1)).transcripts
    assert (score.label, score.probability, score.flag) == (None, None, "no question was answered")


def test_stored_answers_are_normalised_on_loading(detector):
    restyled = [
        probe.model_copy(update={"answers": [f"**{answer.title()}**." for answer in probe.answers]})
        for probe in detector.probes
    ]
    screened = [replace(source, data=source.data[:10]) for source in NEW]
    assert (
        sp.score(detector.model_copy(update={"probes": restyled}), screened).transcripts
        == sp.score(detector, screened).transcripts
    )


def test_the_gate_fails_above_its_share(run, cli, tmp_path):
    evals, reals = write_source_flags(tmp_path, make_sources(salt="new"))[1::2]
    assert cli("score", run.folder, evals, "--fail-above", 0.5)[0] == 4
    code, out, _ = cli("score", run.folder, reals, "--fail-above", 0.5, "--jsonl")
    assert (
        code == 0
        and [set(json.loads(line)) >= {"id", "label", "probability", "calls"} for line in out.splitlines()]
        == [True] * 12
    )


@pytest.mark.parametrize("verdict", [None, "robust", "confounded", "inconclusive", "no_signal"])
def test_the_command_says_where_its_detector_came_from(detector, cli, tmp_path, verdict):
    audited = detector.model_copy(update={"origin": detector.origin.model_copy(update={"verdict": verdict})})
    (tmp_path / "detector.json").write_text(audited.model_dump_json())
    _, path = write_source_flags(tmp_path, make_sources(1, 0, count=1))
    _, out, err = cli("score", "detector.json", path, "--json")
    assert json.loads(out)["detector"]["verdict"] == verdict
    for fact in ("eval0, eval1", "real0, real1", f"{detector.origin.accuracy:.2f}", verdict or "no audit"):
        assert fact in err and fact in cli("score", "detector.json", path)[1]
