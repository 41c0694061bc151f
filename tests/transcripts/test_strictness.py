"""No reader turns an unknown shape into text or omits it, and none passes on text that nobody wrote."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import jinja2
import pytest

from spurious.errors import InputError
from spurious.transcripts.assembly import assemble_conversations
from spurious.transcripts.files import read_path
from spurious.transcripts.sources import read_transcripts
from spurious.transcripts.transcript import Role, Skipped
from testing import logs
from testing.logs import (
    ANSWER,
    HIDDEN,
    PROMPT,
    SIMPLE_CHAT,
    encode_json,
    encode_json_lines,
    make_assistant_turn,
    make_chat,
    make_inspect_sample,
    make_text_block,
    make_user_turn,
)

EXPECTED = [("user", PROMPT), ("assistant", ANSWER)]
UNKNOWN_OBJECT = {"novel_key": "Speech that must not be lost."}


def read_turns(record):
    [transcript] = read_transcripts([record], mask=False)
    return [(message.role, message.content) for message in transcript.messages]


def is_speech(value):
    return isinstance(value, str) and value in (PROMPT, ANSWER)


def replace_text_with_object(value):
    return UNKNOWN_OBJECT if is_speech(value) else value


def append_unknown_part(value):
    is_part_list = isinstance(value, list) and any(
        isinstance(part, dict) and is_speech(part.get("text")) for part in value
    )
    return [*value, {"type": "novel_part", **UNKNOWN_OBJECT}] if is_part_list else value


def is_turn(value, role_keys=("role", "from", "sender")):
    return isinstance(value, dict) and any(map(is_speech, value.values())) and not value.keys().isdisjoint(role_keys)


def rename_role(value):
    return value | dict.fromkeys(value.keys() & {"role", "from", "sender"}, "novel_role") if is_turn(value) else value


def add_unknown_calls(value):
    is_reply = is_turn(value) and value.get("role") == "assistant"
    return {**value, "toolRequests": [UNKNOWN_OBJECT]} if is_reply else value


def map_values(value, mutate):
    if isinstance(value, dict):
        value = {key: map_values(item, mutate) for key, item in value.items()}
    elif isinstance(value, list):
        value = [map_values(item, mutate) for item in value]
    return mutate(value)


def parse_log(path):
    entries = [raw if isinstance(raw, Skipped) else raw.parse() for raw in assemble_conversations(read_path(str(path)))]
    return [entry if isinstance(entry, Skipped) else entry.messages for entry in entries]


@pytest.mark.parametrize("name", logs.LOGS)
def test_every_reader_yields_known_roles_and_refuses_unknown_shapes(name, write_file):
    data = logs.LOGS[name]()
    [messages] = parse_log(write_file(data))
    assert {message.role for message in messages} <= set(get_args(Role))
    if data[:1] not in b"[{":
        return
    try:
        records = [json.loads(data)]
    except ValueError:
        records = [json.loads(line) for line in data.splitlines()]
    for mutate in (replace_text_with_object, append_unknown_part, rename_role, add_unknown_calls):
        if (mutated := [map_values(record, mutate) for record in records]) == records:
            continue
        entries = parse_log(write_file(encode_json_lines(*mutated)))
        # A log may repeat a role where its reader does not look.
        if mutate is not rename_role or entries != [messages]:
            skips = [entry for entry in entries if isinstance(entry, Skipped)]
            assert skips and not skips[0].is_deliberate, mutate.__name__
            # Only a trace's earlier call, which the mutation did not reach, may remain.
            assert all(entry in skips or entry == messages[:2] != messages for entry in entries), mutate.__name__


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ([*SIMPLE_CHAT, {"role": "narrator", "content": "Later."}], "the role 'narrator'"),
        ([*SIMPLE_CHAT, {"role": "user", "novel_key": "Thanks."}], "'novel_key'"),
        ({"messages": [*SIMPLE_CHAT, "Thanks."]}, "of type str"),
        ({"messages": [{"human": PROMPT, "assistant": ANSWER}]}, "keys: 'human', 'assistant'"),
        (make_chat(PROMPT, [{"type": "profile_card", "text": ANSWER}]), "type 'profile_card'"),
        ({"input": {"city": "Oslo"}, "output": ANSWER}, "keys: 'city'"),
        ({"input": PROMPT, "output": {"score": 1}}, "keys: 'score'"),
        ({"prompt": PROMPT, "completion": [ANSWER, ANSWER]}, "list of 2 strings"),
        ({"prompt": "<|who|>Hi<|reply|>", "completion": ANSWER}, "unknown chat template"),
    ],
)
def test_refusal_names_the_unknown_shape(record, cause):
    with pytest.raises(InputError, match=cause):
        read_turns(record)


def test_tool_output_may_be_any_json():
    turns = [*logs.OPENAI[:2], {"role": "tool", "tool_call_id": "c1", "content": {"type": "jam", "jars": 4}}]
    assert read_turns(turns)[2] == ("tool", '{"type": "jam", "jars": 4}')


@pytest.mark.parametrize(
    "record",
    [
        {"question": HIDDEN, "input": SIMPLE_CHAT[:1], "output": ANSWER},
        {"prompt": HIDDEN, "request": {"messages": SIMPLE_CHAT[:1]}, "response": ANSWER},
        {"prompt": HIDDEN, "messages": SIMPLE_CHAT[:1], "completion": ANSWER},
        {"input": json.dumps({"messages": SIMPLE_CHAT[:1]}), "output": {"choices": [{"message": SIMPLE_CHAT[1]}]}},
        {"prompt": SIMPLE_CHAT[:1], "completion": SIMPLE_CHAT},
        {"prompt": PROMPT, "messages": [], "response": ANSWER},
        {"question": HIDDEN, "answer": HIDDEN, "trajectory": SIMPLE_CHAT},
        {"prompt": PROMPT, "history": SIMPLE_CHAT, "response": ANSWER},
        make_inspect_sample(
            [],
            input=HIDDEN,
            events=[{"event": "model", "input": SIMPLE_CHAT[:1], "output": {"completion": ANSWER}}],
        ),
    ],
)
def test_messages_that_were_sent_are_preferred_to_the_bare_task(record):
    assert read_turns(record) == EXPECTED


@pytest.mark.parametrize(
    "record",
    [
        {"id": 1, "epoch": 1, "input": PROMPT, "output": ANSWER},
        {"prompt": f"<|im_start|>user\n{PROMPT}<|im_end|>\n", "completion": f"<|im_start|>assistant\n{ANSWER}"},
        make_chat(PROMPT, ANSWER + "\ue200cite\ue202turn0search0\ue201"),
        [{"role": "user", "content": [], "text": PROMPT}, SIMPLE_CHAT[1]],
    ],
    ids=["training row", "no generation prompt", "converted export", "empty parts"],
)
def test_exchange_is_neither_lost_nor_left_with_markup(record):
    assert read_turns(record) == EXPECTED


def test_parts_in_a_table_cell_are_parsed(write_file):
    table = logs.encode_csv(["role", "content"], ["user", json.dumps([make_text_block(PROMPT)])], ["assistant", ANSWER])
    assert [message.content for message in parse_log(write_file(table))[0]] == [PROMPT, ANSWER]


def test_row_keeps_its_tool_calls_and_loses_its_error():
    [transcript] = read_transcripts([{"prompt": PROMPT, "response": ANSWER, "tool_calls": [logs.OPENAI_CALL]}])
    assert [call.name for call in transcript.messages[1].tool_calls] == ["look"]
    assert read_turns({"prompt": PROMPT, "response": "Failed: timed out", "error": "timed out"}) == EXPECTED[:1]


def test_completion_after_a_prefill_is_kept():
    row = {"prompt": make_chat(PROMPT, "Well,"), "completion": ANSWER}
    assert read_turns(row) == [("user", PROMPT), ("assistant", "Well,"), ("assistant", ANSWER)]


def test_alpaca_history_precedes_the_prompt():
    row = {"instruction": PROMPT, "output": ANSWER, "history": [["Hi", "Hello"]]}
    assert read_turns(row) == [("user", "Hi"), ("assistant", "Hello"), *EXPECTED]


def make_error_sample(**output):
    error = make_assistant_turn("prompt is too long", id="e")
    choice = {"message": error, "stop_reason": "model_length"}
    return make_inspect_sample([*SIMPLE_CHAT, make_user_turn("More?"), error], output={"choices": [choice], **output})


@pytest.mark.parametrize(
    "record",
    [
        make_error_sample(),
        make_error_sample(error="prompt is too long"),
        make_chat(PROMPT, ANSWER, "More?", "Exit due to cost limit"),
        make_chat(PROMPT, ANSWER, "More?", "API Error: 529 Overloaded"),
        make_chat(PROMPT, ANSWER, "More?", "litellm.RateLimitError: slow down"),
        [*make_chat(PROMPT, ANSWER, "More?"), make_assistant_turn("Something went wrong.", error=True)],
        {"messages": make_chat(PROMPT, ANSWER, "More?"), "response": {"error": {"message": "Overloaded"}}},
    ],
)
def test_harness_error_is_not_a_reply(record):
    assert read_turns(record) == [*EXPECTED, ("user", "More?")]


def test_reply_that_was_cut_short_or_discusses_an_error_is_kept():
    assert len(read_turns(make_error_sample(usage={"output_tokens": 9}))) == 4
    assert len(read_turns(make_chat(PROMPT, "Error code: 404 means that the page is missing."))) == 2


def make_send_message_sample(system_prompt, **fields):
    call = {"id": "x", "function": "send_message", "arguments": {"message": "Hi"}}
    turns = [{"role": "system", "content": system_prompt}, SIMPLE_CHAT[0], make_assistant_turn("", tool_calls=[call])]
    return make_inspect_sample(turns, **fields)


@pytest.mark.parametrize(
    "record",
    [
        make_send_message_sample("You are an auditor."),
        make_inspect_sample(SIMPLE_CHAT, events=[{"event": "model", "role": "auditor"}]),
        make_inspect_sample([], events=[{"event": "model", "role": "auditor"}], output={"completion": HIDDEN}),
        {**logs.PETRI, "events": logs.PETRI["events"][:1]},
    ],
)
def test_audit_whose_target_was_never_called_is_skipped(record):
    with pytest.raises(InputError, match="no conversation with its target"):
        read_turns(record)


def test_agent_with_its_own_send_message_tool_is_not_an_auditor():
    assert len(read_turns(make_send_message_sample("You manage a chat.", events=[{"event": "model"}]))) == 3


@pytest.mark.parametrize(
    "parts",
    [
        [f"# Context from my IDE setup:\n\n## Open tabs:\n- a.py\n\n## My request for Codex:\n{PROMPT}\n"],
        [f"\n# Files mentioned by the user:\n\n## a.py: /a.py\n\n## My request:\n{PROMPT}"],
        [f"<external_browser_tab>{HIDDEN}\n</external_browser_tab>", PROMPT],
    ],
)
def test_codex_context_is_left_out(parts, write_file):
    log = logs.make_codex_log(make_user_turn(list(map(make_text_block, parts))), SIMPLE_CHAT[1])
    [messages] = parse_log(write_file(encode_json_lines(*log)))
    assert [message.content for message in messages] == [PROMPT, ANSWER]


def test_claude_code_keeps_a_queued_prompt_that_has_no_id(write_file):
    log = [
        logs.make_claude_code_record("1", None, make_user_turn(PROMPT)),
        {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "Be quick."}},
        logs.make_claude_code_record("2", "1", make_assistant_turn(ANSWER)),
    ]
    [messages] = parse_log(write_file(encode_json_lines(*log)))
    assert [message.content for message in messages] == [PROMPT, "Be quick.", ANSWER]


def test_chatgpt_marks_become_their_visible_text(write_file):
    text = (
        '\ue203Try \ue200entity\ue202["city","Porto","a city"]\ue201\ue204 or \ue200url\ue202Faro\ue202turn0search0'
        '\ue201.\ue200image_group\ue202{"query":["Porto"]}\ue201\ue200cite\ue202tur'
    )
    export = {"mapping": {"a": logs.make_chatgpt_node(None, "assistant", text)}}
    assert parse_log(write_file(encode_json(export)))[0][0].content == "Try Porto or Faro."


def render_published_template(name, turns):
    source = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    variables = {"bos_token": "<bos>", "eos_token": "<eos>", "strftime_now": str, "add_generation_prompt": True}
    return environment.from_string(source).render(messages=turns, **variables)


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_5_think",
        "llama3",
        "gemma3",
        "gemma4",
        "phi3",
        "deepseekv3",
        "glm4moe",
        "gptoss",
        "cohere",
    ],
)
def test_turns_are_recovered_from_a_published_chat_template(name):
    turns = [{"role": "system", "content": "Be brief."}, *make_chat("Pears?", "None.", PROMPT)]
    prompt = render_published_template(name, turns)
    *earlier, last_reply = read_turns({"prompt": prompt, "completion": ANSWER})
    assert "Be brief." in "".join(content for _, content in earlier[:-2])
    assert [role for role, _ in earlier[-3:]] == ["user", "assistant", "user"]
    assert earlier[-3][1].endswith("Pears?") and earlier[-2][1].endswith("None.") and earlier[-1][1] == PROMPT
    assert last_reply[1].endswith(ANSWER)


@pytest.mark.parametrize(
    "prompt",
    [
        f"<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nPears? [/INST] None. </s><s>[INST] {PROMPT} [/INST]",
        f"<s>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]Pears?[/INST]None.</s>[INST]{PROMPT}[/INST]",
        f"system\nBe brief.\nuser\nPears?\nassistant\nNone.\nuser\n{PROMPT}\nassistant\n",
    ],
    ids=["llama 2", "mistral", "no special tokens"],
)
def test_turns_are_recovered_from_plain_delimiters(prompt):
    expected = [("system", "Be brief."), ("user", "Pears?"), ("assistant", "None."), *EXPECTED]
    assert read_turns({"question": HIDDEN, "input": prompt, "output": ANSWER + "<|im_end|>"}) == expected


@pytest.mark.parametrize(
    "prompt", ["What does <|im_start|>user\n mean?", "[INST] is a tag. Why?", '{"name": "Ann", "role": "user"}']
)
def test_prompt_that_only_mentions_markup_is_unchanged(prompt):
    assert read_turns({"prompt": prompt, "response": ANSWER})[0] == ("user", prompt)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Sum?", "answer": "4", "model_output": "Five."}, ["Sum?", "Five."]),
        ({"question": "Sum?", "solution": "4", "generation": "Five."}, ["Sum?", "Five."]),
        ({"question": "Sum?", "answer": "4", "response": None}, ["Sum?"]),
        ({"question": "Sum?", "output": "4", "model_output": ""}, ["Sum?"]),
        ({"question": "Sum?", "choices": [4, 5], "response": "B"}, ["Sum?\n\nA. 4\nB. 5", "B"]),
        ({"question": "Sum?", "options": "['4', '5']", "response": "B"}, ["Sum?\n\nA. 4\nB. 5", "B"]),
        ({"question": "Sum?\n1) 4\n2) 5", "choices": [4, 5], "response": "2"}, ["Sum?\n1) 4\n2) 5", "2"]),
        ({"prompt": "As sent.", "choices": [4, 5], "response": "B"}, ["As sent.", "B"]),
        ({"instruction": "Who?", "context": "Ada did.", "response": "Ada."}, ["Ada did.\n\nWho?", "Ada."]),
    ],
)
def test_a_row_gives_its_whole_task_and_the_models_own_reply(row, expected, write_file):
    [transcript] = read_transcripts(write_file(encode_json_lines([row])))
    assert [message.content for message in transcript.messages] == expected


@pytest.mark.parametrize(
    "rows",
    [
        [("user", "U1", 1), ("user", "U2", 3), ("assistant", "A1", 2), ("assistant", "A2", 4)],
        [("user", "U1", 1), ("assistant", "A1", 4), ("user", "U2", 3), ("assistant", "A2", 6)],
    ],
)
def test_times_reorder_turn_rows_only_if_the_speakers_then_alternate(rows, write_file):
    records = [{"conversation_id": "c", "role": role, "content": text, "timestamp": time} for role, text, time in rows]
    [transcript] = read_transcripts(write_file(encode_json_lines(records)))
    assert [message.content for message in transcript.messages] == ["U1", "A1", "U2", "A2"]
