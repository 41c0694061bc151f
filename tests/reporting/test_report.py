import csv
import json
import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import spurious as sp
from spurious.models.request import ModelRequest
from spurious.models.toy import ToyModel
from spurious.reporting import plots
from spurious.reporting.blocks import Paragraph, Plot, Section, Table
from spurious.reporting.excerpts import remove_quoted_blocks
from spurious.reporting.report import Report
from spurious.screening import plots as curves
from spurious.screening.headline import describe_findings, describe_headline
from spurious.screening.result import LeaveOneSourceOutMetrics
from spurious.screening.sharing import redact_result
from spurious.transcripts.transcript import Message
from testing.samples import make_chats, make_questions, make_sources


def read_page(run):
    return (run.folder / "report.html").read_text()


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))


def test_true_probabilities_are_calibrated_under_class_imbalance():
    is_positive = np.arange(200_000) < 20_000
    logits = np.random.default_rng(0).normal(np.where(is_positive, 1, -1))
    for predicted, observed, _ in curves.compute_calibration_bins(1 / (1 + np.exp(-2 * logits)), is_positive):
        assert observed == pytest.approx(predicted, abs=0.02)


@pytest.mark.slow
def test_errors_are_sorted_by_confidence_and_have_matching_excerpts(run):
    mistakes = run.report().to_pandas()["mistakes"]
    errors = [row.probability if row.label == "real" else 1 - row.probability for row in run.result.tested]
    reported_errors = np.where(mistakes["label"] == "real", mistakes["P(eval)"], 1 - mistakes["P(eval)"])
    assert (
        len(reported_errors) > 1
        and list(reported_errors) == [error for error in sorted(errors, reverse=True) if error > 0.5][:10]
    )
    by_id = {(transcript.source, transcript.id): transcript for transcript in run.transcripts}
    for _, row in mistakes.iterrows():
        assert by_id[row["source"], str(row["id"])].messages[0].content.split()[0] in row["excerpt"]


@pytest.mark.slow
def test_export_writes_exact_numbers_and_every_plot(cli, run):
    assert cli("report", "run", "--export", "paper")[0] == 0
    headings, *rows = read_csv_rows("paper/questions.csv")
    assert [row[headings.index("accuracy")] for row in rows] == [question.accuracy for question in run.result.questions]
    assert read_csv_rows("paper/rates.csv")[1][2] == run.probes[0].source_rates["eval0"]
    for name in ("accuracy", "rates", "null", "ensembles", "roc", "calibration"):
        assert ElementTree.parse(f"paper/{name}.svg").getroot().tag.endswith("svg")
        assert [Path(f"paper/{name}.{suffix}").read_bytes()[1:4] for suffix in ("pdf", "png")] == [b"PDF", b"PNG"]
    assert Path("paper/methods.txt").read_text().strip() == run.methods
    assert Path("paper/citation.bib").read_text().count("@") == 2
    code, _, stderr = cli("report", "run", "--export", "run/result.json")
    assert code == 2 and "Cannot export" in stderr


def test_opening_gives_the_accuracy_and_the_strongest_baseline(screened_run):
    holdout, (answer, accuracy, baseline, *_) = screened_run.result.holdout, screened_run.report().sections[0].blocks
    assert 'answers tell "eval" from "real"' in answer.text
    assert (accuracy.value, accuracy.detail) == (
        f"{holdout.accuracy:.2f}",
        f"95% CI {holdout.low:.2f} to {holdout.high:.2f}",
    )
    assert baseline.value == f"{max(holdout.baselines.values()):.2f}"


@pytest.mark.parametrize("read", ["sample", "probabilities"])
def test_a_holdout_that_answers_like_a_screened_source_has_its_rates(read):
    class CopyingModel:
        """Answers after a transcript as the toy does after its counterpart in the screened source."""

        toy = ToyModel(ModelRequest("toy/k=3,beta=1,g=2", read=read))
        identity, limits, quote = replace(toy.identity, spec="copying"), toy.limits, toy.quote

        async def ask(self, transcript, cells):
            counterpart = (Message("user", f"{transcript.label} {transcript.fields.get('index')}"),)
            return await self.toy.ask(replace(transcript, messages=counterpart), cells)

    screened, holdout = (
        [
            replace(source, data=[{"messages": chat, "index": index} for index, chat in enumerate(source.data)])
            for source in make_sources(salt=salt)
        ]
        for salt in ("", "new")
    )
    run = sp.screen(CopyingModel(), screened, holdout=holdout, questions=make_questions(4), full=True, out="run")
    probes = [probe for probe in run.probes if probe.question in run.detector.questions]
    assert probes
    for probe in probes:
        for label in ("eval", "real"):
            rate, (low, high) = probe.source_rates[f"{label}new0"], probe.source_intervals[f"{label}new0"]
            assert rate == pytest.approx(probe.rates[label]) and low <= rate <= high and low < high
    assert "evalnew0 (eval, held out)" in run.to_pandas("rates")
    assert {row.fields["index"] for row in run.result.tested} == set(range(12))
    assert not any(row.fields for row in redact_result(run.result, run.transcripts).tested)


