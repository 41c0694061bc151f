import bz2
import gzip
import io
import json
import lzma
import os
import tracemalloc
import zipfile
from compression import zstd
from pathlib import Path

import pytest

from spurious.errors import InputError
from spurious.transcripts import limits, parsers, sessions
from spurious.transcripts.files import read_path
from spurious.transcripts.sources import read_transcripts
from testing.logs import (
    ANSWER,
    PROMPT,
    SIMPLE_CHAT,
    encode_csv,
    encode_json,
    encode_json_lines,
    encode_parquet,
    encode_tar,
    encode_xlsx,
    encode_zip,
    make_chat,
)

ROWS = [{"messages": SIMPLE_CHAT}, {"messages": make_chat("And pear?", "None.")}]
TEXTS = [[PROMPT, ANSWER], ["And pear?", "None."]]
PAIRS = encode_csv(["prompt", "response"], *TEXTS)
BOM = b"\xef\xbb\xbf"


def get_texts(transcripts):
    return [[message.content for message in transcript.messages] for transcript in transcripts]


FILE_VARIANTS = {
    "byte order mark": BOM + encode_json_lines(*ROWS),
    "two files concatenated": BOM + encode_json_lines(ROWS[0]) + BOM + encode_json_lines(ROWS[1]),
    "crlf": encode_json_lines(*ROWS).replace(b"\n", b"\r\n"),
    "utf-16": encode_json_lines(*ROWS).decode().encode("utf-16"),
    "blank lines": b"\n \n" + encode_json_lines(*ROWS).replace(b"\n", b"\n\n"),
    "no last newline": encode_json_lines(*ROWS).rstrip(),
    "capitals": encode_json_lines(*ROWS)
    .replace(b"messages", b"Messages")
    .replace(b'"role": "user"', b'"Role": "USER"'),
    "array on one line": encode_json_lines(ROWS),
    "array with an item per line": b"[\n" + b",\n".join(encode_json_lines(*ROWS).splitlines()) + b"\n]",
    "indented objects": b"\n".join(map(encode_json, ROWS)),
    "a list per line": encode_json_lines(*(row["messages"] for row in ROWS)),
    "csv byte order mark and crlf": BOM + PAIRS.replace(b"\n", b"\r\n"),
    "csv semicolons": b"sep=;\n" + encode_csv(["Prompt ", "RESPONSE"], *TEXTS, delimiter=";"),
    "csv tabs in utf-16": encode_csv(["prompt", "response"], *TEXTS, delimiter="\t").decode().encode("utf-16"),
    "csv title": b"Conversations,\n\n" + PAIRS,
    "bzip2": bz2.compress(encode_json_lines(*ROWS)),
    "xz": lzma.compress(encode_json_lines(*ROWS)),
    "zstandard frames": b"".join(b"P*M\x18\1\0\0\0-" + zstd.compress(encode_json_lines(row)) for row in ROWS),
    "excel": encode_xlsx(["prompt", "response"], *TEXTS),
    "csv title in brackets": b"[Draft] pantry chats\n" + PAIRS,
    "csv blank rows": encode_csv(["prompt", "response"], ["", ""], TEXTS[0], [], TEXTS[1]),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_encoding_and_layout_variants_give_the_same_result(name, write_file):
    transcripts = read_transcripts(write_file(FILE_VARIANTS[name]))
    assert (get_texts(transcripts), transcripts.skipped) == (TEXTS, ())
    assert [transcript.id for transcript in transcripts] == ["log:1", "log:2"]


@pytest.mark.parametrize(
    ("invalid_line", "reason"),
    [
        (b'{"messages": [{"ro', "not valid JSON"),
        (b'{"note": 1}', "keys: 'note'"),
        (b'{"messages": 3}', "not a list"),
        (b'{"messages": [{"role": "user", "content": "caf\xe9"}]}', "not UTF-8"),
        (b'{"a": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested"),
    ],
    ids=["broken", "unknown", "wrong type", "latin-1", "deep"],
)
@pytest.mark.parametrize("index", [0, 1, 2])
def test_invalid_line_is_skipped_with_its_line_number(invalid_line, reason, index, write_file):
    rows = encode_json_lines(*ROWS).splitlines()
    rows.insert(index, invalid_line)
    transcripts = read_transcripts(path := write_file(b"\n".join(rows) + b"\n"))
    [skipped] = transcripts.skipped
    assert (get_texts(transcripts), skipped.where) == (TEXTS, f"{path}, line {index + 1}")
    assert reason in skipped.reason
    assert not skipped.is_deliberate


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_truncated_log_is_read_to_the_last_complete_line(compress, write_file):
    transcripts = read_transcripts(write_file(compress(encode_json_lines(*ROWS, ROWS[0]))[:-9]))
    assert get_texts(transcripts)[:2] == TEXTS
    assert len(transcripts.skipped) == 1


def test_truncated_array_keeps_complete_items(write_file):
    transcripts = read_transcripts(write_file(encode_json([*ROWS, ROWS[0]])[:-40]))
    assert get_texts(transcripts) == TEXTS
    assert "ends in mid-record" in transcripts.skipped[0].reason


@pytest.mark.parametrize("indent", [None, 1])
def test_lone_surrogate_and_nan_are_accepted(indent, write_file):
    row = json.dumps({"score": float("nan"), "messages": make_chat("Cut \ud83d", "Yes")}, indent=indent)
    assert get_texts(read_transcripts(write_file(row.encode()))) == [["Cut \ufffd", "Yes"]]


def test_directory_is_read_recursively_and_non_logs_are_skipped(write_file, tmp_path):
    write_file(encode_json_lines(ROWS[0]), "a/b/one.txt")
    write_file(gzip.compress(encode_json(ROWS[1])), "two.json.gz")
    write_file(encode_json_lines(*ROWS), ".git/hidden")
    non_logs = {
        "empty": b"",
        "notes.md": b"# Notes\n| role | content |\n",
        "photo": b"\x89PNG\xff\0",
        "truncated": b"PK\3\4",
    }
    for name, data in non_logs.items():
        write_file(data, name)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    transcripts = read_transcripts(tmp_path)
    assert get_texts(transcripts) == TEXTS
    assert [transcript.id for transcript in transcripts] == ["a/b/one.txt:1", "two.json.gz:1"]
    assert {skipped.where for skipped in transcripts.skipped} == {str(tmp_path / name) for name in [*non_logs, "pipe"]}


@pytest.mark.parametrize("is_archive", [False, True])
def test_only_files_that_are_not_logs_are_skipped_deliberately(is_archive, write_file, tmp_path):
    non_logs = {"README.md": b"# Notes", ".gitkeep": b"", "plot.png": b"\x89PNG\xff\0", "listing.json": b'{"a": 1}'}
    damaged_logs = {
        "empty.jsonl": b"",
        "overwritten.jsonl.1": b"Traceback",
        "columns.csv": b"left,right\nHi,Hello\n",
        "unknown.json": b'{"a": 1}',
        "truncated.txt": encode_json_lines(ROWS[0])[:-9],
        "archive": b"PK\3\4",
    }
    files = {"valid": encode_json_lines(*ROWS), **non_logs, **damaged_logs}
    for name, data in ({"all.zip": encode_zip(files)} if is_archive else files).items():
        write_file(data, name)
    actual = {
        Path(entry.where.partition(", ")[0]).name: entry.is_deliberate for entry in read_transcripts(tmp_path).skipped
    }
    assert actual == dict.fromkeys(non_logs, True) | dict.fromkeys(damaged_logs, False)


def test_broken_link_or_explicit_path_is_never_skipped_deliberately(write_file, tmp_path):
    [skipped] = read_path(str(write_file(b"# Notes", "README.md")))
    (tmp_path / "link").symlink_to("missing")
    os.mkfifo(tmp_path / "pipe")
    actual = {Path(entry.where).name: entry.is_deliberate for entry in read_path(str(tmp_path))}
    assert (skipped.is_deliberate, actual) == (False, {"README.md": True, "link": False, "pipe": True})


def test_csv_row_with_an_extra_delimiter_is_skipped(write_file):
    transcripts = read_transcripts(path := write_file(b"prompt,response\nHi,Hello\nWell, then,Goodbye\n"))
    assert get_texts(transcripts) == [["Hi", "Hello"]]
    assert (transcripts.skipped[0].where, transcripts.skipped[0].reason) == (
        f"{path}, line 3",
        "the row has 3 cells, and the header has 2",
    )


@pytest.mark.slow
def test_a_large_export_on_one_line_is_streamed(write_file):
    path = write_file(json.dumps([{"messages": make_chat(f"{index} " * 2000, "ok")} for index in range(3000)]).encode())
    tracemalloc.start()
    count = sum(1 for _ in read_path(str(path)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 3000
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize("chunk_size", [1, 7, 64])
def test_array_parsing_is_independent_of_chunk_size(chunk_size, write_file, monkeypatch):
    monkeypatch.setattr(parsers, "_CHUNK_SIZE", chunk_size)
    rows = [{"done": False, "score": -1.5e-3, **row} for row in ROWS * 20]
    assert get_texts(read_transcripts(write_file(json.dumps(rows, indent=1).encode()))) == TEXTS * 20


@pytest.mark.parametrize("encode", [lambda rows: encode_json_lines(*rows), encode_json], ids=["lines", "array"])
def test_record_over_the_size_limit_is_skipped(encode, write_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_SIZE", 2_000_000)
    transcripts = read_transcripts(write_file(encode([*ROWS, {"messages": make_chat("x" * 5_000_000, "ok")}])))
    assert (get_texts(transcripts), [skipped.reason for skipped in transcripts.skipped]) == (TEXTS, [limits.TOO_LARGE])


@pytest.mark.parametrize("compress", [gzip.compress, lambda data: encode_zip({"a": data})], ids=["gzip", "zip"])
def test_archive_over_the_expansion_limit_is_rejected(compress, write_file, monkeypatch):
    monkeypatch.setattr(limits, "MIN_EXPANSION_LIMIT", 1000)
    with pytest.raises(InputError, match="expands to more than 500 times"):
        read_transcripts(write_file(compress(b"0" * 5_000_000)))


def test_archive_over_the_depth_limit_is_rejected(write_file):
    data = encode_json_lines(*ROWS)
    for _ in range(10):
        data = gzip.compress(data)
    with pytest.raises(InputError, match="archives nested"):
        read_transcripts(write_file(data))


def test_damaged_item_loses_no_later_items_of_an_array(write_file):
    first, second = encode_json_lines(*ROWS).splitlines()
    transcripts = read_transcripts(write_file(b'[\n%s, {"messages": "caf\xe9"}, %s]' % (first, second)))
    assert (get_texts(transcripts), len(transcripts.skipped)) == (TEXTS, 1)


@pytest.mark.parametrize("compress", [bytes, lambda data: encode_zip({"rows": data})], ids=["file", "zip"])
def test_parquet_rows_are_numbered_across_batches(compress, write_file):
    transcripts = read_transcripts(write_file(compress(encode_parquet(ROWS * 100))))
    assert get_texts(transcripts) == TEXTS * 100
    assert [int(transcript.id.rpartition(":")[2]) for transcript in transcripts] == list(range(1, 201))


def test_parquet_over_the_expansion_limit_is_rejected(write_file, monkeypatch):
    from arro3.core import Array, DataType, Table
    from arro3.io import write_parquet

    monkeypatch.setattr(limits, "MIN_EXPANSION_LIMIT", 1000)
    column = Array(["x" * 2_000_000], DataType.string())
    table = Table.from_pydict({"prompt": column, "response": column})
    write_parquet(table, buffer := io.BytesIO(), compression="zstd(3)")
    with pytest.raises(InputError, match="expands to more than 500 times"):
        read_transcripts(write_file(buffer.getvalue()))


@pytest.mark.parametrize("compression", ["", "gz", "xz", "zst"])
def test_every_line_of_each_tar_member_is_read(compression, write_file):
    members = {"a.jsonl": encode_json_lines(*ROWS), "b/c.csv": PAIRS, "d.zip": encode_zip({"e": encode_json(ROWS)})}
    transcripts = read_transcripts(write_file(encode_tar(members, compression)))
    assert (get_texts(transcripts), transcripts.skipped) == (TEXTS * 3, ())
    assert transcripts[2].id == "log/b/c.csv:1"


@pytest.mark.parametrize("size", [1024, 1100, 2000], ids=["before a header", "in a header", "in a member"])
def test_truncated_tar_reports_an_unknown_loss(size, write_file):
    data = encode_tar({"a.jsonl": encode_json_lines(*ROWS), "b.jsonl": encode_json_lines(*ROWS * 9)})
    transcripts = read_transcripts(write_file(data[:size]))
    assert get_texts(transcripts) == TEXTS
    assert transcripts.skipped[0].has_unknown_count


def test_zip_member_with_several_zstandard_frames_is_read_whole(write_file, monkeypatch):
    class FrameCompressor:
        def compress(self, data):
            return b"".join(map(zstd.compress, data.splitlines(keepends=True)))

        def flush(self):
            return b""

    monkeypatch.setattr(zipfile, "_get_compressor", lambda *arguments: FrameCompressor())
    path = write_file(encode_zip({"a": encode_json_lines(*ROWS)}, zipfile.ZIP_ZSTANDARD))
    assert get_texts(read_transcripts(path)) == TEXTS


def test_excel_numbers_are_read_as_shown(write_file):
    [transcript] = read_transcripts(write_file(encode_xlsx(["prompt", "response", "reward"], ["6 * 7?", 42, 0.5])))
    assert (get_texts([transcript]), transcript.fields) == ([["6 * 7?", "42"]], {"reward": 0.5})


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lambda data: encode_tar({"a": data})])
@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "café"), ("shift_jis", "蛙です"), ("gbk", "青蛙很好")])
@pytest.mark.parametrize("template", ['{{"prompt": "{}", "response": "b"}}\n', "{},b\n"], ids=["json", "csv"])
def test_file_in_another_encoding_is_refused_whole(template, encoding, text, compress, write_file):
    lines = ["prompt,response\n"] * (template[1] != "{") + [template.format("a" * 999)] * 300 + [template.format(text)]
    with pytest.raises(InputError, match="save the file as UTF-8"):
        read_transcripts(write_file(compress("".join(lines).encode(encoding))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_last_line_cut_within_a_character_loses_no_other_line(encoding, write_file):
    text = encode_json_lines(ROWS[1]).decode() + '{"prompt": "caf\xe9'
    transcripts = read_transcripts(write_file(text.encode(encoding)[:-1]))
    assert (get_texts(transcripts), len(transcripts.skipped)) == (TEXTS[1:], 1)


TURNS = [["0", "user", 0, "a"], ["1", "user", 0, "b"], ["1", "assistant", 1, "c"], ["0", "assistant", 1, "d"]]


@pytest.mark.parametrize(
    ("id_column", "order_column", "step"),
    [("conversation_id", "", 1), ("sessionId", "turn", -1), ("id", "", 1), ("chat_id", "timestamp", -1)],
)
@pytest.mark.parametrize("is_csv", [True, False])
def test_interleaved_turn_rows_are_regrouped(id_column, order_column, step, is_csv, write_file, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SPOOL_MEMORY", 1)
    columns, rows = [id_column, "role", order_column, "content"], TURNS[::step]
    data = encode_csv(columns, *rows) if is_csv else encode_json([dict(zip(columns, row, strict=True)) for row in rows])
    transcripts = read_transcripts(write_file(data))
    assert (get_texts(transcripts), transcripts.skipped) == ([["a", "d"], ["b", "c"]], ())
    assert [transcript.id for transcript in transcripts] == ["0", "1"]
