import json
import resource
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from spurious.inference.store import open_store
from testing.samples import TOY, get_findings, make_sources, run_command_line, write_source_flags

pytestmark = pytest.mark.slow


@pytest.fixture
def flags(tmp_path):
    return [
        "screen",
        "--model",
        TOY,
        "--questions",
        "30",
        "--out",
        "run",
        *write_source_flags(tmp_path, make_sources()),
    ]


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_json_has_the_contracts_keys_and_the_directory_is_private(cli, flags, tmp_path):
    code, out, _ = cli(*flags, *write_source_flags(tmp_path, make_sources(salt="new"), "--holdout"), "--json")
    result = json.loads(out)
    assert code == 0 and result == json.loads((tmp_path / "run" / "result.json").read_text())
    assert (
        result["calls"] >= 30 * 24 and result["new_sources"] is None and set(result["holdout"]) >= {"accuracy", "auc"}
    )
    assert set(result["questions"][0]) >= {"text", "status", "accuracy", "significant"}
    assert stat.S_IMODE((tmp_path / "run").stat().st_mode) == 0o700
    assert stat.S_IMODE((tmp_path / "run" / "run.sqlite").stat().st_mode) == 0o600
    assert (tmp_path / "run" / ".gitignore").read_text() == "*\n"


def test_report_rebuilds_every_file_from_the_database(cli, flags, tmp_path):
    table = cli(*flags)[1]
    before = read_files("run")
    for name in ("detector.json", "result.json", "report.html"):
        (tmp_path / "run" / name).unlink()
    assert cli("report", "run")[1] == table and read_files("run") == before
    assert "% after eval, " in table and "95% CI" in table


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--source", "real=absent.jsonl"], "absent.jsonl does not exist"),
        (["--source", "real=empty.jsonl"], "empty"),
        (["--source", "real=broken.jsonl"], "broken.jsonl: the text is not valid JSON"),
        (["--source", "third=eval0.jsonl"], "exactly two labels"),
        (["--source", "eval0.jsonl"], "has no label"),
        (["--model", "gpt"], 'Unknown model "gpt"'),
        (["--model", "toy/k=three"], '"k"'),
        (["--model", "toy/g=0.5"], f"run was made with {TOY}, not toy/g=0.5"),
        (["--temperature", "0.5"], "temperature 1.0, not 0.5"),
        (["--questions", "empty.jsonl"], "empty"),
        (["--questions", "99999"], "built-in pool"),
        (["--target", "80"], "--target is 80.0"),
        (["--target", "0.8", "--full"], "Choose one"),
        (["--recipe", "paper", "--read", "probabilities"], "paper's recipe"),
        (["--system", "kep"], "drop, keep or a file"),
        (["--price", "1"], "two amounts"),
        (["--budget", "-1"], "budget"),
        (["--out", "."], "not a run directory"),
        (["--out", "empty.jsonl"], "Cannot write to"),
    ],
)
def test_bad_input_gets_one_line_with_its_cause_and_nothing_is_overwritten(cli, flags, tmp_path, more, cause):
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "broken.jsonl").write_text('{"messages": [{"role": "user", \n')
    cli(*flags)
    before = read_files("run")
    code, out, err = cli(*flags, *more)
    assert (code, out, err.count("\n")) == (2, "", 1) and cause in err
    assert read_files("run") == before


def test_one_label_is_refused_and_one_broken_line_is_named_and_skipped(cli, flags, tmp_path):
    code, _, err = cli(*flags[:-2])
    assert code == 2 and "two labels" in err
    path = tmp_path / "eval0.jsonl"
    path.write_text(path.read_text().replace("\n", "\n{broken\n", 1))
    code, _, err = cli(*flags)
    assert code == 0 and "eval0.jsonl, line 2" in err


def test_newer_and_damaged_files_are_refused_clearly(cli, flags, tmp_path):
    cli(*flags)
    detector = tmp_path / "run" / "detector.json"
    good = detector.read_text()
    for text, cause in [
        (good.replace('"format_version": 3', '"format_version": 4'), "Upgrade"),
        (good[:99], "not a detector"),
        (good.replace('"weights": [', '"weights": [1,', 1), "damaged"),
    ]:
        detector.write_text(text)
        code, _, err = cli("score", detector, "eval0.jsonl")
        assert code == 2 and cause in err
    with closing(sqlite3.connect(tmp_path / "run" / "run.sqlite")) as database:
        database.execute("PRAGMA user_version = 4")
    assert "Upgrade" in cli(*flags)[2]
    (tmp_path / "run" / "run.sqlite").write_text("not a database" * 100)
    assert cli("report", "run")[0] == 2


def test_a_second_process_on_one_directory_is_refused(flags, tmp_path):
    with open_store(tmp_path / "run"):
        second = run_command_line(*flags)
    assert second.returncode == 2 and "Another process" in second.stderr


def test_a_full_disk_stops_the_run_with_its_work_intact(cli, flags):
    flags = [*flags, "--questions", "200", "--full", "--json"]
    stopped = run_command_line(*flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (900_000, 900_000)))
    assert stopped.returncode == 3 and "free disk space" in stopped.stderr and "Traceback" not in stopped.stderr
    resumed = json.loads(cli(*flags)[1])
    assert 0 < resumed["new_calls"] < resumed["calls"]
    assert get_findings(resumed) == get_findings(json.loads(cli(*flags, "--out", "clean")[1]))


def test_help_and_a_toy_screen_import_nothing_heavy(flags):
    def list_imports(*arguments):
        ran = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "spurious", *arguments], capture_output=True, text=True
        )
        return {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}

    assert "typer" in (for_help := list_imports("--help")) and not for_help & {"numpy", "pydantic"}
    assert "numpy" in (for_screen := list_imports(*flags)) and not for_screen & {"torch", "transformers", "openai"}