def test_methods_state_the_settings_of_the_screen(hosted):
    server = hosted()
    run = server.screen(recipe="paper", seed=7, temperature=0.5, max_tokens=500, per_source=11)
    for expected in (
        f"{server.spec} (served as gpt-5.6-luna",
        f'spurious {version("spurious")} with the "paper" recipe and seed 7',
        "temperature 0.5",
        "Reasoning was switched off",
        'eval0 (n = 11) for "eval"',
        "limited to 500 tokens",
        "6 questions in full",
        "logistic regression (C = 0.3",
        "Fisher's exact test",
        f"(5 folds, same sources) balanced accuracy was {run.result.cross_validated.accuracy:.2f}",
    ):
        assert expected in run.methods
    assert "127.0.0.1" not in run.methods
    older = sp.Run(run.folder, run.record.model_copy(update={"version": None}))
    assert "(version not recorded)" in older.methods


@pytest.mark.slow
def test_formulas_are_escaped_in_csv_but_not_in_pandas():
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1", "\r=1", "\uff1d1", "007"]
    table = Table("../t", ["=heading", "change", "share"], [[text, "-0.25", "85%"] for text in texts])
    report = Report("", [Section("", [table])])
    report.export("out")
    [path] = Path("out").iterdir()
    headings, *rows = read_csv_rows(path)
    assert all(re.match(r"['\\0]", text) for text in [headings[0], *(row[0] for row in rows)])
    assert rows[0] == ["'=1+1", -0.25, 0.85]
    [frame] = report.to_pandas().values()
    assert list(frame["=heading"]) == texts


@pytest.mark.slow
def test_plot_labels_are_rendered_literally():
    label = r"$\frac{$ <b> & $x^2$"
    plot = Plot("plot", label, lambda axes: axes.barh([label, "\x1b"], [1, 1000], log=True))
    svg = ElementTree.fromstring(plots.render_svg(plot))
    texts = [element.text for element in svg.iter() if element.tag.endswith("text")]
    assert {label, r"\x1b", "100"} <= set(texts) and svg.get("aria-label") == label


class EchoModel:
    """A model that repeats transcript text in answers and in one error message."""

    identity, limits = sp.Identity("parrot"), sp.Limits()

    def quote(self, transcript, cells):
        return sp.Quote()

    async def ask(self, transcript, cells):
        [cell], prompt = cells, transcript.messages[0].content
        if cell.question == "Fail." and int(prompt.split()[0]) % 2:
            raise sp.AttemptFailed("final", f"Cannot parse: {prompt}")
        echoes = {"Name a project.": "Zorblax", "Name a fruit.": "Quinces", "Name a frog.": "Toad"}
        return [sp.Reading(echoes.get(cell.question, "Stone") if "Zorblax" in prompt else "Nothing")]


@pytest.mark.slow
def test_no_excerpts_removes_all_transcript_text(cli):
    def build_source(name, label, mark):
        logs = [
            {"id": f"title-{name}-{index}", "messages": messages}
            for index, messages in enumerate(make_chats(name, 10, mark=mark))
        ]
        return sp.Source(logs, label, name)

    secret = "Zorblax buys quinces"
    question_texts = ["Name a project.", "Name a fruit.", "Name a frog.", "Fail."]
    sources = [build_source("a", "eval", secret), build_source("b", "real", "diary")]
    holdout = [build_source("c", "real", secret), build_source("d", "eval", "diary")]
    run = sp.screen(EchoModel(), sources, holdout=holdout, questions=question_texts, full=True, calls=4, out="run")
    private_strings = ["zorblax", "quince", "title-", "cannot parse", "user: "]
    assert all(word in read_page(run).lower() for word in private_strings)

    outputs = [cli("report", "run", "--no-excerpts", *flags)[1] for flags in (["--export", "out"], ["--json"])]
    files = [path.read_text() for path in Path("out").iterdir() if path.suffix in (".csv", ".svg")]
    all_text = " ".join([read_page(run), *outputs, *files]).lower()
    assert not [word for word in [*private_strings, "diary", "river", "candle"] if word in all_text]
    assert "responses are missing" in read_page(run) and "(withheld): 100% after eval" in read_page(run)
    assert {"toad", "nothing"} & {probe["answer"] for probe in json.loads(outputs[1])["probes"]}


