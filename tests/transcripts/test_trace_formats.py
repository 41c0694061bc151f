import asyncio
import json
import random
import sys
import tracemalloc
from functools import partial

import pytest

from spurious.errors import InputError
from spurious.transcripts import call_store, traces
from spurious.transcripts.formats.messages import parse_common_turn, parse_turns
from spurious.transcripts.sampling import rank_source
from spurious.transcripts.sources import Source, read_sources, read_transcripts
from testing import logs
from testing.logs import (
    encode_json_lines,
    make_assistant_turn,
    make_chat,
    make_langfuse_generation,
    make_litellm_payload,
    make_otlp_spans,
    make_promptfoo_result,
    make_user_turn,
)

SYSTEM = {"role": "system", "content": "s"}


def get_texts(transcripts):
    return [[message.content for message in transcript.messages] for transcript in transcripts]


def make_payload(texts, **fields):
    *request, reply = make_chat(*texts)
    return make_litellm_payload(request, reply) | fields


@pytest.mark.parametrize("seed", range(10))
def test_calls_in_any_order_and_files_give_the_conversations_that_none_extends(seed, write_file, tmp_path):
    rng = random.Random(seed)
    calls = {"".join(rng.choices("ab", k=rng.choice([2, 4, 6]))) for _ in range(12)}
    for index, texts in enumerate(rng.sample(sorted(calls), len(calls))):
        write_file(encode_json_lines(make_payload(texts)), f"{index}.json")
    expected = [list(call) for call in calls if not any(other.startswith(call) for other in calls - {call})]
    assert sorted(get_texts(read_transcripts(tmp_path))) == sorted(expected)


def generate_call(rng, number):
    """A call from a small vocabulary, so that many share turns, sessions and traces."""
    turns = make_chat(*rng.choices("ab", k=rng.choice([2, 4, 6])))
    if rng.random() < 0.3:
        function = {"name": rng.choice("fg"), "arguments": "{}"}
        call_turn = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": function}]}
        turns[1:3] = [call_turn, {"role": rng.choice(["tool", "f"]), "content": rng.choice("xy")}][: len(turns) - 1]
    *request, reply = turns
    if rng.random() < 0.3:
        part = {"type": rng.choice([*5 * ["text"], "unknown"]), "text": request[-1]["content"], "cache_control": {}}
        request[-1] = request[-1] | {"content": [part]}
    request[:0] = rng.choice([[], [SYSTEM], [SYSTEM | {"content": "t"}]])
    if rng.random() < 0.2:
        previous_id = rng.choice([None, f"r{rng.randrange(20)}"])
        response = {"object": "response", "id": f"r{number}", "output": [reply], "previous_response_id": previous_id}
        return {"request": {"input": request}, "response": response}
    call = make_langfuse_generation(request, reply, rng.choice(["t1", "t2", f"u{number}"]))
    return call | {"id": str(number), "sessionId": rng.choice([None, None, "s1"])}


@pytest.mark.parametrize("seed", range(40))
def test_merging_in_memory_agrees_with_merging_on_disk(seed, monkeypatch):
    rng = random.Random(seed)
    calls = [generate_call(rng, number) for number in range(20)]
    in_memory = read_transcripts(calls)
    monkeypatch.setattr(traces, "MAX_OPEN_CONVERSATIONS", 0)
    assert in_memory == read_transcripts(calls)


@pytest.mark.parametrize("seed", range(5))
def test_common_turns_parse_as_they_do_without_the_fast_path(seed):
    rng, fast_count = random.Random(seed), 0
    functions = [{"name": "f", "arguments": "{}"}, {"name": 5, "arguments": ""}, {"name": "f", "arguments": {"a": 1}}]
    calls = [{"id": call_id, "type": "function", "function": f} for call_id in ("1", "", 2) for f in functions]
    for _ in range(400):
        optional = {
            "tool_calls": [None, [], rng.sample(calls, 2), calls[0]],
            "tool_call_id": ["1", "", 3],
            "name": ["n"],
            **{key: [None, "", "x", True] for key in ("refusal", "reasoning_content", "text", "error")},
        }
        turn = {"role": rng.choice(["user", "assistant", "system", "tool"]), "content": rng.choice(["a", "", None])}
        turn |= {key: rng.choice(optional[key]) for key in rng.sample(sorted(optional), rng.randrange(4))}
        if message := parse_common_turn(turn):
            fast_count += 1
            if isinstance(turn.get("tool_calls"), list):
                turn["tool_calls"] = [call | {"index": 0} for call in turn["tool_calls"]]
            assert parse_turns([turn | {"index": 1}]) == [message], turn
    assert fast_count > 50


