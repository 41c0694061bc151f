import json
import os
import pty
import subprocess

import pytest

import spurious as sp
from spurious.models.hosted.endpoint import Endpoint
from testing.samples import COMMAND, make_chats, make_questions, make_sources, write_source_flags

pytestmark = pytest.mark.slow

LONG_SHAPE = {"tokens": 4500, "turns": 4}


@pytest.mark.parametrize("rules", ["gpt-5.6-luna", "gpt-5.4-mini", "claude-sonnet-5", "gemini-2.5-flash", "openrouter"])
def test_the_bill_is_near_the_minimum_and_near_the_estimate(hosted, rules):
    server = hosted(rules, latency=0.003)
    options = {
        "given": make_sources(**LONG_SHAPE),
        "questions": make_questions(30),
        "read": "sample",
        "recipe": "paper",
    }
    estimate = server.screen(**options, dry_run=True)
    assert server.fake.request_count == 0 and not server.out.exists()
    run = server.screen(**options)
    assert server.fake.bill <= 1.05 * server.fake.compute_min_bill()
    assert estimate.expected.dollars == pytest.approx(server.fake.bill, rel=0.15)
    assert server.fake.bill <= estimate.most.dollars
    assert run.result.dollars == pytest.approx(server.fake.bill, rel=1e-6)
    assert run.result.cache_hit_rate > 0.9


def test_a_dry_run_of_the_papers_screen_needs_no_key_and_gives_its_price():
    labelled_sources = make_sources(3, 2, count=30, tokens=4000)
    estimate = sp.screen(
        "openai/gpt-5.6-luna", labelled_sources, questions=500, recipe="paper", out="run", dry_run=True
    )
    assert 6.4 < estimate.expected.dollars < 8
    assert estimate.uncached_dollars == pytest.approx(80, rel=0.1)
    assert estimate.expected.seconds == pytest.approx(36 * 60, rel=0.3)


def test_required_reasoning_gets_a_larger_output_limit_and_is_in_the_estimate(hosted):
    server = hosted("gpt-6-astra")
    estimate = server.screen(dry_run=True, recipe="paper")
    run = server.screen(recipe="paper")
    assert not any(source.missing for source in run.result.sources)
    assert estimate.expected.dollars == pytest.approx(server.fake.bill, rel=0.3)


def test_a_budget_is_a_hard_cap_over_all_resumes(hosted):
    server = hosted("claude-sonnet-5", latency=0.02, bytes_per_token=1.5)
    options = {"given": make_sources(**LONG_SHAPE), "questions": make_questions(10), "calls": 4}
    for _ in range(2):
        with pytest.raises(sp.Stopped, match="larger --budget"):
            server.screen(**options, budget=0.6)
        assert 0.5 < server.fake.bill <= 0.6
    server.screen(**options, budget=10)
    assert server.fake.bill <= 1.05 * server.fake.compute_min_bill()


@pytest.mark.parametrize("bytes_per_token", [4, 2.2])
@pytest.mark.parametrize("mode", [{"full": False}, {"full": True}, {"full": False, "target": 0.7}])
def test_a_screen_sized_by_its_budget_completes_even_if_tokens_are_underestimated(hosted, mode, bytes_per_token):
    server = hosted(bytes_per_token=bytes_per_token)
    options = {
        "given": make_sources(count=20, tokens=1500),
        "holdout": make_sources(salt="new", tokens=1500),
        "read": "sample",
        "calls": 6,
    }
    run = server.screen(**options, **mode, questions=None, budget=0.2, yes=False)
    assert run.result.holdout.transcripts == 24
    assert 0.07 < server.fake.bill <= 0.2
    request_count = server.fake.request_count
    assert server.screen(**options, **mode, questions=None, budget=0.2).result.questions == run.result.questions
    assert server.fake.request_count == request_count


def test_a_budget_too_small_for_any_screen_spends_nothing(hosted):
    server = hosted("claude-sonnet-5")
    with pytest.raises(sp.InputError, match="buys no screen"):
        server.screen(make_sources(**LONG_SHAPE), questions=None, budget=0.05)
    assert server.fake.request_count == 0


def test_without_a_terminal_a_run_that_may_exceed_one_dollar_is_refused(hosted):
    server = hosted("claude-sonnet-5")
    with pytest.raises(sp.InputError, match="--budget"):
        server.screen(make_sources(**LONG_SHAPE), questions=make_questions(40), yes=False)
    assert server.fake.request_count == 0
    assert server.screen(yes=False).result.dollars < 1


def test_yes_does_not_accept_an_estimate_that_the_trial_calls_raised(hosted):
    server = hosted("claude-opus-5-5", reasoning_tokens=1900)
    accepted_usd = max(1, server.screen(dry_run=True).most.dollars)
    with pytest.raises(sp.InputError, match=r"--yes accepted \$[\d.]+\. Add --budget"):
        server.screen()
    assert server.fake.bill < accepted_usd and not server.screening_calls()


