"""`spurious transcripts`, with seeded round-trip and mutation tests."""

import json
import random
from contextlib import suppress

import pytest

from spurious.cli.transcripts import transcripts
from spurious.errors import InputError
from spurious.transcripts.preprocessing import PreprocessingConfig
from spurious.transcripts.sampling import draw_sample
from spurious.transcripts.sources import Source
from testing import logs
from testing.logs import encode_json_lines, make_chat

MUTATION_VALUES = [
    None,
    True,
    0,
    -1,
    1e99,
    "",
    " ",
    "user",
    "text",
    "\ud83d",
    "\x1b[2J",
    [],
    {},
    [[]],
    [None],
    {"type": []},
]
MUTATION_BYTES = [
    b"",
    b"\n",
    b"\r",
    b'"',
    b",",
    b"[",
    b"]",
    b"{",
    b"}",
    b"\0",
    b"\xff",
    b"\\ud83d",
    b"\xef\xbb\xbf",
    b"9" * 5000,
]


@pytest.fixture
def run_command(capsys):
    def invoke_command(*paths, **flags):
        transcripts([str(path) for path in paths], **flags)
        return capsys.readouterr()

    return invoke_command


def test_summary_reports_formats_counts_lengths_and_skips(run_command, write_file, tmp_path):
    rows = [make_chat("abcd", "efgh")] * 2 + [make_chat("a" * 40, "b" * 40, "c" * 40, "d" * 40), make_chat("e" * 4)]
    write_file(encode_json_lines(*rows) + b"{oops\n", "logs/chats")
    write_file(logs.encode_csv(["prompt", "response"], ["f" * 8, "g" * 8]), "logs/pairs")
    assert json.loads(run_command(tmp_path / "logs", as_json=True).out)["sources"] == [
        {
            "name": "logs",
            "formats": {"messages": 4, "prompt and response": 1},
            "conversations": 5,
            "usable": 4,
            "copies": 1,
            "tokens": {"min": 1, "median": 2, "max": 40},
            "turns": {"min": 1, "median": 2, "max": 4},
            "secrets_masked": 0,
            "skipped": [{"where": f"{tmp_path}/logs/chats, line 5", "reason": "the text is not valid JSON"}],
        }
    ]
    summary_output = run_command(tmp_path / "logs")
    for line in ("messages (4), prompt and response (1)", "total       5", "tokens      median 2, from 1 to 40"):
        assert line in summary_output.out
    assert summary_output.err == f"{tmp_path}/logs/chats, line 5: the text is not valid JSON. Skipped.\n"


def test_control_characters_are_escaped(run_command, write_file):
    path = write_file(encode_json_lines(make_chat("\x1b[2J\x9b", "ok")) + b"{oops\n", "[red]\x1b]0;x\x07")
    summary_output, jsonl_output = run_command(path), run_command(path, jsonl=True)
    assert r"[red]\x1b]0;x\x07" in summary_output.out
    assert "".join([*summary_output, *jsonl_output]).replace("\n", "").isprintable()


def is_round_trip_stable(run_command, write_file, path):
    first = run_command(path, jsonl=True).out
    second = run_command(write_file(first.encode(), "again"), jsonl=True)
    return (second.out, second.err) == (first, "")


@logs.needs_shared
@pytest.mark.slow
def test_jsonl_of_real_files_round_trips(run_command, write_file):
    assert is_round_trip_stable(run_command, write_file, logs.SHARED_DATA)


def mutate_bytes(data, rng):
    start = rng.randrange(len(data))
    end = rng.choice([start, start + 1, start + rng.randrange(40), len(data)])
    return data[:start] + rng.choice([*MUTATION_BYTES, rng.randbytes(1)]) + data[end:]


def mutate_json_value(data, rng):
    """Return valid JSON with one value replaced or removed, so that the mutation reaches the format's parser."""
    try:
        records = [json.loads(data)]
    except ValueError:
        records = [json.loads(line) for line in data.splitlines()]
    locations, containers = [], [records]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            locations.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    container, key = rng.choice(locations)
    if rng.random() < 0.2:
        del container[key]
    else:
        container[key] = rng.choice(MUTATION_VALUES)
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@pytest.mark.parametrize("name", logs.LOGS)
@pytest.mark.slow
def test_mutated_log_raises_only_input_error_and_round_trips(name, run_command, write_file, mutation_count=60):
    original, other_source = logs.LOGS[name](), Source([make_chat("Soup?", "Leek.")], "real")
    assert is_round_trip_stable(run_command, write_file, write_file(original))
    for seed in range(mutation_count):
        mutate = mutate_json_value if seed % 3 and original[0] in b"[{" else mutate_bytes
        path = write_file(mutate(original, random.Random(f"{name} {seed}")))
        with suppress(InputError):
            first = run_command(path, jsonl=True).out
            assert run_command(write_file(first.encode(), "again"), jsonl=True).out == first, f"seed {seed}"
            run_command(path, as_json=True)
            draw_sample([Source(path, "eval"), other_source], [], 1, seed, PreprocessingConfig(max_tokens=20))
