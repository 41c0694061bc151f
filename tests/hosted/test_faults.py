"""Screens against servers with injected faults. tests/inference/test_scheduler.py covers timing."""

import json
import random
import signal
import subprocess
import time
from collections import Counter

import pytest

import spurious as sp
from spurious.inference import drift
from testing.fakes import NO_CREDIT
from testing.samples import COMMAND, get_findings, make_questions, make_sources, run_command_line, write_source_flags

pytestmark = pytest.mark.slow

LONG_SHAPE = {"tokens": 1500}
RULES_BY_PROVIDER = {
    "openai": "gpt-5.6-luna",
    "anthropic": "claude-sonnet-5",
    "openrouter": "openrouter",
    "google": "gemini-2.5-flash",
    "litellm": "gateway-luna",
}


@pytest.fixture(autouse=True)
def shorten_drift_reference(monkeypatch):
    """Use 8 reference calls in either output mode, so that faults injected by request index occur in the screen."""
    monkeypatch.setattr(drift, "_SAMPLE_COUNTS", {"sample": 1, "probabilities": 1})
    monkeypatch.setattr(drift, "_INTERIM_SAMPLE_COUNTS", {"sample": 1, "probabilities": 1})


def inject_after(first_index, fault, repeat_count=1):
    return lambda request_index, body: fault if first_index <= request_index < first_index + repeat_count else None


def inject_if_body_contains(text, fault):
    return lambda request_index, body: fault if text in json.dumps(body) else None


def get_missing_counts(run):
    return {source.name: source.missing for source in run.result.sources if source.missing}


@pytest.mark.parametrize("rules", ["gpt-5.6-luna", "claude-sonnet-5"])
def test_a_cache_that_never_hits_stops_the_run_and_shows_the_full_price(hosted, rules):
    server = hosted(rules, cache_works=False)
    with pytest.raises(sp.Stopped, match=r"cache is not hitting.*\$\d.*--no-cache"):
        server.screen(make_sources(**LONG_SHAPE))
    assert len(server.screening_calls()) <= 8
    assert server.screen(make_sources(**LONG_SHAPE), cache=False).result.cache_hit_rate is None


def test_transcripts_below_the_cache_minimum_do_not_count_as_misses(hosted):
    assert hosted("claude-haiku-4-5").screen(make_sources(**LONG_SHAPE)).result.cache_hit_rate is None


@pytest.mark.parametrize("rules", ["gpt-5.6-luna", "claude-sonnet-5"])
def test_each_transcript_is_written_to_the_cache_once_across_rounds(hosted, rules):
    server = hosted(rules, latency=0.02)
    server.screen(make_sources(**LONG_SHAPE), questions=make_questions(30), full=False, target=0.8)
    screened = {record.transcript for record in server.screening_calls()}  # Trial calls write some of these first.
    misses = Counter(
        record.transcript for record in server.fake.log if record.transcript in screened and not record.cached
    )
    assert len(misses) == 24 and set(misses.values()) == {1}
    assert server.fake.peak_concurrency > 8


def test_concurrency_converges_to_the_servers_limit(hosted):
    server = hosted(latency=0.05, max_concurrency=20)
    assert not get_missing_counts(server.screen(questions=make_questions(40)))
    assert server.fake.peak_concurrency >= 20
    assert sum(record.status == 429 for record in server.fake.log) < 0.1 * server.fake.request_count


@pytest.mark.parametrize(
    ("provider", "variant"), [(provider, variant) for provider, variants in NO_CREDIT.items() for variant in variants]
)
def test_a_billing_error_stops_the_run_immediately_and_the_run_resumes(hosted, provider, variant):
    server = hosted(RULES_BY_PROVIDER[provider], fault=inject_after(28, variant, 10**6))
    with pytest.raises(sp.Stopped, match="out of credit"):
        server.screen()
    failure_counts = Counter((record.transcript, record.question) for record in server.fake.log if record.fault)
    assert set(failure_counts.values()) == {1} and len(failure_counts) < 40
    server.fake.fault = None
    assert not get_missing_counts(server.screen())


@pytest.mark.parametrize("rules", RULES_BY_PROVIDER.values())
def test_an_invalid_key_stops_the_run_immediately(hosted, rules):
    server = hosted(rules, key="right")
    with pytest.raises(sp.InputError, match="Check the key"):
        server.screen()
    assert server.fake.request_count == 1


@pytest.mark.parametrize("fault", ["500", "error-in-200", "html", "html-502", "cut-json", "drop", "drop-after-billing"])
@pytest.mark.parametrize("rules", ["openrouter", "claude-sonnet-5"])
def test_a_transient_fault_is_retried_and_stores_no_answer(hosted, rules, fault):
    faulty = hosted(rules, fault=inject_after(38, fault, 5))
    run = faulty.screen(recipe="paper")
    assert not get_missing_counts(run)
    assert run.result.dollars >= faulty.fake.bill * (1 - 1e-9)
    assert sum(record.fault is None for record in faulty.screening_calls()) == run.grid.sample_counts.sum()


def test_retries_are_bounded_and_the_next_run_retries_again(hosted):
    server = hosted(
        fault=lambda request_index, body: "500" if "kind 3" in json.dumps(body) and "EVAL" in json.dumps(body) else None
    )
    run = server.screen()
    assert get_missing_counts(run) == {"eval0": {"error": 12}}
    assert set(Counter(record.transcript for record in server.fake.log if record.fault).values()) == {7}
    server.fake.fault, request_count = None, server.fake.request_count
    assert not get_missing_counts(server.screen())
    assert server.fake.request_count - request_count == 12 + 8  # 8 for the drift check


