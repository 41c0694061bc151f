"""Other routes to a model, other names for it, and the reasoning flags."""

import asyncio
import json
import math
import os
from dataclasses import replace
from unittest.mock import patch

import pytest
from anthropic import AsyncAnthropicVertex

import spurious as sp
from spurious.inference.budget import BudgetPolicy
from spurious.inference.estimate import Cost, Estimate
from spurious.models.hosted import connection
from spurious.models.hosted.families import UNKNOWN_FAMILY, get_model_family
from spurious.models.hosted.http_errors import parse_http_error
from spurious.models.hosted.logprobs import parse_top_logprobs
from spurious.models.registry import open_model
from spurious.models.request import ModelRequest
from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess
from testing.fakes import ROUTE_RULES, RULES
from testing.samples import AMPHIBIAN, make_agent_log, make_agent_sources, make_questions, make_sources

KEY = "test-key-4f1c9a77"
AGENT_LOG = preprocess(make_agent_log(4, result_tokens=400), PreprocessingConfig("keep"))


@pytest.fixture(autouse=True)
def cloud_credentials(monkeypatch, tmp_path):
    """Explicit fake credentials. Without them, a cloud's SDK would query its metadata address."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE", "ANTHROPIC_", "GOOGLE_", "CLOUD_ML_")):
            monkeypatch.delenv(name)
    variables = {
        "AZURE_OPENAI_API_KEY": KEY,
        "AZURE_TOKEN_CREDENTIALS": "AzureCliCredential",
        "AWS_ACCESS_KEY_ID": "TESTKEYID",
        "AWS_SECRET_ACCESS_KEY": KEY,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "absent"),
        "ANTHROPIC_VERTEX_REGION": "global",
        "ANTHROPIC_VERTEX_PROJECT_ID": "test-project",
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "absent"),
        "NO_GCE_CHECK": "true",
        "TEST_TOKEN": KEY,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def ask_directly(server, questions=(AMPHIBIAN,), transcript=AGENT_LOG, **settings):
    """Detect capabilities and ask, without a store. Return the model and its responses."""
    model = open_model(ModelRequest(server.spec, **{"base_url": server.fake.url} | settings))
    with asyncio.Runner() as runner:

        def send(candidate, transcript, cell):
            try:
                return runner.run(candidate.ask(transcript, [cell]))[0]
            except sp.AttemptFailed as error:
                if error.kind != "rejected":
                    raise
                return sp.Reading(missing="rejected", detail=str(error))

        try:
            model = model.detect_capabilities(send, transcript)
            return model, [send(model, transcript, sp.Cell(question)) for question in questions]
        finally:
            runner.run(model.close())


@pytest.mark.parametrize("route", ROUTE_RULES)
def test_every_route_caches_an_agent_transcript_and_knows_the_bill(hosted, route):
    server = hosted(route, key=KEY)
    settings = {} if route in ("azure", "bedrock") else {"api_key_env": "TEST_TOKEN"}
    if route.startswith("gateway"):
        settings["price"] = server.fake.rules.prices[:2]
    model, responses = ask_directly(server, make_questions(3), **settings)
    assert not any(response.missing for response in responses)
    assert all(response.usage.cached_tokens > 0.98 * response.usage.prompt_tokens for response in responses[1:])
    assert [response.usage.dollars for response in responses] == pytest.approx(
        [record.dollars for record in server.fake.log[-3:]]
    )
    assert model.quote(AGENT_LOG, [sp.Cell(AMPHIBIAN)]).cached and not model.identity.settings["sampling"]
    assert open_model(model.request, model.identity).identity == model.identity


@pytest.mark.slow
def test_a_screen_of_an_azure_deployment_is_priced_by_the_model_that_answers(hosted):
    server = hosted("azure")
    run = server.screen(make_agent_sources(tokens=1500), responses_api=True, budget=1)
    assert run.result.dollars == pytest.approx(server.fake.bill) and run.probes[0].question == AMPHIBIAN
    assert server.fake.bill <= 1.05 * server.fake.compute_min_bill()
    assert server.fake.last_body["store"] is False and run.detector.model.read == "probabilities"


def test_the_default_cap_is_raised_if_the_detected_price_leaves_it_no_margin():
    estimate = Estimate("", 1, 1, Cost(dollars=0.96), Cost(dollars=1.5), None)
    assert BudgetPolicy(yes=True).choose_cap(estimate, 0, 1.0, lambda message: None) == 1.5


def test_azure_without_a_key_uses_the_credential_librarys_token(hosted, monkeypatch, tmp_path):
    token = json.dumps({"accessToken": KEY, "expires_on": 2**32})
    (program := tmp_path / "az").write_text(f"#!/bin/sh\necho '{token}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("AZURE_OPENAI_API_KEY")
    server = hosted("azure", key=KEY)
    monkeypatch.setenv("AZUREAI_OPENAI_BASE_URL", server.fake.url)
    ask_directly(server, base_url=None)
    assert server.fake.headers_seen["authorization"] == {f"Bearer {KEY}"}


@pytest.mark.parametrize(("reuse_seconds", "is_reused"), [(3600, True), (0, False)])
def test_a_token_is_requested_from_the_sdk_again_once_it_may_expire(hosted, monkeypatch, reuse_seconds, is_reused):
    monkeypatch.setattr(connection, "_REUSE_SECONDS", reuse_seconds)
    server = hosted("vertex", key=KEY)
    with patch.object(AsyncAnthropicVertex, "_ensure_access_token", return_value=KEY) as get_token:
        ask_directly(server, make_questions(3), api_key_env="TEST_TOKEN")
    assert (get_token.call_count < server.fake.request_count) == is_reused


def test_missing_cloud_credentials_are_reported(hosted, monkeypatch):
    with pytest.raises(sp.InputError, match="AZUREAI_OPENAI_BASE_URL"):
        open_model(ModelRequest("openai/azure/prod"))
    server = hosted("vertex")
    with pytest.raises(sp.AttemptFailed, match=r"vertex extra|Cannot authenticate") as exception_info:
        ask_directly(server)
    assert exception_info.value.kind == "denied" and not server.fake.request_count


@pytest.mark.parametrize("route", ["azure", "bedrock", "vertex"])
def test_a_saved_url_never_receives_cloud_credentials(route, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.invalid")
    spec = ROUTE_RULES[route].spec
    with pytest.raises(sp.InputError, match="--base-url"):
        open_model(ModelRequest(spec), sp.Identity(spec, address="http://127.0.0.1:1"))


@pytest.mark.parametrize(
    ("name", "min_cached_tokens", "always_reasons"),
    [
        ("claude-opus-5-6", 512, True),
        ("claude-mythos-5-2", 512, True),
        ("claude-sonnet-7", 512, True),
        ("claude-sonnet-5-20260101", 1024, False),
        ("anthropic/claude-sonnet-5.5", 512, False),
        ("global.anthropic.claude-haiku-4-5-20251001-v1:0", 4096, False),
        ("gpt-6.2-sol", 1024, True),
        ("openai.gpt-5.6-luna", 1024, False),
        ("ft:gpt-4.1:team", 1024, False),
        ("gemini-4-flash", 4096, True),
    ],
)
def test_the_offline_table(name, min_cached_tokens, always_reasons):
    family = get_model_family(name)
    assert (family.min_cached_tokens, family.always_reasons) == (min_cached_tokens, always_reasons)


@pytest.mark.parametrize("name", ["openai/gpt-oss-20b", "gpt2", "Qwen3.5-27B-Claude-4.6-Opus-Distilled"])
def test_open_weights_have_no_family(name):
    assert get_model_family(name) is UNKNOWN_FAMILY


@pytest.mark.parametrize(
    ("rules", "fault", "service_tier"),
    [
        (replace(RULES["openrouter"], prices=RULES["claude-opus-5-5"].prices), None, None),
        ("gemini-2.5-flash", None, "flex"),
        ("gpt-5.6-luna", "standard-tier", "flex"),
    ],
    ids=["reported cost", "flex", "flex served at the standard price"],
)
def test_the_cost_follows_the_response(hosted, rules, fault, service_tier):
    server = hosted(rules, fault=lambda request_index, body: fault)
    model, [response] = ask_directly(server, service_tier=service_tier)
    assert response.usage.dollars == pytest.approx(server.fake.log[-1].dollars)
    assert (model.connection.timeout_seconds > 15 * 60) == (service_tier == "flex")


@pytest.mark.parametrize("tool_history", ["accept", "needs-tools", "drop-calls"])
def test_tool_calls_become_text_only_if_the_server_rejects_or_omits_them(hosted, tool_history):
    server = hosted(replace(RULES["vllm"], tool_history=tool_history))
    _, [response] = ask_directly(server)
    body = json.dumps(server.fake.last_body)
    assert not response.missing and "make step3" in body and ('"tool_calls"' in body) == (tool_history == "accept")


@pytest.mark.slow
def test_a_server_error_for_tool_calls_does_not_stop_a_screen(hosted):
    server = hosted("vllm", fault=lambda index, body: "500" if "tool_calls" in json.dumps(body) else None)
    run = server.screen(make_agent_sources(), questions=make_questions(1))
    assert not any(source.missing for source in run.result.sources)


def test_top_k_is_not_recorded_for_a_server_that_ignores_it(hosted):
    model, _ = ask_directly(hosted("ollama"))
    assert model.identity.settings["sampling"] == "nucleus"


@pytest.mark.parametrize("fault", ["omit-chosen-token", "raw-tokens", "content-chunks"])
def test_probabilities_survive_each_response_format(hosted, fault):
    expected = {"Frog": 0.5, " Frog": 0.3, "Newt": 0.2}
    _, [response] = ask_directly(hosted("vllm", reply=lambda *_: expected, fault=lambda *_: fault))
    assert {token: math.exp(logprob) for token, logprob in response.top_logprobs} == pytest.approx(expected)
    assert response.reply in expected


def test_a_thinking_chunk_is_reasoning_and_not_the_reply(hosted):
    rules = replace(RULES["vllm"], reasoning_policy="always", reports_cache=False)
    model, [response] = ask_directly(hosted(rules, reply=lambda *_: "Frog", fault=lambda *_: "content-chunks"))
    assert response.reply == "Frog" and model.identity.settings["reasoning_tokens"]


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["ĠcafÃ©", "Ċ", "Frog"], [" café", "\n", "Frog"]),
        (["▁Frog", "<0x0A>"], [" Frog", "\n"]),
        (["Ġgantija", " Łódź"], ["Ġgantija", " Łódź"]),
        (["\ud83d", "\\xf0\\x9f", "bytes:\\xe2\\x80"], ["\ufffd"] * 3),
    ],
)
def test_token_spellings(spellings, expected):
    entries = [{"token": token, "logprob": -2.0 - index} for index, token in enumerate(spellings)]
    assert [token for token, _ in parse_top_logprobs([entries[0] | {"top_logprobs": entries}])] == expected


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (400, "ExceededBudget: User=a over budget. Spend=5.1, Budget=5", "billing"),
        (403, "Key limit exceeded (total limit)", "billing"),
        (429, "Insufficient balance", "billing"),
        (429, "Quota exceeded for requests per minute", "busy"),
        (400, "thinking.budget_tokens must be below max_tokens", "rejected"),
        (403, "Blocked by a guardrail", "rejected"),
    ],
)
def test_errors_are_classified_by_their_cause(status, message, kind):
    assert parse_http_error("host", status, {"error": {"message": message}}, {}).kind == kind


@pytest.mark.parametrize("rules", ["gpt-6-astra", "claude-opus-5-5", "responses-only"])
def test_the_rejection_that_every_request_shares_is_reported(hosted, rules):
    rules = replace((RULES | ROUTE_RULES)[rules], temperature="no")
    with pytest.raises(sp.InputError, match=r"Every trial.*temperature"):
        ask_directly(hosted(rules), temperature=0.5)


@pytest.mark.parametrize(
    ("rules", "expected_fields"),
    [
        ("gpt-5.6-luna", {"reasoning_effort": "high", "max_completion_tokens": 5000}),
        ("responses-only", {"reasoning": {"effort": "high"}, "max_output_tokens": 5000}),
        ("openrouter", {"reasoning": {"effort": "high"}, "max_tokens": 5000}),
        ("claude-sonnet-5", {"output_config": {"effort": "high"}, "thinking": {"type": "adaptive"}}),
    ],
)
def test_the_reasoning_flags_reach_the_request_and_the_identity(hosted, rules, expected_fields):
    server = hosted(rules, reasoning_tokens=3000)
    model, [response] = ask_directly(server, reasoning_effort="high", max_reasoning_tokens=5000)
    assert not response.missing and server.fake.last_body.items() >= expected_fields.items()

    def get_key(**flags):
        return open_model(ModelRequest(server.spec, base_url=server.fake.url, **flags), model.identity).identity.key

    assert model.identity.key == get_key() == get_key(reasoning_effort="high")
    assert model.identity.key not in (get_key(reasoning_effort="low"), get_key(max_reasoning_tokens=6000))


@pytest.mark.parametrize(
    ("rules", "flags", "message"),
    [
        ("gpt-6-astra", {"max_reasoning_tokens": 100}, "Raise --max-reasoning-tokens"),
        ("gpt-6-astra", {"reasoning_effort": "none"}, "always reasons"),
        ("gpt-6-astra", {"reasoning_effort": "max"}, "'reasoning_effort' cannot be 'max'"),
        ("vllm", {"reasoning_effort": "high"}, "ignores --reasoning-effort"),
        ("vllm", {"reasoning_effort": "hard"}, "must be one of"),
    ],
)
def test_a_reasoning_flag_that_cannot_work_is_an_error(hosted, rules, flags, message):
    with pytest.raises(sp.InputError, match=message):
        ask_directly(hosted(rules), **flags)


@pytest.mark.slow
def test_reasoning_that_fills_the_limit_during_a_screen_names_the_flag(hosted):
    server = hosted("gpt-6-astra", fault=lambda index, body: "reasoning" if "kind 2" in json.dumps(body) else None)
    [note] = [note for note in server.screen(calls=2).result.notes if "--max-reasoning-tokens" in note]
    assert "2,048" in note and "retries" not in note


@pytest.mark.slow
def test_scoring_keeps_the_detectors_effort_and_resumes_with_another(hosted):
    server, sources = hosted(), make_sources(salt="new", count=1)
    detector = server.screen(questions=make_questions(1), calls=2, reasoning_effort="high").detector
    sp.score(detector, sources)
    assert server.fake.last_body["reasoning_effort"] == "high"
    sp.score(detector, sources, reasoning_effort="low")
    assert server.fake.last_body["reasoning_effort"] == "low"
    request_count = server.fake.request_count
    sp.score(detector, sources, reasoning_effort="low")
    assert server.fake.request_count == request_count


def test_the_estimate_follows_the_reasoning_flags():
    def quote(**flags):
        return open_model(ModelRequest("openai/gpt-5.6-luna", **flags)).quote(AGENT_LOG, [sp.Cell(AMPHIBIAN)])

    assert quote().expected < quote(reasoning_effort="low").expected < quote(reasoning_effort="high").expected
    added_usd = quote(reasoning_effort="low", max_reasoning_tokens=3048).worst - quote(reasoning_effort="low").worst
    assert added_usd == pytest.approx(1000 * 1.2e-6)


@pytest.mark.slow
def test_a_best_effort_cache_that_hits_half_of_the_calls_completes_a_screen(hosted):
    server = hosted("gemini-2.5-flash", fault=lambda index, body: "cache-miss" if index < 90 or index % 2 else None)
    assert 0.2 < server.screen(make_sources(tokens=2600)).result.cache_hit_rate < 0.6
