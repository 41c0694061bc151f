"""Runs and detectors of every released format still open, whole. saved_runs.py has the commands that made them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import spurious as sp
from spurious.screening.out_of_fold import load_out_of_fold_predictions
from testing.fakes import serve
from testing.samples import get_findings, make_sources
from testing.saved_runs import HOSTED_RULES, make_hosted_sources, screen_hosted, screen_local

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).parent / "saved" / "format-1"


def copy_run(name):
    return Path(shutil.copytree(FORMAT_1 / name, "run"))


def read_json(name, file_name):
    return json.loads((FORMAT_1 / name / file_name).read_text())


def execute_sql(statement):
    with closing(sqlite3.connect("run/run.sqlite")) as database, database:
        return database.execute(statement).fetchall()


def assert_contains(actual, expected):
    """New formats may add keys, but must keep every old value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == pytest.approx(expected)


def count_transcript_calls(server):
    return sum("amphibian" in record.question or "of kind" in record.question for record in server.log)


@pytest.fixture
def server():
    with serve(HOSTED_RULES) as fake:
        yield fake


def test_a_toy_run_keeps_its_study_its_responses_and_its_probabilities():
    run = sp.Run.open(copy_run("toy"))
    assert run.detector == sp.Detector.load("run/detector.json")
    assert run.grid.sample_counts.sum() == run.result.calls
    assert "The toy model" in run.report().to_html()
    screened = [
        sp.Source([transcript for transcript in run.transcripts if transcript.source == name], label, name)
        for name, label in run.detector.origin.sources.items()
    ]
    scores = sp.score(run.detector, screened, out="run")
    assert scores.new_calls == 0
    assert [row.probability for row in scores.transcripts] == pytest.approx(read_json("toy", "probabilities.json"))


@pytest.mark.parametrize("name", ["hosted", "hf"])
def test_the_result_is_unchanged_and_the_recomputed_folds_give_its_predictions(name):
    response_query = "SELECT * FROM readings"
    directory = copy_run(name)
    responses = execute_sql(response_query)
    run = sp.Run.open(directory)
    assert_contains(run.result.model_dump(mode="json"), read_json(name, "result.json"))
    log_odds = run.detector.calibration * load_out_of_fold_predictions(run).logits
    expected = [row["probability"] for row in read_json(name, "result.json")["tested"]]
    assert 1 / (1 + 2.718281828459045**-log_odds) == pytest.approx(expected)
    assert execute_sql("PRAGMA user_version") == [(3,)] and execute_sql(response_query) == responses
    migrated = (directory / "run.sqlite").read_bytes()
    assert sp.Run.open(directory).record == run.record and (directory / "run.sqlite").read_bytes() == migrated


def test_repeating_a_hosted_screen_and_its_audit_continues_with_the_saved_settings(server):
    copy_run("hosted")
    assert screen_hosted(server.url, "run", dry_run=True).expected.calls <= 64  # the check of the new address
    run = screen_hosted(server.url, "run")
    assert_contains(run.result.model_dump(mode="json"), get_findings(read_json("hosted", "result.json")))
    assert run.detector.origin.verdict == "robust" and "Verdict: robust" in Path("run/report.html").read_text()
    audit = sp.audit("run", max_calls=2000, budget=0.001)  # The completed audit's cost does not count again.
    stored = get_findings(read_json("hosted", "audit.json"))
    reworded_keys = {"reason", "not_ruled_out"}
    assert_contains(audit.model_dump(mode="json"), {key: stored[key] for key in stored.keys() - reworded_keys})
    assert count_transcript_calls(server) == 0

    upgraded = screen_hosted(server.url, "run", system="auto")
    assert upgraded.transcripts[0].messages[0].role == "system" and len(upgraded.detector.cells) == 30
    assert upgraded.detector.origin.verdict is None


def test_a_local_run_is_repeated_and_scored_with_no_new_call():
    copy_run("hf")
    run = screen_local("run")
    assert_contains(run.result.model_dump(mode="json"), read_json("hf", "result.json") | {"new_calls": 0})
    scores = sp.score(run.detector, make_sources(salt="new", count=2, tokens=16), out="run")
    assert scores.new_calls == 0
    assert [row.probability for row in scores.transcripts] == pytest.approx(read_json("hf", "probabilities.json"))


def test_labels_that_a_later_screen_overwrote_are_restored():
    copy_run("hosted")
    execute_sql("UPDATE transcripts SET transcript = json_set(transcript, '$.label', 'cat', '$.source', 'pets')")
    expected = [(source.name, source.label) for source in make_hosted_sources() for _ in source.data]
    assert [(transcript.source, transcript.label) for transcript in sp.Run.open("run").transcripts] == expected


def test_an_unfinished_job_keeps_its_cost_and_a_completed_one_does_not(server):
    copy_run("hosted")
    execute_sql(
        "INSERT INTO attempts (job, started, transcript, cells, outcome, dollars) "
        "VALUES ('screen', 0, '', 1, 'answered', 4.9999)"
    )
    with pytest.raises(sp.Stopped, match=r"\$5 of \$5 is spent"):
        screen_hosted(server.url, "run")


def test_a_read_only_run_opens_without_being_written(monkeypatch):
    before = (copy_run("hosted") / "run.sqlite").read_bytes()
    monkeypatch.setattr("os.access", lambda *_: False)  # The tests may run as root.
    run = sp.Run.open("run")
    assert run.detector.origin.verdict == "robust" and Path("run/run.sqlite").read_bytes() == before


def test_a_key_in_an_old_detectors_system_prompt_is_masked():
    data = read_json("hosted", "detector.json")
    data["preparation"] |= {"system": "replace", "system_prompt": "SLACK_TOKEN=" + "q7Zk" * 8}
    Path("detector.json").write_text(json.dumps(data))
    assert sp.Detector.load("detector.json").preparation.system_prompt == "SLACK_TOKEN=[SECRET]"