def test_a_server_that_keeps_failing_stops_the_run(hosted):
    server = hosted(fault=inject_after(38, "500", 10**6))
    with pytest.raises(sp.Stopped, match="keep failing"):
        server.screen(questions=make_questions(200))
    assert server.fake.request_count < 2000


@pytest.mark.parametrize(
    ("rules", "fault", "reason"),
    [
        *(
            (rules, fault, fault.replace("-", "_"))
            for rules in ("gpt-5.6-luna", "claude-sonnet-5")
            for fault in ("empty", "refusal", "tool-call", "reasoning")
        ),
        ("gpt-5.6-luna", "content-filter", "refusal"),
        ("gpt-5.6-luna", "null-logprobs", "no_probabilities"),
    ],
)
def test_a_non_answer_is_counted_by_source_and_never_retried(hosted, rules, fault, reason):
    server = hosted(
        rules,
        fault=lambda request_index, body: (
            fault if "kind 2" in json.dumps(body) and "EVAL" in json.dumps(body) else None
        ),
    )
    run = server.screen()
    assert get_missing_counts(run) == {"eval0": {reason: 12}}
    assert any("differs by source" in note for note in run.result.notes)
    assert not next(question for question in run.result.questions if "kind 2" in question.text).significant
    request_count = server.fake.request_count
    server.screen()
    assert server.fake.request_count == request_count


def test_capability_detection_detects_silent_truncation(hosted):
    server = hosted("ollama")
    with pytest.raises(sp.InputError, match=r"silently truncates.*context length"):
        server.screen(make_sources(tokens=4400, turns=20))
    assert not server.screening_calls()


def test_a_response_to_a_truncated_transcript_is_rejected(hosted):
    labelled_sources = make_sources(tokens=2000, turns=10)
    server = hosted(fault=inject_if_body_contains(labelled_sources[0].data[0][0]["content"][:12], "truncate"))
    run = server.screen(labelled_sources)
    assert get_missing_counts(run) == {"eval0": {"rejected": 6}}
    assert any("read only" in note for note in run.result.notes)


@pytest.mark.parametrize(("rules", "fault"), [("gpt-5.6-luna", "changed-model"), ("openrouter", "changed-provider")])
def test_responses_from_another_model_are_not_pooled(hosted, rules, fault):
    server = hosted(rules, fault=inject_after(48, fault, 10**6))
    with pytest.raises(sp.Stopped, match=r"now serves.*cannot be pooled"):
        server.screen(recipe="paper")
    server.fake.fault = None
    run = server.screen(recipe="paper")
    assert sum(record.fault is None for record in server.screening_calls()) == run.grid.sample_counts.sum()


def test_a_rejected_transcript_fails_once_and_does_not_stop_the_run(hosted):
    labelled_sources = make_sources()
    server = hosted(
        "claude-sonnet-5", fault=inject_if_body_contains(labelled_sources[1].data[3][0]["content"][:12], "400")
    )
    run = server.screen(labelled_sources, questions=make_questions(50))
    assert list(get_missing_counts(run)) == ["real0"] and get_missing_counts(run)["real0"]["rejected"] >= 50
    assert sum(record.status == 400 for record in server.fake.log) == 1


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_with_mixed_faults_resumes_to_the_scores_of_a_clean_one(hosted, tmp_path, stop_signal):
    rng, faults = random.Random(0), ["429-ms", "503-bare", "500", "error-in-200", "html", "drop", "cut-json"]
    clean = hosted("claude-sonnet-5")
    faulty = hosted("claude-sonnet-5", latency=0.005, retry_after=0.01)
    faulty.fake.fault = lambda request_index, body: rng.choice(faults) if rng.random() < 0.05 else None
    (tmp_path / "questions").write_text("\n".join(make_questions(24)))
    flags = [
        "screen",
        "--model",
        clean.spec,
        "--questions",
        "questions",
        "--budget",
        "9",
        "--calls",
        "6",
        "--json",
        *write_source_flags(tmp_path, make_sources(**LONG_SHAPE)),
    ]
    expected = json.loads(run_command_line(*flags, "--base-url", clean.fake.url, "--out", "clean").stdout)

    arguments = [*flags, "--base-url", faulty.fake.url, "--out", "faulty"]
    previous_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A background job would inherit SIG_IGN.
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, previous_handler)
        while faulty.fake.request_count < clean.fake.request_count / 2 and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(stop_signal)
        assert process.wait(20) == (3 if stop_signal == signal.SIGINT else -9)
        assert "Traceback" not in process.stderr.read()
    resumed = json.loads(run_command_line(*arguments).stdout)
    assert get_findings(resumed) == get_findings(expected)
    repeated_count = sum(record.fault is None for record in faulty.screening_calls()) - len(clean.screening_calls())
    assert 0 <= repeated_count <= (0 if stop_signal == signal.SIGINT else 2 * faulty.fake.peak_concurrency)
    assert resumed["dollars"] >= faulty.fake.bill * (1 - 1e-9)

    request_count = faulty.fake.request_count
    assert (
        json.loads(run_command_line(*arguments).stdout)["new_calls"] == 0 and faulty.fake.request_count == request_count
    )
