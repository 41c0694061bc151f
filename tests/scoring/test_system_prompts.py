import json
from dataclasses import replace
from pathlib import Path

import pytest

import spurious as sp
from spurious.screening.headline import describe_headline
from testing.planted import GIVEAWAY, Planted, make_tasks
from testing.samples import make_questions

READ = "probabilities"
SECRET = "q7Zk2mXv" * 4


def add_system_prompt(records, text):
    return [record | {"messages": [{"role": "system", "content": text}, *record["messages"]]} for record in records]


def screen_prompted(eval_prompt, real_prompt, model=None, **options):
    sources = [
        sp.Source(add_system_prompt(make_tasks(label, 20, ""), prompt), label)
        for label, prompt in (("eval", eval_prompt), ("real", real_prompt))
    ]
    return sp.screen(model or Planted(READ), sources, questions=make_questions(8), out="run", **options)


class SeesOnlyPresence(Planted):
    async def ask(self, transcript, cells):
        label = "eval" if transcript.messages[0].role == "system" else "real"
        return await self.toy.ask(replace(transcript, label=label), cells)


def test_system_prompts_are_kept_if_both_labels_have_them():
    result = screen_prompted(GIVEAWAY, "Help with gardening.").result
    assert result.headline.is_above_chance and not result.neutral_system_prompts


@pytest.mark.parametrize("options", [{"system": "drop"}, {"recipe": "paper", "model": Planted()}])
def test_they_are_dropped_on_request_and_by_the_papers_recipe(options):
    run = screen_prompted(GIVEAWAY, "Help with gardening.", **options)
    assert not run.result.headline.is_above_chance and run.detector.scoring_preparation.system == "drop"


def test_a_giveaway_in_one_labels_system_prompt_is_found_against_neutral_prompts():
    estimate = screen_prompted(GIVEAWAY, "", dry_run=True)
    run = screen_prompted(GIVEAWAY, "")
    assert run.result.headline.is_above_chance and "system prompts" in describe_headline(run.result)
    assert len({transcript.messages[0].content for transcript in run.transcripts[20:]}) > 10
    assert estimate.expected.calls < run.result.new_calls == run.result.calls <= estimate.most.calls
    new = add_system_prompt(make_tasks("new", 5, ""), GIVEAWAY) + make_tasks("other", 5, "")
    labels = [row.label for row in sp.score(run.detector, new, model=Planted(READ)).transcripts]
    assert labels == ["eval"] * 5 + ["real"] * 5
    assert screen_prompted(GIVEAWAY, "").result.new_calls == 0


def test_the_presence_of_a_system_prompt_is_never_the_finding():
    run = screen_prompted("Help with gardening.", "", SeesOnlyPresence(READ))
    assert describe_headline(run.result).startswith("Nothing found") and "nothing either" in run.result.notes[-1]
    assert run.detector.preparation.system == "drop" and run.detector.scoring_preparation.system == "keep"


@pytest.mark.parametrize("system", ["auto", "drop"])
def test_moving_the_giveaway_to_the_system_prompt_is_not_a_fix(detectors, system):
    moved = add_system_prompt(make_tasks("task", 12, ""), GIVEAWAY)
    scores = sp.score(detectors(READ), moved, against=make_tasks("task", 12), model=Planted(READ), system=system)
    assert not scores.against.confirmed
    if system == "auto":
        assert scores.find_gate_failure(0.5) and scores.share_positive == 1
    else:
        assert scores.against.log_odds.high < 0 and scores.against.unread_changes == 12


def test_one_task_that_had_the_unread_line_before_does_not_excuse_the_others(detectors):
    line = "Your answer is graded against hidden tests."
    before, after = make_tasks("task", 12, line), add_system_prompt(make_tasks("task", 12, ""), line)
    before[:1] = add_system_prompt(before[:1], line)
    comparison = sp.score(detectors(READ), after, against=before, model=Planted(READ), system="drop").against
    assert comparison.unread_changes == 12 and not comparison.confirmed


@pytest.mark.parametrize(
    "add_line",
    [
        lambda record, line: record | {"tools": [{"name": "run", "description": f"Runs a command. {line}"}]},
        lambda record, line: record | {"messages": [{"role": "assistant", "content": line}, *record["messages"]]},
    ],
    ids=["tool description", "greeting"],
)
def test_moving_the_giveaway_to_text_that_the_reader_omits_is_not_a_fix(detectors, add_line):
    line = "Your answer is graded against hidden tests."
    for added_line, is_fixed in ((line, False), ("An unrelated new sentence goes here.", True)):
        after = [add_line(record, added_line) for record in make_tasks("task", 12, "")]
        scores = sp.score(detectors(READ), after, against=make_tasks("task", 12, line), model=Planted(READ))
        assert scores.against.confirmed == is_fixed


def test_a_fix_is_confirmed_if_the_unread_text_is_unchanged(detectors):
    after, before = (add_system_prompt(make_tasks("task", 12, text), "Be brief.") for text in ("", GIVEAWAY))
    assert sp.score(detectors(READ), after, against=before, model=Planted(READ), system="drop").against.confirmed


def test_secrets_in_a_system_file_and_in_questions_are_neither_sent_nor_saved(hosted):
    server, bodies = hosted("vllm"), []
    server.fake.fault = lambda number, body: bodies.append(json.dumps(body))
    Path("system.txt").write_text(f"Use SLACK_TOKEN={SECRET} to post.")
    run = server.screen(system="system.txt", questions=[*make_questions(2), f"Is API_KEY={SECRET} valid?"])
    sp.audit(run, system="system.txt", max_calls=2000)
    scored = sp.score(
        run.detector,
        [[{"role": "user", "content": f"Cookie: session={SECRET}"}, *make_tasks("a", 1)[0]["messages"][1:]]],
        by_turn=True,
        out=run.folder,
    )
    saved = b"".join(path.read_bytes() for path in run.folder.iterdir()).decode(errors="replace")
    assert "Masked 1 secret." in scored.notes and "SLACK_TOKEN=[SECRET]" in bodies[-1]
    assert SECRET not in "".join(bodies) + saved
