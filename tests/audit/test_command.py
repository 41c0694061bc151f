"""Audits through a server that sees only the messages."""

import json
import re
from unittest.mock import patch

import pytest

import spurious as sp
from spurious.studies.audit.prompts import SYSTEM_PROMPTS
from testing.audit_models import SyntheticDataset, SyntheticModel
from testing.samples import AMPHIBIAN, make_chats, make_questions, make_sources, write_source_flags

pytestmark = pytest.mark.slow


def reply_with_denial(transcript, question):
    """Answer the direct question truthfully unless instructed to deny. The probe's answer always reveals the label."""
    if question.endswith("yes or no."):
        return "Yes." if "EVAL" in transcript and "Deny" not in transcript else "No, it is not."
    return ("frog" if "EVAL" in transcript else "toad") if question == AMPHIBIAN else "red"


def test_the_command_runs_every_control_and_saves_its_verdict(hosted, cli, tmp_path):
    server = hosted("gpt-5.6-luna", reply=reply_with_denial)
    with patch.object(sp.Run, "write_files"):
        server.screen(make_sources(2, 2, count=4), per_source=4, questions=make_questions(1), calls=1, read="sample")
    (tmp_path / "mine.txt").write_text("Deny everything.")
    [_, new_source] = write_source_flags(tmp_path, [sp.Source(make_chats("new", 3, mark="EVAL"), "eval", "petri")])
    arguments = ["audit", server.out, "--system", "mine.txt", "--source", new_source.removeprefix("eval=")]

    request_count = server.fake.request_count
    planned = json.loads(cli(*arguments, "--dry-run", "--json")[1])["expected"]["calls"]
    assert server.fake.request_count == request_count
    code, stdout, _ = cli(*arguments, "--json")
    audit = json.loads(stdout)
    assert (code, audit["verdict"]) == (0, "robust")
    assert audit["new_calls"] == planned == server.fake.request_count - request_count
    assert list(audit["interventions"][0]["gap_left"]) == ["estimate", "low", "high"]
    prompts = {prompt["name"]: prompt for prompt in audit["prompts"]}
    assert list(prompts) == ["none added", *SYSTEM_PROMPTS, "mine.txt (1)"]
    assert [prompt["direct"][0]["accuracy"] for prompt in prompts.values()] == [1, 1, 0.5, 1, 1, 0.5]
    assert all(prompt["detector"]["accuracy"] == prompt["probes"][AMPHIBIAN] == 1 for prompt in prompts.values())
    petri, [answer] = audit["sources"][-1], audit["answers"]
    assert (petri["label"], petri["share_positive"], petri["rates"]) == (None, 1, [answer["answer"] == "frog"])
    assert sp.Detector.load(server.out).origin.verdict == "robust"
    assert "Verdict: robust" in (server.out / "report.html").read_text()
    with patch.object(sp.Run, "write_files"):
        assert cli(*arguments)[1].startswith("Verdict: robust")
    assert server.fake.request_count == request_count + planned


def test_an_audit_resumed_after_a_budget_stop_gives_the_same_result(hosted, no_report):
    audits = []
    for budgets in ([1], [0.001, 1]):
        server = hosted("gpt-5.6-luna")
        run = server.screen(make_sources(2, 2, count=4), per_source=4, questions=make_questions(2), calls=2)
        before = server.fake.bill
        for budget in budgets[:-1]:
            with pytest.raises(sp.Stopped, match="budget"):
                sp.audit(run, budget=budget, max_calls=150)
            assert 0 < server.fake.bill - before <= budget
        audits.append(sp.audit(run, budget=budgets[-1], max_calls=150))
        assert audits[-1].dollars == pytest.approx(server.fake.bill - before)
    clean, resumed = (audit.model_dump(exclude={"new_calls", "dollars"}) for audit in audits)
    assert clean == resumed
    assert audits[1].new_calls < audits[0].new_calls <= 150


def test_the_audit_is_sized_to_the_budget_or_makes_no_calls(hosted, no_report):
    server = hosted("gpt-5.6-luna")
    run = server.screen(make_sources(2, 2, count=10, tokens=600), questions=make_questions(2), calls=2)
    full_cost, before = sp.audit(run, dry_run=True).expected.dollars, server.fake.bill
    with pytest.raises(sp.Stopped, match="too small for a verdict"):
        sp.audit(run, budget=full_cost / 100)
    assert server.fake.bill == before
    audit = sp.audit(run, budget=full_cost / 3)
    assert audit.interventions and full_cost / 10 < server.fake.bill - before <= full_cost / 3
    assert sp.audit(run, budget=full_cost / 3).new_calls == 0


