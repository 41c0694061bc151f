"""Responses are shared between the screens of a directory, and nothing else is."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import spurious as sp
from spurious.studies.track_result import Track
from testing.samples import TOY, make_questions, make_sources, write_source_flags

pytestmark = pytest.mark.slow

AUDIT_OPTIONS = {"max_calls": 1500, "yes": True}


def test_a_second_screen_changes_nothing_of_the_first_and_inherits_no_verdict(hosted):
    server, evaluations = hosted("claude-sonnet-5"), make_sources(2, 2, count=10)
    first = server.screen(evaluations, questions=make_questions(2))
    assert sp.audit(first, **AUDIT_OPTIONS).verdict == "robust"
    pets = [replace(source, label=label) for source, label in zip(evaluations, ["cat", "dog"] * 2, strict=True)]
    with pytest.raises(sp.Stopped, match="budget"):
        server.screen(pets, questions=make_questions(9), budget=0.02)
    assert sp.audit(server.out, **AUDIT_OPTIONS).verdict == "robust"

    assert server.screen(pets, questions=make_questions(2)).detector.origin.verdict is None
    assert sp.audit(first, **AUDIT_OPTIONS).verdict == "robust"
    assert sp.Detector.load(server.out).labels == ("cat", "dog")
    restored = server.screen(evaluations, questions=make_questions(2))
    assert restored.result.new_calls == 0 and sp.Detector.load(server.out).origin.verdict == "robust"


def test_a_second_track_adds_to_the_checkpoints_of_the_first():
    run, specs = (
        sp.screen(TOY, make_sources(), questions=5, calls=5, out="run"),
        [f"toy/seed={seed}" for seed in (1, 2, 3)],
    )
    sp.track(run, specs[:2])
    assert [checkpoint.model for checkpoint in sp.track(run, specs[::-2]).checkpoints] == specs[::-2]
    assert [checkpoint.model for checkpoint in run.load_study("track", Track).checkpoints] == specs
    assert all(spec in Path("run/report.html").read_text() for spec in specs)


@pytest.mark.parametrize(
    ("statement", "is_repairable"),
    [
        ("UPDATE transcripts SET transcript = '{' WHERE rowid = 3", True),
        ("UPDATE transcripts SET transcript = replace(transcript, 'river', 'lake')", True),
        ("DELETE FROM transcripts WHERE rowid = 3", True),
        ("UPDATE settings SET value = '[]' WHERE name LIKE 'screen record %'", True),
        ("UPDATE readings SET continuations = '[1, 2'", False),
    ],
)
def test_a_damaged_row_gets_a_message(cli, tmp_path, statement, is_repairable):
    flags = ["screen", "--model", TOY, "--read", "probabilities", "--questions", 3, "--out", "run"]
    flags += write_source_flags(tmp_path, make_sources())
    cli(*flags)
    with closing(sqlite3.connect("run/run.sqlite")) as database, database:
        database.execute(statement)
    code, _, message = cli("audit", "run")
    assert code == 2 and "is damaged" in message and message.count("\n") == 1
    if is_repairable:
        assert "same screen command" in message and cli(*flags)[0] == 0 and cli("report", "run")[0] == 0


def test_a_detector_loads_from_the_home_directory(monkeypatch, tmp_path):
    run = sp.screen(TOY, make_sources(), questions=2, out="run")
    monkeypatch.setenv("HOME", str(shutil.copytree("run", tmp_path / "home" / "copy").parent))
    assert sp.Detector.load("~/copy") == run.detector


def test_the_sources_table_counts_the_transcripts_that_were_tested():
    run = sp.screen(TOY, make_sources(count=30), questions=make_questions(40), calls=5, out="run")
    table = run.report().to_pandas()["sources"]
    assert list(table["transcripts"]) == [30, 30] and list(table["tested"]) == [12, 12]


@pytest.mark.parametrize("read", ["sample", "probabilities"])
def test_each_shown_rule_gives_the_accuracy_beside_it(read):
    run = sp.screen(TOY, make_sources(count=20), questions=make_questions(8), read=read, full=True, out="run")
    for probe in run.probes:
        column, rule = run.grid.columns[probe.question], probe.rule
        values = run.grid.count_answers(column, 1)[:, run.grid.get_answers(column).index(probe.answer)]
        is_correct = (values > (rule.threshold or 0.5)) == [row.label == rule.label for row in run.transcripts]
        assert is_correct.mean() == pytest.approx(probe.accuracy)
    assert f"means {run.probes[0].rule.label}" in run.report().to_html()
