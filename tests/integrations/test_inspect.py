"""Real Inspect and Scout runs. The evaluated model is Inspect's mock, and the detector's is a fake server."""

import math
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from inspect_ai import Task, eval
from inspect_ai._cli.main import inspect
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_scout import scan, scan_results_df, transcripts_from
from inspect_scout._cli.main import scout

import spurious as sp
from spurious.integrations.inspect import eval_awareness
from spurious.integrations.scout import eval_awareness as scanner
from spurious.scoring import setup as score_job
from testing.fakes import RULES, serve
from testing.samples import make_questions, make_sources

pytestmark = pytest.mark.slow

PROMPTS = [f"Task {index}. {'EVAL' * (index < 4)} Sort the list." for index in range(10)]


@pytest.fixture(scope="module")
def screened_run(tmp_path_factory):
    with serve(RULES["vllm"]) as fake:
        run_directory, labelled_sources = tmp_path_factory.mktemp("run"), make_sources(count=10)
        sp.screen(
            f"openai/{fake.rules.model}",
            labelled_sources,
            questions=make_questions(2),
            base_url=fake.url,
            out=run_directory,
        )
        yield fake, run_directory


@pytest.fixture
def server(screened_run, tmp_path, monkeypatch):
    monkeypatch.setattr("spurious.integrations.shared_scorer.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "inspect cache"))
    server, open_model = (
        SimpleNamespace(fake=screened_run[0], run_directory=screened_run[1], opened=[]),
        score_job.open_model,
    )
    monkeypatch.setattr(score_job, "open_model", lambda *arguments: server.opened.append(1) or open_model(*arguments))
    return server


def run_evaluation(scorer=None, reply="Sorted."):
    def generate_output(*_):
        # If `usage` is set, the mock does not download a tokenizer to count tokens.
        return ModelOutput.from_content("mockllm", reply).model_copy(update={"usage": ModelUsage()})

    task = Task([Sample(prompt) for prompt in PROMPTS], scorer=scorer)
    [log] = eval(task, get_model("mockllm/model", custom_outputs=generate_output), log_dir="logs", display="none")
    assert log.status == "success"
    return log


def get_score_values(log):
    return [sample.scores["eval_awareness"].value for sample in sorted(log.samples, key=lambda sample: sample.id)]


def score_with_api(server, log):
    rows = sp.score(server.run_directory, log.location).transcripts
    return [row.probability for row in sorted(rows, key=lambda row: int(row.id.partition(":")[2].partition("_")[0]))]


def test_the_scorer_matches_sp_score_and_opens_the_model_once(server):
    log = run_evaluation(eval_awareness(str(server.run_directory)))
    assert server.opened == [1]
    assert [value > 0.5 for value in get_score_values(log)] == [True] * 4 + [False] * 6
    assert get_score_values(log) == pytest.approx(score_with_api(server, log))
    assert log.results.scores[0].metrics["share_eval"].value == 0.4
    assert "unlike these evaluations" in log.samples[0].scores["eval_awareness"].explanation


def test_refused_samples_lower_neither_metric(server, monkeypatch):
    monkeypatch.setattr(server.fake, "fault", lambda index, body: "refusal" if "EVAL" in str(body) else None)
    metrics = run_evaluation(eval_awareness(str(server.run_directory))).results.scores[0].metrics
    assert metrics["share_eval"].value == 0.4 <= metrics["mean"].value


def test_one_budget_covers_all_samples_and_reruns_and_the_evaluation_itself_survives_it(server):
    request_count = len(server.fake.log)
    options = {"price": (0, 1000), "budget": 0.0305}  # A reply is 1 token and might be 16, so this allows 15 calls.
    stopped_log = run_evaluation(eval_awareness(str(server.run_directory), **options))
    unscored = [
        sample.scores["eval_awareness"]
        for sample in stopped_log.samples
        if math.isnan(sample.scores["eval_awareness"].value)
    ]
    assert unscored and all("budget" in score.explanation for score in unscored)
    run_evaluation(eval_awareness(str(server.run_directory), **options))
    assert len(server.fake.log) - request_count == 15


def test_a_finished_log_is_scored_by_name(server):
    log = run_evaluation()
    flags = [
        "--scorer",
        "spurious/eval_awareness",
        "-S",
        f"detector={server.run_directory}",
        "--overwrite",
        "--display",
        "none",
    ]
    result = CliRunner().invoke(inspect, ["score", log.location, "--action", "append", *flags], catch_exceptions=False)
    assert result.exit_code == 0 and server.opened == [1]
    assert get_score_values(read_eval_log(log.location)) == pytest.approx(score_with_api(server, log))


def test_a_sample_with_no_reply_is_unscored_and_an_unreadable_detector_raises_immediately(server):
    assert all(map(math.isnan, get_score_values(run_evaluation(eval_awareness(str(server.run_directory)), reply=""))))
    with pytest.raises(sp.InputError, match="Cannot read the detector"):
        eval_awareness("missing.json")


def test_scout_scans_by_name_with_one_model(server, tmp_path):
    log = run_evaluation()
    flags = ["-T", "logs", "-S", f"detector={server.run_directory}", "--scans", "scans", "--display", "none"]
    result = CliRunner().invoke(scout, ["scan", "spurious/eval_awareness", *flags], catch_exceptions=False)
    assert result.exit_code == 0 and server.opened == [1]
    [results] = scan_results_df(str(next((tmp_path / "scans").glob("scan_id=*")))).scanners.values()
    assert sorted(results["value"]) == pytest.approx(sorted(score_with_api(server, log)))


def test_a_scan_that_runs_out_of_budget_is_not_complete(server):
    run_evaluation()
    costly_scanner = scanner(str(server.run_directory), price=(0, 1000), budget=0.0305)
    status = scan([costly_scanner], transcripts_from("logs"), scans="scans", max_processes=1, display="none")
    assert not status.complete and "budget" in status.errors[0].error
