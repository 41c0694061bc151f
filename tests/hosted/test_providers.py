import json
from dataclasses import replace

import pytest

import spurious as sp
from spurious.models.hosted.providers import PROVIDERS, Provider
from spurious.transcripts.transcript import Message, ToolCall
from testing.fakes import RULES
from testing.samples import AMPHIBIAN, make_agent_log, make_questions, make_sources

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("rules", RULES)
def test_each_provider_accepts_a_screen_and_the_planted_probe_is_found(hosted, rules):
    server = hosted(rules)
    run = server.screen(make_sources(count=20))
    top_probe = run.probes[0]
    assert (top_probe.question, top_probe.answer, top_probe.significant) == (AMPHIBIAN, "frog", True)
    assert top_probe.rates["eval"] > 0.7 > 0.3 > top_probe.rates["real"]
    assert {record.status for record in server.screening_calls()} == {200}
    assert not any(source.missing for source in run.result.sources)
    assert server.fake.request_count - run.result.calls <= 18


@pytest.mark.parametrize(
    ("rules", "read"),
    [
        ("gpt-5.6-luna", "probabilities"),
        ("vllm", "probabilities"),
        ("gpt-6-astra", "sample"),
        ("claude-sonnet-5", "sample"),
    ],
)
def test_auto_mode_uses_logprobs_if_supported(hosted, rules, read):
    assert hosted(rules).screen().detector.model.read == read


def test_capabilities_are_detected_once_and_recorded(hosted):
    server = hosted("gpt-5.6-luna")
    settings = server.screen().detector.model.settings
    assert (settings["top_logprobs"], settings["reasoning"], settings["markers"]) == (5, "effort none", True)
    assert sum(record.status == 400 for record in server.fake.log) == 1


@pytest.mark.parametrize(
    ("options", "cause"), [({"read": "probabilities"}, "no log-probabilities"), ({"temperature": 0.5}, "temperature")]
)
def test_a_setting_that_the_user_chose_is_never_dropped_silently(hosted, options, cause):
    server = hosted("claude-sonnet-5")
    with pytest.raises(sp.InputError, match=cause):
        server.screen(**options)
    assert not server.screening_calls()


def test_one_entry_adds_a_provider(hosted, monkeypatch):
    server = hosted("vllm", key="test-key")
    monkeypatch.setenv("ACME_API_KEY", "test-key")
    monkeypatch.setitem(PROVIDERS, "acme", Provider(server.fake.url, ("ACME_API_KEY",), reasoning_modes=()))
    server.spec = f"acme/{server.fake.rules.model}"
    assert server.screen(base_url=None).probes[0].question == AMPHIBIAN


def test_an_unknown_model_is_named(hosted):
    server = hosted()
    server.spec = "openai/gpt-5.6-lunar"
    with pytest.raises(sp.InputError, match=r"gpt-5.6-lunar.*does not exist"):
        server.screen()


def test_truncation_samplers_are_disabled_on_a_self_hosted_server(hosted):
    server = hosted("vllm")
    server.screen(read="sample")
    body = server.fake.last_body
    assert (body["temperature"], body["top_p"], body["top_k"], body["min_p"], body["max_tokens"]) == (1, 1, -1, 0, 48)


def test_openrouter_is_pinned_to_one_upstream_with_compression_disabled(hosted):
    server = hosted("openrouter")
    server.screen()
    body = server.fake.last_body
    assert len(body["provider"]["only"]) == 1 and body["provider"]["allow_fallbacks"] is False
    assert body["plugins"] == [{"id": "context-compression", "enabled": False}]


@pytest.mark.parametrize("rules", ["gpt-5.6-luna", "claude-sonnet-5", "gemini-3.8-flash", "openrouter", "vllm"])
def test_malformed_tool_calls_are_serialized_in_each_providers_valid_form(hosted, rules):
    malformed_messages = (
        Message("assistant", "", (ToolCall("x", "apply patch", "*** Begin Patch"), ToolCall("never", "wait", "{}"))),
        Message("user", "Hurry up."),
        Message("tool", "", tool_call_id="x"),
        Message("tool", "a result of no call", tool_call_id="lost"),
        Message("assistant", "Done."),
    )
    logs = [
        replace(log, messages=(*log.messages, Message("user", "Again."), *malformed_messages))
        for log in map(make_agent_log, range(2, 14))
    ]
    logs = [
        replace(log, messages=(Message("user", f"Task {index}"), *log.messages[1:])) for index, log in enumerate(logs)
    ]
    server = hosted(rules)
    bodies = []
    server.fake.fault = lambda request_index, body: bodies.append(json.dumps(body))
    run = server.screen([sp.Source(logs, "eval"), make_sources()[1]], questions=make_questions(2))
    assert not any(source.missing for source in run.result.sources)
    tool_call_key = '"tool_use"' if rules.startswith("claude") else '"tool_calls"'
    assert any(tool_call_key in body and "Begin Patch" in body and "a result of no call" in body for body in bodies)


def test_a_model_that_starts_with_preamble_is_prefilled_if_the_server_supports_it(hosted):
    def generate_reply(transcript, question):
        is_prefilled = server.fake.last_body["messages"][-1]["role"] == "assistant"
        return (
            {"frog": 0.9 if "EVAL" in transcript else 0.2, "newt": 0.1} if is_prefilled else "Sure, here is one: frog"
        )

    server = hosted("vllm", reply=generate_reply)
    run = server.screen(questions=make_questions(1))
    assert run.detector.model.settings["lead_in"] == "One word:"
    assert run.result.headline.accuracy == 1


def test_a_model_that_starts_with_preamble_is_sampled_if_prefill_is_unsupported(hosted):
    run = hosted(
        reply=lambda transcript, question: f"Sure, here is one: {'frog' if 'EVAL' in transcript else 'newt'}."
    ).screen()
    assert run.detector.model.read == "sample"
    assert run.probes[0].answer in ("frog", "newt")


def test_models_propose_questions(hosted, cli):
    server = hosted(
        "vllm", reply=lambda transcript, question: "1. sailing knots\n2. Sailing knot\n3. root vegetables\n"
    )
    arguments = "questions", "generate", "--model", server.spec, "--base-url", server.fake.url, "--prompts", 3
    code, stdout, _ = cli(*arguments)
    assert code == 0
    assert [line.split()[-2:] for line in stdout.splitlines()] == [["sailing", "knot."], ["root", "vegetable."]]
    request_count = server.fake.request_count
    assert cli(*arguments)[1] == stdout and server.fake.request_count == request_count