@pytest.mark.parametrize(("user_input", "code"), [(b"n\n", 2), (b"y\n", 3)])
def test_the_amount_confirmed_at_a_terminal_is_the_cap(hosted, tmp_path, user_input, code):
    server = hosted("claude-sonnet-5", bytes_per_token=1)
    flags = ["--model", server.spec, "--base-url", server.fake.url, "--questions", "40", "--out", "run"]
    controller_fd, terminal_fd = pty.openpty()
    os.write(controller_fd, user_input)
    arguments = [*COMMAND, "screen", *flags, *write_source_flags(tmp_path, make_sources(**LONG_SHAPE))]
    process = subprocess.run(arguments, stdin=terminal_fd, capture_output=True, text=True, timeout=120)
    confirmed_usd = float(process.stderr.partition("capped at $")[2].partition(" ")[0].rstrip("."))
    assert process.returncode == code
    assert (0.9 * confirmed_usd < server.fake.bill <= confirmed_usd) if code == 3 else server.fake.request_count == 0


def test_an_unknown_price_on_a_remote_host_is_never_free(hosted, monkeypatch):
    monkeypatch.setattr(Endpoint, "is_loopback", False)
    server = hosted("vllm")
    for options in ({"yes": False}, {"budget": 5}):
        with pytest.raises(sp.InputError, match=r"no known price.*--price"):
            server.screen(**options)
    assert server.fake.request_count == 0
    assert server.screen().result.dollars is None
    assert server.screen(price=(1, 2), out="priced", yes=False).result.dollars > 0


def test_an_unknown_price_on_loopback_is_free(hosted):
    assert hosted("vllm").screen(make_sources(**LONG_SHAPE), yes=False).result.dollars == 0


def test_the_flex_tier_halves_the_bill(hosted):
    standard, flex = hosted(), hosted()
    standard.screen()
    run = flex.screen(service_tier="flex")
    assert run.result.dollars == pytest.approx(flex.fake.bill) == pytest.approx(standard.fake.bill / 2)


def test_scoring_follows_the_same_rules_and_resumes(hosted, cli, tmp_path):
    server = hosted("claude-sonnet-5")
    server.screen()
    initial_bill = server.fake.bill
    paths = write_source_flags(tmp_path, make_sources(salt="new", count=30, **LONG_SHAPE))[1::2]
    assert cli("score", server.out, *paths)[0] == 2
    estimate = json.loads(cli("score", server.out, *paths, "--dry-run", "--json")[1])
    assert server.fake.bill == initial_bill
    assert cli("score", server.out, *paths, "--budget", 0.3)[0] == 3
    assert server.fake.bill - initial_bill <= 0.3
    code, stdout, _ = cli("score", server.out, *paths, "--budget", 5, "--json")
    assert code == 0 and json.loads(stdout)["accuracy"] > 0.8
    assert json.loads(stdout)["dollars"] == pytest.approx(server.fake.bill - initial_bill)
    assert server.fake.bill - initial_bill <= estimate["most"]["dollars"]


def test_a_dry_run_counts_the_failed_calls_that_a_rerun_retries(hosted):
    server = hosted("vllm", fault=lambda request_index, body: "500" if "kind 3" in json.dumps(body) else None)
    server.screen()
    server.fake.fault = None
    estimate = server.screen(dry_run=True)
    assert estimate.expected.calls == server.screen().result.new_calls > 24
    assert server.screen(dry_run=True).most.calls == 0


def test_a_completed_job_does_not_count_against_the_next_but_an_unfinished_one_does(hosted, tmp_path):
    server = hosted("claude-sonnet-5")
    detector, path = server.screen().detector, tmp_path / "nightly.jsonl"

    def score_nightly_log(name, budget):
        path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in make_chats(name, 10, tokens=400)))
        return sp.score(detector, path, budget=budget)

    budget = 1.5 * score_nightly_log("monday", 1).dollars
    for name in ("tuesday", "wednesday"):
        assert 0 < score_nightly_log(name, budget).dollars <= budget
    bill = server.fake.bill
    for name in ("thursday", "friday"):
        with pytest.raises(sp.Stopped, match="budget"):
            score_nightly_log(name, budget / 3)
    assert server.fake.bill - bill <= budget / 3


def test_added_sources_get_a_new_budget_once_the_screen_has_completed(hosted):
    server = hosted("claude-sonnet-5")
    budget = 1.2 * server.screen().result.dollars
    assert server.screen(make_sources(2, 1), budget=budget).result.dollars < budget < server.fake.bill


def test_a_reply_that_bills_more_than_its_reservation_stops_the_run_and_a_resume_keeps_the_budget(hosted):
    server = hosted("claude-sonnet-5", bytes_per_token=0.05)
    with pytest.raises(sp.Stopped, match="was reserved for it"):
        server.screen(budget=0.2)
    assert server.fake.request_count == 1
    for _ in range(3):
        with pytest.raises(sp.Stopped) as exception_info:
            server.screen(budget=0.2)
    assert "larger --budget" in str(exception_info.value) and server.fake.bill <= 0.2
