import io
import json
import os
import subprocess
import sys
import tracemalloc

import pytest

import spurious as sp
from testing.samples import COMMAND, TOY, make_chats, make_sources

pytestmark = pytest.mark.slow


def to_json_lines(conversations):
    return "".join(json.dumps({"messages": messages}) + "\n" for messages in conversations)


@pytest.fixture
def pipe_stdin(tmp_path, monkeypatch):
    def pipe(text):
        (tmp_path / "stdin").write_text(text)
        files.append((tmp_path / "stdin").open())
        monkeypatch.setattr(sys, "stdin", files[-1])

    files = []
    yield pipe
    for file in files:
        file.close()


def test_each_line_is_answered_before_the_next_is_sent_and_a_closed_pipe_ends_it_quietly():
    sp.screen(TOY, make_sources(), questions=3, out="run")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    line = ["timeout", "60", *COMMAND, "score", "run", "-", "--jsonl", "--out", "scores"]
    with subprocess.Popen(line, text=True, bufsize=1, env=os.environ | {"PYTHONUNBUFFERED": ""}, **pipes) as process:
        for number, text in enumerate(
            [to_json_lines(make_chats("one", 1)), "{broken\n", to_json_lines(make_chats("two", 1))], 1
        ):
            process.stdin.write(text)
            row = json.loads(process.stdout.readline())
            assert row["id"].endswith(str(number)) and (row["probability"] is None) == (number == 2)
        process.stdout.close()
        process.stdin.write(to_json_lines(make_chats("three", 1)))
        assert process.wait() == 1 and process.stderr.read() == ""


def test_a_stream_keeps_the_money_rules_over_its_resumes(hosted, cli, pipe_stdin, monkeypatch):
    monkeypatch.setattr("spurious.scoring.score.MAX_BATCH_SIZE", 2)
    monkeypatch.setattr("spurious.inference.budget.UNCONFIRMED_CAP_USD", 0.06)
    server = hosted("claude-sonnet-5")
    server.screen()
    text, before = to_json_lines(make_chats("stream", 12, tokens=2000)), server.fake.bill

    def run(*flags):
        pipe_stdin(text)
        code, out, err = cli("score", server.out, "-", *flags)
        return code, out.splitlines(), err

    code, _, err = run("--json")
    assert code == 2 and "--budget" in err and server.fake.bill == before  # Read whole, it has an estimate.
    code, rows, err = run("--jsonl")
    assert code == 3 and 0 < len(rows) < 12 and "--budget" in err
    for _ in range(2):
        assert run("--jsonl", "--budget", 0.07)[0] == 3 and 0.03 < server.fake.bill - before <= 0.07
    code, finished, _ = run("--jsonl", "--yes")
    assert code == 0 and len(finished) == 12 and finished[: len(rows)] == rows


def test_standard_input_is_refused_twice_or_empty(cli, pipe_stdin):
    sp.screen(TOY, make_sources(), questions=3, out="run")
    pipe_stdin("")
    assert [cli("score", "run", *paths)[::2] for paths in (["-", "--against", "-"], ["-", "--jsonl"])] == [
        (2, "Standard input can be read only once. Give - once, and paths for the rest.\n"),
        (2, 'Source "stdin" has no usable conversation. standard input: the input is empty.\n'),
    ]


def test_memory_does_not_grow_with_the_input(tmp_path, monkeypatch):
    monkeypatch.setattr("spurious.scoring.streaming._MAX_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr("spurious.inference.estimate._QUOTE_BATCH_SIZE", 10)
    monkeypatch.setattr("spurious.scoring.prediction.MAX_BATCH_SIZE", 10)
    detector = sp.screen(TOY, make_sources(), questions=2, calls=2, out="run").detector

    def measure_peak_bytes(count):
        (tmp_path / f"{count}.jsonl").write_text(
            to_json_lines([{**a, "content": a["content"] * 500}, b] for a, b in make_chats("big", count))
        )
        tracemalloc.start()
        scores = sp.score(detector, f"{count}.jsonl", jsonl=io.StringIO(), mask=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert scores.scored == count and scores.transcripts == []
        return peak_bytes

    small = measure_peak_bytes(70)
    assert measure_peak_bytes(200) - small < 0.2 * 130 * 24_000  # Each is cut to 24,000 bytes.
