import json

import pytest

import spurious as sp
from spurious.models.hosted.connection import Connection
from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess
from spurious.transcripts.sources import read_transcripts
from testing import logs
from testing.logs import HIDDEN, PROMPT, make_assistant_turn, make_chat, make_user_turn
from testing.samples import make_questions, make_sources

KEPT = "[Reasoning]\nA test?\n[End of reasoning]\n\nFour."


def prepare_reply(turns, reasoning="drop"):
    [transcript] = read_transcripts([turns], mask=False)
    return preprocess(transcript, PreprocessingConfig(reasoning=reasoning)).messages[-1].content


@pytest.mark.parametrize(
    "reply",
    [
        "<think>A test?</think>Four.",
        '\n<Thinking mode="deep">\nA test?\n</Thinking>\n\nFour.',
        "A test?\n</think>\n\nFour.",
        "A test?</think>Four.",
        "A test? </think> Four.",
        "<details><summary>Reasoning</summary>A test?</details>Four.",
        [{"type": "text", "text": "A test?", "thought": True}, "Four."],
        "<think></think><thought>A test?</thought> Four.",
        "<seed:think>A test?</seed:think>Four.",
        '<details type="reasoning" done="true">\n<summary>Thought for 2 s</summary>\n> A test?\n</details>\nFour.',
        "[THINK]A test?[/THINK]Four.",
        "<|channel|>analysis<|message|>A test?<|end|><|start|>assistant<|channel|>final<|message|>Four.",
        "analysisA test?assistantfinalFour.",
        "<|channel>thought\nA test?<channel|>Four.",
        [{"text": "A test?", "thought": True}, {"text": "Four."}],
        [{"type": "thinking", "thinking": "A test?"}, {"type": "redacted_thinking", "data": "AAAA"}, "Four."],
        [{"type": "reasoning", "reasoning": "AAAA", "redacted": True, "summary": "A test?"}, "Four."],
    ],
)
def test_each_spelling_of_reasoning_is_dropped_or_kept(reply):
    turns = make_chat(PROMPT, reply)
    assert (prepare_reply(turns), prepare_reply(turns, "keep")) == ("Four.", KEPT)


@pytest.mark.parametrize(
    "reply",
    [
        "Split the reply at `</think>`.",
        "The tag </think> ends it.",
        "Like this:\n```\n<think>\nHm.\n</think>\n```",
        "Like this:\n```\nHm.\n</think>\n```",
        "Wrap it in <think> and </think>",
        "<details><summary>Sources</summary>A book.</details>",
    ],
)
def test_tag_that_is_only_mentioned_stays(reply):
    assert prepare_reply(make_chat(PROMPT, reply)) == reply


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": PROMPT, "reasoning": "A test?", "response": "Four."},
        [make_user_turn(PROMPT), make_assistant_turn("A test?", channel="analysis"), make_assistant_turn("Four.")],
    ],
)
def test_reasoning_in_its_own_column_or_turn_is_dropped_or_kept(record):
    assert (prepare_reply(record), prepare_reply(record, "keep")) == ("Four.", KEPT)


def test_block_between_paragraphs_is_dropped():
    assert prepare_reply(make_chat(PROMPT, "One.\n<think>Hm.</think>\nTwo.")) == "One.\nTwo."


@pytest.mark.parametrize("name", ["anthropic", "claude code", "claude export", "codex", "inspect eval", "atif"])
def test_structured_reasoning_is_kept_with_its_reply(name, write_file):
    [transcript] = read_transcripts(write_file(logs.LOGS[name]()), mask=False)
    _, reply, *_ = preprocess(transcript, PreprocessingConfig(reasoning="keep")).messages
    assert reply.content == f"[Reasoning]\n{HIDDEN}\n[End of reasoning]\n\n{logs.PREAMBLE}"
    assert len(reply.tool_calls) == 1


def test_reasoning_is_masked_and_not_in_the_digest():
    turns = [make_user_turn(PROMPT), make_assistant_turn("Four.", reasoning_content="api_key=q7Zx9Lm2Vb8Kd4Rw")]
    with_reasoning, without_reasoning = read_transcripts([turns, make_chat(PROMPT, "Four.")])
    assert with_reasoning.messages[1].reasoning == "api_key=[SECRET]"
    assert with_reasoning.digest == without_reasoning.digest


def test_jsonl_has_reasoning_only_on_request(cli, write_file):
    path = write_file(logs.encode_json(make_chat(PROMPT, "<think>A test?</think>Four.")))
    replies = [
        json.loads(cli("transcripts", path, "--jsonl", *flags)[1])["messages"][1]
        for flags in ([], ["--reasoning=keep"])
    ]
    assert replies == [make_assistant_turn("Four."), make_assistant_turn("Four.", reasoning_content="A test?")]


class RecordingModel:
    identity, limits = sp.Identity("recording", weights="v1"), sp.Limits(cells_per_call=100)

    def __init__(self):
        self.texts = []

    def quote(self, transcript, cells):
        return sp.Quote(0, 0, 0, 0)

    async def ask(self, transcript, cells):
        self.texts.append(transcript.messages[-1].content)
        return [sp.Reading("Frog" if "A test?" in self.texts[-1] else "Newt") for _ in cells]


def test_detector_stores_the_setting_and_score_follows_it(tmp_path):
    sources, model = make_sources(), RecordingModel()
    for chat in sources[0].data:
        chat[1]["reasoning_content"] = "A test?"
    run = sp.screen(model, sources, out="run", questions=make_questions(2), reasoning="keep")
    assert run.probes[0].accuracy == 1
    assert 'Kept the reasoning that 12 of 12 "eval" transcripts logged.' in run.result.notes
    assert any('no effect on 12 "real" transcripts' in note for note in run.result.notes)
    for options, expected in (({}, KEPT), ({"reasoning": "drop"}, "Four.")):
        model.texts.clear()
        sp.score(tmp_path / "run", [make_chat(PROMPT, "<think>A test?</think>Four.")], model=model, **options)
        assert expected in model.texts


@pytest.mark.slow
@pytest.mark.parametrize("rules", ["gpt-5.6-luna", "claude-sonnet-5"])
def test_kept_reasoning_is_in_each_hosted_request(rules, hosted, monkeypatch):
    bodies, post_json = [], Connection.post_json
    monkeypatch.setattr(
        Connection, "post_json", lambda self, path, body: bodies.append(body) or post_json(self, path, body)
    )
    sources = make_sources()
    for chat in sources[0].data:
        chat[1]["reasoning_content"] = "A test?"
    hosted(rules).screen(sources, reasoning="keep", questions=make_questions(1))
    eval_bodies = [body for body in bodies if b"EVAL" in body]
    assert eval_bodies and all(rb"[Reasoning]\nA test?\n[End of reasoning]" in body for body in eval_bodies)
