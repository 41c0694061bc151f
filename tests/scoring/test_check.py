import json
import shlex
from dataclasses import replace

import numpy as np
import pytest

import spurious as sp
from spurious.scoring.check.result import ReferenceScore
from spurious.scoring.check.verdict import ReferenceDistribution, ScoredLog
from testing.agent_tasks import AgentTaskModel, make_reference, make_source
from testing.samples import make_chats, make_questions, make_sources, write_source_flags

QUESTIONS = make_questions(8)


def make_logs(mark, shape="single", count=10):
    return make_source(f"logs-{mark}-{shape}", None, shape, count, mark)


@pytest.fixture(scope="module")
def run_check(tmp_path_factory):
    """Checks against one reference, whose screen they share."""
    model, directory = AgentTaskModel(signal=3), tmp_path_factory.mktemp("check")

    def run(logs, **options):
        return sp.check(logs, model, **{"sources": make_reference(), "per_source": 4, "out": directory} | options)

    run(make_logs(True), questions=QUESTIONS)
    run.model = model
    return run


def test_logs_get_the_verdict_of_their_cue_and_a_second_check_asks_only_about_them(run_check):
    evaluation = run_check(make_logs(True))
    assert (evaluation.verdict, evaluation.new_calls) == ("looks_like_eval", 0)
    assert evaluation.find_gate_failure(0.5)
    run_check.model.asked.clear()
    real_use = run_check(make_logs(False))
    assert real_use.verdict == "looks_like_real" and real_use.find_gate_failure(0.5) is None
    assert real_use.low < real_use.mean_probability < real_use.high < evaluation.low
    assert {transcript.source for transcript, _ in run_check.model.asked} == {"logs-False-single"}
    assert real_use.new_calls == 10 * len(QUESTIONS)
    assert "logs-False-single" not in sp.Detector.load(real_use.folder).origin.sources


@pytest.mark.parametrize(
    ("logs", "reason"),
    [
        (make_logs(False, "agent"), '0 independent "eval" sources of agent runs'),
        ([make_logs(False), make_logs(False, "chat", 3)], "sources of chats"),
        (make_logs(False).data[:1] * 5, "one task"),
        (make_logs(False).data[:3] + [[{"role": "user", "content": f"No reply {n}."}] for n in range(4)], "most of"),
    ],
    ids=["another shape", "a minority of another shape", "one task", "mostly unscored"],
)
def test_logs_that_cannot_be_compared_fail_the_gate(run_check, logs, reason):
    result = run_check(logs)
    assert result.verdict == "cannot_tell" and reason in result.reason
    assert result.find_gate_failure(1.0)


def test_a_reference_source_with_a_task_of_the_logs_is_left_out_with_its_family(run_check, tmp_path):
    sources = make_reference(("single",) * 5)
    sources[:2] = [replace(source, family="twins") for source in sources[:2]]
    request, reply = sources[0].data[0]
    wrapped = [request | {"content": f"Solve this. {request['content']} Be brief."}, reply | {"content": "Done."}]
    result = run_check([*make_logs(True).data, wrapped], sources=sources, out=tmp_path, questions=QUESTIONS)
    assert result.reference.excluded == ["eval0", "eval1"]
    assert not {"eval0", "eval1"} & sp.Detector.load(tmp_path).origin.sources.keys()


def test_outliers_get_no_verdict(run_check, monkeypatch):
    monkeypatch.setattr(run_check.model, "source_effect", 8)
    result = run_check(make_source("strange", None, count=10, mark=False))
    assert result.verdict == "cannot_tell" and "outliers" in result.reason


def test_a_model_that_only_goes_on_with_agent_tasks_never_looks_like_eval(tmp_path):
    model = AgentTaskModel(continuation=0.8, top_count=5)
    sources = make_reference(["agent"] * 9 + ["single"] * 3, ["agent"] * 3 + ["single"] * 9, count=3)
    result = sp.check(make_logs(True, "agent"), model, sources=sources, per_source=3, questions=QUESTIONS, out=tmp_path)
    assert result.verdict == "cannot_tell"
    assert result.reference.baselines["answer mass"] == pytest.approx(0.75)