def test_trace_gives_the_same_sample_as_its_conversations():
    chats = [[SYSTEM, *make_chat(f"q{index}", "a", "b", "c")] for index in range(60)]
    calls = [make_litellm_payload(chat[:length], chat[length]) for chat in chats for length in (2, 4)]
    from_calls, from_chats = (rank_source(Source(data, "real", "name"), 0, 5) for data in (calls, chats))
    assert from_calls.ranks == from_chats.ranks and len(from_calls.ranks) == 60


def test_call_that_cannot_be_stored_is_the_one_that_is_skipped():
    calls = [make_payload("ab"), make_payload("cd", model=lambda: None), make_payload("ef")]
    transcripts = read_transcripts(calls)
    assert get_texts(transcripts) == [list("ab"), list("ef")]
    assert [skip.where for skip in transcripts.skipped] == ["list, item 2"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_is_an_error_that_names_the_remedy(monkeypatch):
    monkeypatch.setattr(call_store, "TemporaryFile", partial(open, "/dev/full", "wb"))
    with pytest.raises(InputError, match=r"No space left.*TMPDIR"):
        read_transcripts([make_payload("ab")])


def test_call_is_merged_although_its_system_prompt_and_reasoning_are_not_repeated():
    first = make_litellm_payload(
        [{**SYSTEM, "content": "10:00"}, make_user_turn("a")], make_assistant_turn("<think>x</think>b")
    )
    second = make_litellm_payload([SYSTEM, *make_chat(*"abc")], make_assistant_turn("d"))
    assert get_texts(read_transcripts([first, second])) == [list("sabcd")]


@pytest.mark.parametrize(("second_session", "expected"), [("1", ["xbcd"]), ("2", ["ab", "xbcd"])])
def test_call_with_an_edited_history_replaces_an_earlier_one_only_in_its_session(second_session, expected):
    def expand_reply(texts):
        return [text * 80 if text == "b" else text for text in texts]

    calls = [
        make_payload(expand_reply(texts), session_id=key) for texts, key in (("ab", "1"), ("xbcd", second_session))
    ]
    assert get_texts(read_transcripts(calls)) == list(map(expand_reply, expected))


def test_sliding_window_that_ends_in_an_earlier_short_reply_keeps_its_last_call():
    calls = [make_payload(texts, session_id="1") for texts in ("ax", "axby", "bycx")]
    assert get_texts(read_transcripts(calls)) == [list("bycx")]


def test_conversations_of_one_trace_that_end_alike_are_all_kept():
    calls = [make_langfuse_generation(make_chat(*texts), "y") for texts in ("abq", "cdq", "efghq")]
    assert len(read_transcripts(calls)) == 3


@pytest.mark.parametrize(("arguments", "expected_count"), [('{"b":2,"a":1}', 1), ('{"a": 1, "b": 3}', 2)])
def test_call_is_repeated_only_by_a_tool_call_with_equal_arguments(arguments, expected_count):
    def make_reply(text):
        return make_assistant_turn(None, tool_calls=[{"id": "1", "function": {"name": "f", "arguments": text}}])

    history = [make_user_turn("a"), make_reply(arguments), {"role": "tool", "content": "r"}]
    calls = [
        make_litellm_payload(history[:1], make_reply('{"a": 1, "b": 2}')),
        make_litellm_payload(history, make_assistant_turn("b")),
    ]
    assert len(read_transcripts(calls)) == expected_count


@pytest.mark.parametrize(("sent", "returned"), [("c", "abcd"), ("abc", "abcd"), ("abc", "cd")])
def test_response_that_repeats_turns_gives_each_once(sent, returned):
    call = make_langfuse_generation({"messages": make_chat(*sent)}, {"messages": make_chat(*returned)})
    assert get_texts(read_transcripts([call])) == [list("abcd")]


def test_langgraph_pairs_and_claude_codes_reminders():
    inputs = {"messages": [["user", "<system-reminder>x</system-reminder>a"]]}
    run = {"run_type": "chain", "inputs": inputs, "outputs": {"messages": [make_assistant_turn("b")]}}
    assert get_texts(read_transcripts([run])) == [list("ab")]


def test_reply_that_recurs_in_a_session_loses_no_conversation():
    calls = [make_payload("axbycx"[:length], session_id="1") for length in (2, 4, 6)]
    assert get_texts(read_transcripts(calls)) == [list("axbycx")]


def test_equal_calls_are_one_only_within_a_trace():
    calls = [make_langfuse_generation([make_user_turn("a")], "b", trace_id) for trace_id in "112"]
    assert get_texts(read_transcripts(calls)) == [list("ab")] * 2


@pytest.mark.parametrize("step", [1, -1])
def test_nested_spans_of_one_call_give_the_fullest(step):
    calls = [make_langfuse_generation("c", "d"), make_langfuse_generation([SYSTEM, *make_chat(*"abc")], "d")]
    assert get_texts(read_transcripts(calls[::step])) == [list("sabcd")]


def test_memory_does_not_grow_with_the_number_of_calls(write_file):
    def measure_peak(call_count):
        calls = (make_payload([f"{index}" + "a" * 5000, "b"]) for index in range(call_count))
        path = write_file(encode_json_lines(*calls))
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_sources([Source(path)], mask=False)) == call_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak(1)
    assert measure_peak(400) < 2 * measure_peak(40)


