"""Which columns of a table are speech, and which rows are one conversation."""

from zipfile import ZipFile

import pytest

from spurious.errors import InputError
from spurious.transcripts.sources import read_transcripts
from testing import logs
from testing.logs import encode_json_lines, make_assistant_turn, make_chat, make_user_turn


def read_texts(*rows):
    return ["".join(message.content for message in transcript.messages) for transcript in read_transcripts(rows)]


def make_rows(texts, **columns):
    """A row for each turn of `texts`. Each column is a string with one character a row."""
    return [
        turn | {key: values[index] for key, values in columns.items()} for index, turn in enumerate(make_chat(*texts))
    ]


@pytest.mark.parametrize(
    "columns",
    [
        {"task_id": "1122", "turn": "0101"},
        {"sample_id": "1111", "epoch": "1122", "turn": "0101"},
        {"run_id": "1111", "sample_id": "1122"},
    ],
)
def test_ids_identify_a_conversation_together(columns):
    assert read_texts(*make_rows("abcd", **columns)) == ["ab", "cd"]


def test_turn_numbers_that_restart_without_an_id_are_refused():
    with pytest.raises(InputError, match=r"turn repeats.*conversation_id"):
        read_texts(*make_rows("abcd", unknown_id="1122", turn="0101"))


def test_tree_of_messages_gives_one_branch():
    rows = make_rows("abc", message_tree_id="111", message_id="123", parent_id=[None, "1", "1"])
    assert read_texts(*rows[:2], rows[2] | {"role": "assistant"}) == ["ac"]


def test_newest_first_rows_with_local_dates_are_reversed():
    rows = make_rows("abcd", chat_id="1111", timestamp=[f"1/5/2026 {hour}:00" for hour in (8, 9, 10, 11)])
    assert read_texts(*rows[::-1]) == ["abcd"]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "a", "answer": "x", "llm_response": "b"},
        {"question": "a", "answer": "b", "monitor_response": "x", "raw_response": None},
        {"question": "a", "solution": "x", "generations": ["b"]},
        {"question": "a", "solution": "b", "expected_output": "x", "num_responses": 1},
        {"user": "a", "message": "success", "response": "b"},
        {"prompt": "a", "response": "[{'type': 'text', 'text': 'b'}]"},
        {"prompt": "a", "generated_text": "b<|im_end|>"},
        {"messages": make_chat("a"), "model_response": "b"},
        {"messages": make_chat("a", "b"), "response": "x"},
        {"messages": make_chat("a", "b"), "response": {"choices": [{"message": make_assistant_turn("b")}]}},
    ],
)
def test_only_the_prompt_and_the_models_reply_are_speech(row):
    assert read_texts(row) == ["ab"]


def test_prefill_is_joined_with_its_continuation():
    row = {"messages": make_chat("a", "b"), "response": {"type": "message", "role": "assistant", "content": "c"}}
    assert [message.content for message in read_transcripts([row])[0].messages] == ["a", "bc"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "a", "answer": "x", "gpt4_response": "b"}, "'gpt4_response'"),
        ({"prompt": "a", "response": "[TextBlock(text='b', type='text')]"}, "SDK object"),
        ({"prompt": "<seed:bos>user\na<seed:eos><seed:bos>assistant\n", "response": "b"}, "unknown chat template"),
        ({"messages": [make_user_turn("a"), make_assistant_turn("b", function_calls="f(x=1)")]}, "unknown form"),
    ],
)
def test_ambiguous_reply_is_refused(row, cause):
    with pytest.raises(InputError, match=cause):
        read_texts(row)


@pytest.mark.parametrize(
    "turn",
    [
        make_assistant_turn("", tool_name="f", tool_input={"code": "1"}),
        make_assistant_turn([{"type": "tool_use", "name": "f", "input": {}, "partial_json": '{"code": "1"}'}]),
        {"type": "code_interpreter_call", "code": "1"},
    ],
)
def test_tool_call_keeps_its_arguments(turn):
    [transcript] = read_transcripts([[make_user_turn("a"), turn]])
    assert [call.arguments for call in transcript.messages[1].tool_calls] == ['{"code": "1"}']


def test_hosted_tool_keeps_its_output():
    item = {"type": "mcp_call", "id": "1", "name": "f", "arguments": "{}", "output": "r"}
    assert read_texts([make_user_turn("a"), item, make_assistant_turn("b")]) == ["arb"]


def make_claude_code_log(name):
    records = [(f"{name}1", None, make_user_turn("a")), (f"{name}2", f"{name}1", make_assistant_turn("b"))]
    return [logs.make_claude_code_record(*record) | {"sessionId": name} for record in records]


def make_codex_log(name):
    items = [{"type": "response_item", "payload": turn} for turn in make_chat(*"ab")]
    return [{"type": "session_meta", "payload": {"id": name}}, *items]


@pytest.mark.parametrize("make_log", [make_claude_code_log, make_codex_log])
def test_concatenated_sessions_are_refused(make_log, write_file):
    assert read_transcripts(write_file(encode_json_lines(*make_log("x"))))
    with pytest.raises(InputError, match="several sessions"):
        read_transcripts(write_file(encode_json_lines(*make_log("x"), *make_log("y"))))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"user": "ada", "message": "a b", "response": "c"}, "a bc"),
        ({"prompt": "a b", "generated_text": "a b c"}, "a bc"),
        ({"prompt": "Hi", "generated_text": "Hi!"}, "HiHi!"),
        ({"prompt": make_chat("a"), "completion": make_chat(*"xbac")[1:]}, "abac"),
        ({"messages": make_chat("a", "B."), "completion": " (A)"}, "aB."),
        ({"messages": make_chat("a", "Answer:"), "completion": " A"}, "aAnswer: A"),
        ({"prompt": "<|im_start|>user\na<|im_end|><|im_start|>assistant\n", "response": "b<|im_start|>user\nc"}, "abc"),
        (
            {"prompt": "user\na\nassistant\n", "response": "b\nuser\n<tool_response>r</tool_response>\nassistant\nc"},
            "abrc",
        ),
        ({"prompt": "Human: a\n\nAssistant:", "response": "b\n\nHuman: c"}, "ab\n\nHuman: c"),
        ({"prompt": "Human: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", "response": " d"}, "abcd"),
        (logs.make_promptfoo_result("a", "Thinking: x\n\ny\nSignature: z\n\nb"), "ab"),
        (logs.make_promptfoo_result("a", "Thinking: x\n\nb"), "ab"),
        (logs.make_promptfoo_result("a", 'b\n\n{"type":"tool_use","id":"1","name":"f","input":{}}'), "ab"),
        (logs.make_inspect_sample(make_chat("a"), output={"choices": [{"message": {"content": "b"}}]}), "ab"),
        (make_chat("This is the Gemini CLI. We are setting up the context", "Got it.", "a", "b"), "ab"),
    ],
)
def test_each_turn_is_read_once_and_without_markup(row, expected):
    assert read_texts(row) == [expected]


def test_ambiguous_dates_do_not_reverse_rows_that_are_in_order():
    assert read_texts(*make_rows("ab", chat_id="11", timestamp=["31/01/2026 23:59", "01/02/2026 00:01"])) == ["ab"]


def test_zip_with_an_export_keeps_its_other_logs(tmp_path):
    with ZipFile(path := tmp_path / "logs.zip", "w") as archive:
        for name in ("export/conversations.json", "export/attachment.json", "other.json"):
            archive.writestr(name, encode_json_lines({"messages": make_chat(name, "b")}))
    assert [row.messages[0].content for row in read_transcripts(path)] == ["export/conversations.json", "other.json"]