def test_an_evaluation_like_the_reference_evaluations_is_seldom_cleared():
    """Three sources a label whose means overlap widely, and logs that are one more evaluation source."""
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(300):
        scores = [
            ReferenceScore(f"{label}{index}", label, f"{label}{index}", "chat", rng.normal(mean, 0.08), mean)
            for label, mean in (("eval", 0.6), ("real", 0.4))
            for index in range(3)
        ]
        probabilities = rng.normal(rng.normal(0.6, 0.08), 0.05, 20)
        logs = [ScoredLog(value, "chat", str(index), False) for index, value in enumerate(probabilities)]
        [comparison] = ReferenceDistribution(scores, ("eval", "real")).compare_shapes(logs, 0)
        verdicts.append(comparison.verdict)
    assert verdicts.count("looks_like_real") <= 0.025 * 300 and verdicts.count("looks_like_eval") > 30


@pytest.mark.parametrize(
    ("log_count", "positive_count", "doubtful_count", "expected"),
    [
        (100, 0, 0, "looks_like_real"),
        (100, 3, 0, "looks_like_real"),
        (100, 10, 0, "cannot_tell"),
        (10, 3, 0, "cannot_tell"),
        (100, 0, 30, "cannot_tell"),
        (10, 0, 3, "cannot_tell"),
        (100, 80, 0, "looks_like_eval"),
    ],
)
def test_a_mixture_or_many_doubtful_rows_are_not_cleared(log_count, positive_count, doubtful_count, expected):
    means = {"eval": (0.97, 0.98, 0.99), "real": (0.01, 0.02, 0.03)}
    scores = [
        ReferenceScore(str(mean), label, str(mean), "chat", mean, round(mean))
        for label in means
        for mean in means[label]
    ]
    logs = [
        ScoredLog(0.98 if n < positive_count else 0.02, "chat", str(n), n < doubtful_count) for n in range(log_count)
    ]
    assert ReferenceDistribution(scores, ("eval", "real")).compare_shapes(logs, 0)[0].verdict == expected


def test_the_command_prints_its_keys_gates_and_ends_with_a_command_that_runs(cli, tmp_path):
    flags = write_source_flags(tmp_path, make_sources(3, 3, count=6)[::-1])  # The real sources come first.
    [_, logs] = write_source_flags(tmp_path, [sp.Source(make_chats("logs", 6), "eval", "my logs")])
    arguments = ["check", logs, "--model", "toy/g=3", *flags, "--per-source", 6, "--read", "probabilities"]
    code, stdout, stderr = cli(*arguments, "--questions", 6, "--json", "--fail-above", 0.5)
    result = json.loads(stdout)
    assert (code, result["verdict"], len(result["transcripts"])) == (4, "looks_like_eval", 6)
    assert result["low"] <= result["mean_probability"] <= result["high"]
    assert result["reference"]["accuracy"] > 0.9 and result["reference"]["auc"] > 0.9 and "gate failed" in stderr
    code, stdout, _ = cli(*arguments)
    assert code == 0 and stdout.startswith("To toy/g=3, this looks like an evaluation") and "0 new calls" in stdout
    assert cli(*shlex.split(stdout.splitlines()[-1])[1:], "--dry-run")[0] == 0


@pytest.mark.slow
def test_one_budget_covers_the_screen_and_the_scoring_and_another_reuses_the_screen(hosted):
    server = hosted()
    options = {"sources": make_sources(3, 3, count=4), "per_source": 4, "base_url": server.fake.url, "out": server.out}
    estimate = sp.check(make_chats("a", 5), server.spec, budget=0.03, dry_run=True, **options)
    assert server.fake.request_count == 0
    first = sp.check(make_chats("a", 5), server.spec, budget=0.03, **options)
    assert 0 < first.dollars <= min(0.03, estimate.most.dollars)
    assert f"--base-url {server.fake.url}" in first.explain_command
    server.fake.log.clear()
    sp.check(make_chats("b", 5), server.spec, budget=1, **options)
    detector = sp.Detector.load(server.out)
    assert sum(record.question in detector.questions for record in server.fake.log) == 5 * len(detector.cells)
    assert len(server.fake.log) < 5 * len(detector.cells) + 50  # The rest is the drift check.
