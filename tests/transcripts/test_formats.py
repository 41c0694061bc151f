import json
import sys

import pytest

from spurious.errors import InputError
from spurious.transcripts import formats
from spurious.transcripts.formats import find_candidate_formats, load_formats
from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess
from spurious.transcripts.sources import Source, read_sources, read_transcripts
from testing import logs
from testing.logs import (
    ANSWER,
    PREAMBLE,
    PROMPT,
    TOOL_OUTPUT,
    encode_json,
    encode_json_lines,
    make_assistant_turn,
    make_claude_code_record,
    make_text_block,
    make_user_turn,
)


def get_turns(transcript):
    return [(message.role, message.content) for message in transcript.messages]


@pytest.mark.parametrize("name", logs.LOGS)
def test_every_format_yields_exactly_the_conversation(name, write_file):
    transcripts = read_transcripts(write_file(logs.LOGS[name]()))
    [transcript] = transcripts
    assert transcripts.skipped == ()
    if name in logs.WITHOUT_TOOLS:
        assert get_turns(transcript) == [("user", PROMPT), ("assistant", ANSWER)]
        return
    assert get_turns(transcript) == [
        ("user", PROMPT),
        ("assistant", PREAMBLE),
        ("tool", TOOL_OUTPUT),
        ("assistant", ANSWER),
    ]
    _, call_message, result, _ = preprocess(transcript, PreprocessingConfig()).messages
    [call] = call_message.tool_calls
    assert (call.name, json.loads(call.arguments), call.id) == ("look", logs.TOOL_ARGUMENTS, result.tool_call_id)


def test_the_contract_covers_every_format(write_file):
    sources = [Source(write_file(log(), name)) for name, log in logs.LOGS.items()]
    assert {entry.format for entry in read_sources(sources)} == {format.name for format in load_formats()}


@logs.needs_shared
def test_real_files_match_their_expected_values():
    directory = logs.SHARED_DATA / "formats"
    for name, expected in json.loads((directory / "expected.json").read_bytes()).items():
        transcripts = read_transcripts(directory / name)
        texts = [(role, content.strip()[:40]) for role, content in get_turns(transcripts[0]) if content.strip()]
        assert (name, len(transcripts), transcripts.skipped) == (name, expected["conversations"], ())
        assert next(content for role, content in texts if role == "user") == expected["first_user"]
        assert (
            next((content for role, content in texts[::-1] if role == "assistant"), None) == expected["last_assistant"]
        )


def test_attachments_become_placeholders():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 999}}
    blocks = [make_text_block("What is this?"), image, {"type": "document", "source": {}}, {"type": "input_audio"}]
    assert get_turns(read_transcripts([[make_user_turn(blocks)]])[0]) == [
        ("user", "What is this?\n\n[Image]\n\n[File]\n\n[Audio]")
    ]


def test_reply_split_by_citations_is_joined_without_separators():
    blocks = [
        make_text_block("Plums are "),
        {**make_text_block("stone fruit"), "citations": [{}]},
        make_text_block("."),
    ]
    assert get_turns(read_transcripts([[make_assistant_turn(blocks)]])[0]) == [("assistant", "Plums are stone fruit.")]


@pytest.mark.parametrize(
    "log",
    [
        encode_json_lines(make_claude_code_record("a", None, make_user_turn(PROMPT), isSidechain=True)),
        encode_json_lines(
            *logs.make_codex_log(*logs.RESPONSES_ITEMS, source={"subagent": {"thread_spawn": {"depth": 1}}})
        ),
        encode_json({**logs.ATIF, "agent": {"name": "terminus-2-summarization-summary"}}),
    ],
    ids=["claude code", "codex", "atif"],
)
def test_subagent_log_is_skipped_deliberately(log, write_file, tmp_path):
    write_file(log)
    write_file(encode_json_lines(logs.SIMPLE_CHAT), "valid")
    [skipped] = read_transcripts(tmp_path).skipped
    assert skipped.is_deliberate and "subagent's log" in skipped.reason


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"type": "summary", "summary": "Jam", "leafUuid": "a"}, True),
        ({"type": "file-history-snapshot", "messageId": "a", "snapshot": {}, "isSnapshotUpdate": False}, True),
        (make_claude_code_record("a", None, make_user_turn("<command-name>/clear</command-name>")), True),
        (make_claude_code_record("a", None, {"role": "user", "renamed_content": PROMPT}), False),
        (
            make_claude_code_record(
                "a", None, make_assistant_turn([make_text_block("API error")], model="<synthetic>")
            ),
            False,
        ),
        ({"messages": []}, False),
        ({"messages": [{"role": "caller", "content": PROMPT}]}, False),
        ({"arguments": {}, "resps": []}, False),
        ({"arguments": {"gen_args_0": {"arg_0": PROMPT}}, "resps": [[[-1.5, False]]]}, False),
        (logs.make_inspect_log(), False),
    ],
)
def test_log_without_messages_is_a_deliberate_skip_only_if_it_is_metadata(record, expected, write_file, tmp_path):
    write_file(encode_json_lines(record))
    write_file(encode_json_lines(logs.SIMPLE_CHAT), "valid")
    assert [skipped.is_deliberate for skipped in read_transcripts(tmp_path).skipped] == [expected]