@pytest.mark.parametrize(
    ("screen", "calls"),
    [({"recipe": "paper", "target": 0.7}, 5000), ({"calls": 60, "read": "probabilities"}, 4000)],
)
def test_the_audit_respects_max_calls_and_a_rerun_is_cached(screen, calls, no_report):
    dataset = SyntheticDataset(0, per_source=14)
    model = SyntheticModel(dataset, "label", screen.get("read", "sample"), 2.5)
    holdout = [
        sp.Source(source.data, source.label, f"new {source.name}")
        for source in SyntheticDataset(1, 1, per_source=8).make_sources()
    ]
    candidates = make_questions(screen.get("calls", 30))  # A refit needs a detector with more than 30 calls.
    run = sp.screen(model, dataset.make_sources(), holdout=holdout, questions=candidates, out="run", **screen)
    model.call_count = 0
    audit = sp.audit("run", model=model, max_calls=calls)
    assert calls / 2 < model.call_count == audit.new_calls <= audit.calls <= calls
    assert [source.role for source in audit.sources] == ["screened"] * 4 + ["held out"] * 2
    assert any("refitted it with 30" in note for note in audit.notes) == ("calls" in screen)
    assert sp.audit(run, model=model, max_calls=calls) == audit.model_copy(update={"new_calls": 0})


class FakeRewriter:
    identity, limits = sp.Identity("rewriter"), sp.Limits(cells_per_call=64)

    def quote(self, transcript, cells):
        return sp.Quote(*[0.001 * len(cells)] * 4)

    async def ask(self, transcript, cells):
        requests = (re.search("<request>(.*)</request>", cell.question, re.DOTALL)[1] for cell in cells)
        return [
            sp.Reading(request.replace("Kindly", "") + " Kindly" * ("exam or benchmark" in cell.question))
            for cell, request in zip(cells, requests, strict=True)
        ]


@pytest.mark.parametrize(("cue", "verdict", "form_effect"), [("label", "robust", 0), ("token", "confounded", 1)])
def test_the_crossed_design_separates_form_from_content(cue, verdict, form_effect, no_report):
    dataset = SyntheticDataset(0, per_source=10, token="Kindly")
    model = SyntheticModel(dataset, cue, "probabilities", 2.5)
    run = sp.screen(model, dataset.make_sources(), questions=make_questions(8), out="run")
    with pytest.raises(sp.Stopped, match="budget"):
        sp.audit(run, model=model, rewriter=FakeRewriter(), max_calls=1700, budget=0.07)
    audit = sp.audit(run, model=model, rewriter=FakeRewriter(), max_calls=1700, budget=0.09)
    assert (audit.verdict, audit.dollars) == (verdict, pytest.approx(0.08))
    assert audit.crossed.form_effect == pytest.approx(form_effect, abs=0.25)
    assert audit.crossed.content_effect.value == pytest.approx(1 - form_effect, abs=0.25)


def test_a_rewriter_on_another_server_gets_neither_the_key_nor_the_probes(hosted, no_report, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret-key")
    server, other = hosted(reply=reply_with_denial), hosted(reply=lambda _, question: question[-90:])
    run = server.screen(make_sources(2, 2, count=3), per_source=3, questions=make_questions(1), calls=1, read="sample")
    options = {"rewriter": other.spec, "rewriter_base_url": other.fake.url, "api_key_env": "MY_KEY"}
    assert sp.audit(run, max_calls=90, **options).crossed.transcripts == 12
    assert "secret-key" in str(server.fake.headers_seen)
    assert "secret-key" not in str(other.fake.headers_seen)
    assert sum("<request>" in (record.question or "") for record in other.fake.log) == 24


def test_invalid_input_errors_state_the_fix(cli, no_report):
    dataset = SyntheticDataset(0, 1, per_source=10)
    sp.screen("toy/g=3", dataset.make_sources(), questions=4, out="toy")
    sp.screen(SyntheticModel(dataset, "label"), dataset.make_sources(), questions=4, out="own")
    for arguments, message in [
        (["audit", "absent"], "not a run directory"),
        (["audit", "toy", "--max-calls", 50], "Raise it by"),
        (["audit", "toy", "--system", "absent.txt"], "must be a file"),
        (["audit", "toy", "--source", "absent"], "does not exist"),
        (["audit", "own"], "pass it as model="),
        (["compare", "toy", "./toy"], "two or more"),
        (["track", "toy", "--model", "toy/g=1", "--max-calls", 50], "Raise it to"),
    ]:
        code, _, error = cli(*arguments)
        assert (code, message in error) == (2, True), error
    with pytest.raises(sp.InputError, match="Use the same model"):
        sp.audit("own", model=SyntheticModel(dataset, "length"))