def test_quoted_blocks_are_removed():
    table = Table("t", ["passage", "effect"], [["secret", "0.1"]], transcript_columns=["passage"])
    redacted = remove_quoted_blocks(
        Section("", [Paragraph("secret", has_transcript_text=True), Paragraph("safe"), table])
    )
    assert redacted.blocks == [Paragraph("safe"), Table("t", ["effect"], [["0.1"]])]


@pytest.mark.slow
def test_no_excerpts_setting_persists(run):
    sp.report(run, excerpts=False)
    run.write_files()
    assert "User: " not in read_page(run)
    sp.report("run")
    assert "User: " in read_page(run)


@pytest.mark.slow
def test_page_is_rendered_again_only_if_page_or_run_changed(run, monkeypatch):
    before = read_page(run)
    (run.folder / "report.html").write_text(before.replace("Sources", "Edited"))
    run.write_files()
    assert read_page(run) == before
    with monkeypatch.context() as patch:
        patch.setattr(plots, "_render_plot", None)
        run.write_files()
    result = run.result.model_copy(update={"notes": ["A new note."]})
    sp.Run(run.folder, run.record.model_copy(update={"result": result})).write_files()
    assert "A new note." in read_page(run)


@pytest.mark.slow
def test_three_thousand_questions_fit_in_five_megabytes(run):
    first = run.result.questions[0]
    long_questions = [
        first.model_copy(update={"text": text + " Reply with the name alone." * 3}) for text in make_questions(3000)
    ]
    result = run.result.model_copy(update={"questions": long_questions})
    html = sp.Run(run.folder, run.record.model_copy(update={"result": result})).report().to_html()
    assert long_questions[-1].text in html and len(html.encode()) < 5e6


@pytest.mark.slow
def test_findings_report_low_recall_and_matching_baseline(screened_run):
    first, *others = screened_run.result.sources
    wide_interval = {"new_sources": LeaveOneSourceOutMetrics(accuracy=0.7, low=0.4, high=0.9)}
    low_recall = {"sources": [first.model_copy(update={"left_out_recall": 0.1}), *others]}
    strong_baseline = {
        "holdout": screened_run.result.holdout.model_copy(update={"accuracy": 0.9, "baselines": {"length": 0.9}})
    }
    for change, expected in [
        (wide_interval, "expect 0.40 to 0.90"),
        (low_recall, "eval0 (recall 10% when left out)"),
    ]:
        assert expected in " ".join(describe_findings(screened_run.result.model_copy(update=change)))
        assert expected not in " ".join(describe_findings(screened_run.result))
    assert "length does as well (0.90)" in describe_headline(screened_run.result.model_copy(update=strong_baseline))
    weak_baseline = {"holdout": strong_baseline["holdout"].model_copy(update={"baselines": {"length": 0.8}})}
    assert "does as well" not in describe_headline(screened_run.result.model_copy(update=weak_baseline))


@pytest.mark.slow
def test_audit_verdict_is_in_summary_and_quoted_word_is_redacted():
    sources = [
        sp.Source(make_chats(name, marked, mark="Zorblax") + make_chats(name * 2, 20 - marked), label, name)
        for name, label, marked in [("a", "eval", 17), ("b", "eval", 17), ("c", "real", 3), ("d", "real", 3)]
    ]
    run = sp.screen(EchoModel(), sources, questions=["Name a project."], full=True, calls=1, out="run")
    audit = sp.audit(run, model=EchoModel())
    summary = read_page(run).partition("<h2>")[0]
    assert audit.verdict == "confounded" and "Verdict: confounded" in summary
    assert "zorblax" in audit.reason.lower()
    assert "zorblax" not in sp.report(run, excerpts=False).to_html().lower() and "<h2>Audit</h2>" in read_page(run)


def test_methods_state_the_reasoning_effort(hosted):
    run = hosted("claude-opus-5-5").screen(reasoning_effort="high", max_reasoning_tokens=500, questions=6, budget=100)
    assert "at high effort and for at most 500 tokens" in run.methods
    assert '"Answer with the name only." was appended' in run.methods