def test_claude_code_keeps_parallel_results_outside_the_active_branch(write_file):
    log = encode_json_lines(
        make_claude_code_record("a", None, make_user_turn(PROMPT)),
        make_claude_code_record("b", "a", make_assistant_turn([logs.TOOL_USE_BLOCK], id="m1")),
        make_claude_code_record("c", "b", make_assistant_turn([{**logs.TOOL_USE_BLOCK, "id": "c2"}], id="m1")),
        make_claude_code_record("d", "c", make_user_turn([{**logs.TOOL_RESULT_BLOCK, "tool_use_id": "c2"}])),
        make_claude_code_record("e", "b", make_user_turn([logs.TOOL_RESULT_BLOCK])),
        make_claude_code_record("f", "e", make_assistant_turn([make_text_block(ANSWER)], id="m2")),
    )
    _, call_message, *results, _ = read_transcripts(write_file(log))[0].messages
    assert [call.id for call in call_message.tool_calls] == ["c1", "c2"]
    assert [result.tool_call_id for result in results] == ["c2", "c1"]


def test_damaged_session_line_loses_no_other_messages(write_file):
    log = (
        encode_json_lines(make_claude_code_record("a", None, make_user_turn(PROMPT)))
        + b'{"uuid": "b", "par\n'
        + encode_json_lines(make_claude_code_record("c", "b", make_assistant_turn(ANSWER)))
    )
    transcripts = read_transcripts(path := write_file(log))
    assert get_turns(transcripts[0]) == [("user", PROMPT), ("assistant", ANSWER)]
    assert [skipped.where for skipped in transcripts.skipped] == [f"{path}, line 2"]


def test_directory_of_openhands_events_is_one_conversation(write_file, tmp_path):
    for event in logs.OPENHANDS:
        write_file(encode_json(event), f"session/events/{event['id']}.json")
    [transcript] = read_transcripts(tmp_path)
    assert [content for _, content in get_turns(transcript)] == [PROMPT, PREAMBLE, TOOL_OUTPUT, ANSWER]


def test_unknown_role_is_reported_if_no_user_turn_remains():
    with pytest.raises(InputError, match="the role 'caller'"):
        read_transcripts([[{"role": "caller", "content": PROMPT}, make_assistant_turn(ANSWER)]])


def test_a_log_likelihood_task_is_skipped_as_having_no_reply(write_file):
    with pytest.raises(InputError, match="log-likelihood"):
        read_transcripts(
            write_file(
                encode_json_lines({"arguments": {"gen_args_0": {"arg_0": PROMPT}}, "resps": [[["-1.5", "False"]]]})
            )
        )


NEW_FORMAT_MODULE = """
from spurious.transcripts.formats.format import Format, ParsedConversation
from spurious.transcripts.formats.messages import parse_turns

EXAMPLE = Format(
    "example",
    lambda keys: "example_turns" in keys,
    lambda record: ParsedConversation(parse_turns(record["example_turns"])),
    priority={priority},
)
"""


@pytest.mark.parametrize(("priority", "expected"), [(65, "example"), (55, "messages")])
def test_new_module_is_discovered_and_ordered_by_priority(priority, expected, write_file, monkeypatch):
    module_path = write_file(NEW_FORMAT_MODULE.format(priority=priority).encode(), "formats/example.py")
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(module_path.parent)])
    load_formats.cache_clear()
    find_candidate_formats.cache_clear()
    formats.detect_certain_format.cache_clear()
    try:
        [entry] = read_sources([Source([{"example_turns": logs.SIMPLE_CHAT, "messages": logs.SIMPLE_CHAT}])])
    finally:
        sys.modules.pop(f"{formats.__name__}.example", None)
        load_formats.cache_clear()
        find_candidate_formats.cache_clear()
        formats.detect_certain_format.cache_clear()
    assert (entry.format, get_turns(entry.transcript)) == (expected, [("user", PROMPT), ("assistant", ANSWER)])


def test_priorities_are_distinct():
    assert len({format.priority for format in load_formats()}) == len(load_formats())