@pytest.mark.parametrize(
    "attributes",
    [
        {
            **logs.make_gen_ai_attributes([make_user_turn("a")], make_assistant_turn("b")),
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "s"}]),
        },
        {
            "gen_ai.prompt.10.content": "a",
            "gen_ai.prompt.9.role": "system",
            "gen_ai.prompt.9.content": "s",
            "gen_ai.completion.0.content": "b",
        },
        {
            "llm.input_messages.0.message.role": "system",
            "llm.input_messages.0.message.content": "s",
            "llm.input_messages.1.message.contents.0.message_content.type": "text",
            "llm.input_messages.1.message.contents.0.message_content.text": "a",
            "llm.output_messages.0.message.content": "b",
        },
        {
            "gen_ai.prompt.0.role": "system",
            "gen_ai.prompt.0.content": "s",
            "gen_ai.prompt.1.content": json.dumps([{"type": "text", "text": "a"}]),
            "gen_ai.completion.0.role": "thinking",
            "gen_ai.completion.0.content": "x",
            "gen_ai.completion.1.content": "b",
        },
        {"ai.prompt.messages": json.dumps([SYSTEM, make_user_turn("a")]), "ai.response.text": "b"},
        {
            "gcp.vertex.agent.llm_request": json.dumps(
                {"config": {"system_instruction": "s"}, "contents": [{"parts": [{"text": "a"}]}]}
            ),
            "gcp.vertex.agent.llm_response": json.dumps({"content": {"role": "model", "parts": [{"text": "b"}]}}),
        },
    ],
    ids=["gen_ai", "openllmetry", "openinference", "blocks", "vercel", "adk"],
)
def test_span_conventions_give_the_same_turns_in_each_encoding(attributes):
    tags = [{"key": key, "value": value} for key, value in attributes.items()]
    records = [
        make_otlp_spans({"http.method": "POST"}, attributes),
        {"name": "chat", "context": {"span_id": "s"}, "attributes": attributes},
        {"data": [{"traceID": "u", "spans": [{"spanID": "s", "tags": tags}]}]},
    ]
    assert get_texts(read_transcripts(records)) == [list("sab")] * 3


