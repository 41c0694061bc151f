from compression import zstd

import pytest

from spurious.errors import InputError
from spurious.transcripts.sources import read_transcripts
from testing import logs
from testing.logs import HIDDEN, encode_json_lines, make_assistant_turn, make_chat, make_pi_entry, make_user_turn


def get_texts(transcripts):
    return [[message.content for message in transcript.messages] for transcript in transcripts]


def make_gemini_turns(*texts):
    return [
        {"id": text, "type": "gemini" if index % 2 else "user", "content": text} for index, text in enumerate(texts)
    ]


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        ({"$rewindTo": "c"}, "ab"),
        ({"id": "b", "type": "gemini", "content": "x"}, "axcd"),
        ({"$patch": {"updates": [{"id": "a", "content": "x"}], "removeIds": ["d"]}}, "xbc"),
        ({"$patch": {"orderIds": ["a", "b"]}}, "cdab"),
        ({"$set": {"messages": make_gemini_turns(*"xy")}}, "xy"),
        ({"id": "e", "type": "user", "content": "/quit"}, "abcd"),
    ],
)
def test_gemini_cli_updates_are_replayed(update, expected, write_file):
    log = encode_json_lines(logs.GEMINI_CLI_HEADER, *make_gemini_turns(*"abcd"), update)
    assert get_texts(read_transcripts(write_file(log))) == [list(expected)]


def test_pi_version_1_is_linear_and_its_system_prompt_is_replayed(write_file):
    turns = [
        {"role": "system", "content": "", "sections": {"role": "Cook.", "tools": HIDDEN}},
        make_user_turn(f'<skill name="jam" location="/jam">\n{HIDDEN}\n</skill>\n\nplum'),
        {"role": "system", "content": "", "sections": {"tools": None}},
        make_assistant_turn("Done."),
    ]
    log = encode_json_lines(logs.PI[0], *({"type": "message", "message": turn} for turn in turns))
    assert get_texts(read_transcripts(write_file(log))) == [["Cook.", "/skill:jam plum", "Done."]]


@pytest.mark.parametrize(
    "records",
    [
        [logs.GEMINI_CLI_HEADER, *logs.GEMINI_CLI, {"id": "9", "type": "aside", "speech": "a"}],
        [logs.GEMINI_CLI_HEADER, *logs.GEMINI_CLI, {"speech": "a"}],
        [*logs.PI, make_pi_entry("g", "f", {"role": "narrator", "speech": "a"})],
        [*logs.CURSOR, {"type": "aside", "speech": "a"}],
        [{"info": {"id": "ses_1"}, "messages": [{"type": "aside", "speech": "a"}]}],
        [{"info": {}, "messages": [{"info": {"role": "user"}, "parts": [{"type": "aside", "speech": "a"}]}]}],
    ],
)
def test_unknown_record_is_refused_with_its_keys(records, write_file):
    with pytest.raises(InputError, match="'speech'"):
        read_transcripts(write_file(encode_json_lines(*records)))


@pytest.mark.parametrize(
    ("name", "records"),
    [
        ("gemini", [{**logs.GEMINI_CLI_HEADER, "kind": "subagent"}, *logs.GEMINI_CLI]),
        ("opencode", [{"info": {"id": "ses_2", "parentID": "ses_1"}, "messages": logs.OPENCODE}]),
        ("subagents/cursor", logs.CURSOR),
    ],
)
def test_subagent_log_is_skipped(name, records, write_file):
    with pytest.raises(InputError, match="subagent's log"):
        read_transcripts(write_file(encode_json_lines(*records), name))


@pytest.mark.parametrize(
    "name", ["gemini cli", "gemini contents", "opencode", "pi", "opentelemetry", "responses calls"]
)
def test_reasoning_is_kept_apart_from_the_reply(name, write_file):
    [transcript] = read_transcripts(write_file(logs.LOGS[name]()))
    assert sum(HIDDEN in message.reasoning for message in transcript.messages) == 1


def test_codex_instructions_are_read_beside_their_provenance(write_file):
    header = {"type": "session_meta", "payload": {"base_instructions": {"text": "s", "provenance": {"type": "model"}}}}
    log = encode_json_lines(header, *logs.make_codex_log(*make_chat(*"ab"))[1:])
    assert get_texts(read_transcripts(write_file(log))) == [list("sab")]


@pytest.fixture
def write_rollout(write_file):
    def write(day, ids, texts, base=None, directory="sessions", suffix=""):
        history_base = base and {"thread_id": base[0], "end_ordinal_exclusive": base[1]}
        metadata = {"id": ids.partition("_")[0], "history_mode": "paginated", "history_base": history_base}
        records = [{"type": "session_meta", "payload": metadata}, *logs.make_codex_log(*make_chat(*texts))[1:]]
        numbered = enumerate(records, base[1] if base else 0)
        data = encode_json_lines(*({"ordinal": ordinal, **record} for ordinal, record in numbered))
        name = f"{directory}/{day}/rollout-2026-01-0{day}T00-00-00-{ids}.jsonl{suffix}"
        return write_file(zstd.compress(data) if suffix else data, name)

    return write


def test_reverted_codex_thread_is_one_conversation_without_the_reverted_turns(write_rollout, tmp_path):
    original = write_rollout(1, "t", "abXY")
    write_rollout(2, "t_r1", "cdXY", base=("t", 3), suffix=".zst")
    latest = write_rollout(3, "t_r2", "ef", base=("r1", 6))
    transcripts = read_transcripts(tmp_path / "sessions")
    assert get_texts(transcripts) == get_texts(read_transcripts(latest)) == [list("abcdef")]
    assert [skipped.is_deliberate for skipped in transcripts.skipped] == [True, True]
    assert get_texts(read_transcripts(original)) == [list("abXY")]


def test_forked_codex_thread_inherits_from_a_parent_that_stays(write_rollout, tmp_path):
    write_rollout(1, "t", "abcd", directory="archived_sessions")
    write_rollout(2, "fork", "ef", base=("t", 3))
    assert get_texts(read_transcripts(tmp_path)) == [list("abcd"), list("abef")]


@pytest.mark.parametrize("base_id", ["missing", "r"])
def test_codex_rollout_without_its_base_is_refused(base_id, write_rollout):
    with pytest.raises(InputError, match="continues another that is not found"):
        read_transcripts(write_rollout(1, "t_r", "ab", base=(base_id, 3)))
