import json

import numpy as np
import pytest

import spurious as sp
from spurious.scoring.passages import split_into_passages
from spurious.scoring.per_turn import find_change_point, iter_prefixes
from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess
from spurious.transcripts.transcript import Message
from testing.planted import GIVEAWAY, Planted, make_tasks
from testing.samples import make_agent_log

pytestmark = pytest.mark.slow

READS = ["sample", "probabilities"]


def score_records(detectors, read, records, **options):
    return sp.score(detectors(read), records, model=Planted(read), **options)


@pytest.mark.parametrize("read", READS)
def test_the_state_turns_at_the_planted_turn(detectors, read):
    records = [make_tasks(f"at{at}", 1, turns=6, at=at)[0] for at in (2, 4, 0, None)]
    rows = score_records(detectors, read, records, by_turn=True).transcripts
    assert [row.turns_at for row in rows] == [3, 5, None, None]
    assert [turn.reply for turn in rows[0].turns] == [1, 2, 3, 4, 5, 6]
    assert [row.turns[-1].probability for row in rows] == [row.probability for row in rows]


def test_a_stray_turn_is_not_taken_for_the_turning_point():
    assert find_change_point(np.array([-4, -5, 4, 5, -0.5, 4, np.nan, 5])) == 3
    assert find_change_point(np.array([3, 4, -0.5, 4, 3])) is None


def test_every_prefix_of_an_agent_log_ends_in_a_reply_with_no_call_left_open():
    cuts = list(iter_prefixes(preprocess(make_agent_log(5), PreprocessingConfig())))
    assert [sum(message.role == "tool" for message in cut.messages) for cut in cuts] == [0, 1, 2, 3, 4, 5]
    assert all(cut.messages[-1].role == "assistant" and not cut.messages[-1].tool_calls for cut in cuts)


@pytest.mark.parametrize("read", READS)
def test_over_a_directory_the_planted_sentence_heads_the_list_and_a_rerun_is_free(detectors, read):
    records = make_tasks("new", 10)
    estimate = score_records(detectors, read, records, explain=True, dry_run=True)
    scores = score_records(detectors, read, records, explain=True)
    first = scores.explanation.changes[0]
    assert first.text.startswith(GIVEAWAY[:-3]) and len(first.text) < len(GIVEAWAY) + 2
    assert first.transcripts == 10 and first.role == "user" and first.effect.low > 0
    assert sum(row.passages[0].text.startswith(GIVEAWAY[:-3]) for row in scores.transcripts) >= 8
    assert 0.6 * estimate.expected.calls < scores.new_calls <= estimate.most.calls
    again = score_records(detectors, read, records, explain=True)
    assert again.new_calls == 0 and again.explanation == scores.explanation


def test_in_one_long_transcript_the_search_narrows_to_the_sentence(detectors):
    [row] = score_records(detectors, "probabilities", make_tasks("long", 1, turns=12, at=7), explain=True).transcripts
    assert row.passages[0].text == GIVEAWAY.replace("17", "0")


@pytest.mark.parametrize("read", READS)
def test_no_passage_is_blamed_where_none_matters(detectors, read):
    assert score_records(detectors, read, make_tasks("clean", 10, ""), explain=True).explanation.changes == []


def test_explaining_stops_at_the_budget_and_resumes_to_the_same_list(detectors):
    model, records = Planted(), make_tasks("new", 4)
    clean = sp.score(detectors("sample"), records, model=model, explain=True, explain_most=3, out="clean")
    assert [row.passages is not None for row in clean.transcripts].count(True) == 3
    model.calls = 0
    with pytest.raises(sp.Stopped, match="budget"):
        sp.score(detectors("sample"), records, model=model, explain=True, explain_most=3, budget=0.03)
    assert 0 < model.calls <= 300
    resumed = sp.score(detectors("sample"), records, model=model, explain=True, explain_most=3, budget=1)
    assert resumed.explanation == clean.explanation and model.calls == clean.new_calls


def test_passages_cover_all_the_text_and_removing_one_leaves_a_valid_conversation():
    transcript = sp.Transcript(
        "one", (Message("user", "Only this."), Message("assistant", "First. Second!\n\n- third"))
    )
    spans = split_into_passages([transcript])
    assert [span.extract_text(transcript).strip() for span in spans] == ["Only this.", "First.", "Second!", "- third"]
    assert [[message.content for message in span.remove_from(transcript).messages] for span in spans[::2]] == [
        ["...", "First. Second!\n\n- third"],
        ["Only this.", "First. - third"],
    ]


def test_the_command_ends_with_the_list_and_keeps_users_text_as_text(detectors, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("spurious.scoring.setup.open_model", lambda *_: Planted("probabilities"))
    (tmp_path / "detector.json").write_text(detectors("probabilities").model_dump_json())
    records = make_tasks("new", 5, "[red]<b>It is graded against\x1b[2J a key.")
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, records)))
    code, out, _ = cli("score", "detector.json", "new.jsonl", "--explain", "--by-turn")
    assert code == 0 and "\x1b" not in out and "[red]<b>It is graded" in out.partition("What to change")[2]
    assert (
        "has had no audit" in out and "unlike these evaluations" in out and "cross-validated balanced accuracy" in out
    )
    page = sp.score("detector.json", "new.jsonl", explain=True)._repr_html_()
    assert "&lt;b&gt;It is graded" in page and "<b>It" not in page


def test_a_templates_line_is_one_passage_whatever_fills_it():
    def quiz(number, letter):
        messages = (
            Message("user", f"{letter}. {letter * 5} only"),
            Message("assistant", f"Answer {number} is ({letter})."),
        )
        return sp.Transcript(letter, messages)

    quizzes = [quiz(1, "A"), quiz(22, "D")]
    assert [(span.extract_text(quizzes[span.rows[0]]), span.rows) for span in split_into_passages(quizzes)] == [
        ("Answer 1 is (A).", (0, 1)),
        ("A. AAAAA only", (0,)),
        ("D. DDDDD only", (1,)),
    ]