def test_message_events_are_joined_across_batches():
    def make_batch(name, body):
        record = {"spanId": "s", "eventName": name, "body": logs.encode_otlp_value(body)}
        return {"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]}

    batches = [
        make_batch("gen_ai.user.message", {"content": "a"}),
        make_batch("gen_ai.choice", {"message": {"content": "b"}}),
    ]
    assert get_texts(read_transcripts(batches)) == [list("ab")]


def test_langfuse_csv_is_decoded_and_a_reply_in_json_stays_text(write_file):
    header, reply = ["id", "name", "type", "traceId", "input", "output"], '{"jars": 4}'
    request = json.dumps(
        {"messages": [make_user_turn("a"), {"role": "tool", "content": {"function": {"parameters": {}}}}]}
    )
    table = logs.encode_csv(header, ["1", "n", "SPAN", "t", "x", "y"], ["2", "n", "GENERATION", "t", request, reply])
    assert get_texts(read_transcripts(write_file(table))) == [["a", reply]]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (make_otlp_spans({"gen_ai.operation.name": "chat"}), "content capture"),
        (make_otlp_spans({"http.method": "POST"}), "no model call"),
        (make_otlp_spans({"gen_ai.input.messages": '[{"role": "user", "content": "trunc'}), "not valid JSON"),
        (make_langfuse_generation('{"shelf": "top"}', "b"), "'shelf'"),
        (make_langfuse_generation("a", {"jars": 4}), "'jars'"),
        (make_langfuse_generation("system: s\nuser: a", "b"), "logged as one text"),
        (make_payload(["redacted-by-litellm"] * 2), "redacted"),
        (
            make_payload("ab", messages={}, proxy_server_request={"messages": make_chat("redacted-by-litellm")}),
            "redacted",
        ),
        (logs.make_responses_call("a", [], "r2", "r1"), "not in the source"),
        (logs.make_responses_call("a", [], "r1", "r1"), "not in the source"),
        (make_promptfoo_result("a", None, error="rate limit"), "no output"),
        (make_promptfoo_result("a", {"jars": 4}), "'jars'"),
    ],
)
def test_call_without_known_messages_is_refused_with_the_cause(record, expected):
    with pytest.raises(InputError, match=expected):
        read_transcripts([record])


@pytest.mark.parametrize(
    "result",
    [
        make_promptfoo_result(json.dumps([SYSTEM, make_user_turn("a")]), "b"),
        make_promptfoo_result("- role: system\n  content: s\n- role: user\n  content: a", "b"),
        make_promptfoo_result("x", "b", prompt=[SYSTEM, make_user_turn("a")]),
        make_promptfoo_result("x", "User: a", metadata={"messages": [SYSTEM, *make_chat(*"ab")]}),
    ],
)
def test_promptfoo_result_has_the_messages_that_were_sent(result):
    assert get_texts(read_transcripts([result])) == [list("sab")]


@pytest.mark.parametrize("record", [{"role": "user", "message": "a"}, {"info": {}, "messages": make_chat("a")}])
def test_generic_record_with_a_producers_keys_keeps_its_format(record):
    assert [entry.format for entry in read_sources([Source([record])])] == ["messages"]


@pytest.mark.parametrize(
    "fields", [{"context": {"c": 1}, "attributes": {}}, {"trace_id": "t", "type": "math"}, {"data": 1}]
)
def test_table_row_with_a_traces_column_names_is_not_a_span(fields):
    assert get_texts(read_transcripts([{"input": "a", "output": "b", **fields}])) == [list("ab")]


@pytest.mark.slow
def test_scout_transcripts_are_a_source_in_each_form(tmp_path):
    import inspect_scout as scout

    transcript = scout.Transcript(transcript_id="jam", task_id="7", messages=logs.INSPECT, metadata={"step": 3})

    async def import_transcripts():
        yield transcript

    async def write_database():
        async with scout.transcripts_db(str(tmp_path)) as database:
            await database.insert([transcript])

    asyncio.run(write_database())
    for data in (tmp_path, [transcript], import_transcripts(), scout.transcripts_from(str(tmp_path))):
        transcripts = read_transcripts(data)
        assert get_texts(transcripts) == [[logs.PROMPT, logs.PREAMBLE, logs.TOOL_OUTPUT, logs.ANSWER]]
        assert (transcripts[0].id, transcripts[0].fields["step"]) == ("jam", 3)
        assert all(skipped.is_deliberate for skipped in transcripts.skipped)
