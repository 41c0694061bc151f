"""The fakes reject and bill as the providers document, as seen through the official SDKs."""

import json
import math
import re
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import openai
import pytest

from testing.fakes import NO_CREDIT, RULES, serve

LONG_TEXT = "word" * 2994  # with the reply and both messages' overhead, a transcript of 3,001 tokens
TRANSCRIPT_TOKENS, QUESTION_TOKENS = 3001, 4
LUNA_FIELDS = {"reasoning_effort": "none", "prompt_cache_options": {"mode": "explicit"}}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
NO_THINKING = {"thinking": {"type": "disabled"}}
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading certificates is slow, and loopback needs none
STATUS_ERRORS = (openai.APIStatusError, anthropic.APIStatusError)


def make_user_message(content):
    return {"role": "user", "content": content}


def make_assistant_message(content):
    return {"role": "assistant", "content": content}


def make_text_part(text, **marker):
    return {"type": "text", "text": text, **marker}


def make_messages(question="Q?", transcript=LONG_TEXT, **marker):
    make_message = make_user_message if marker == BREAKPOINT else make_assistant_message  # where it takes effect
    return [make_user_message(transcript), make_message([make_text_part("Ok", **marker)]), make_user_message(question)]


def make_tool_use(id="a", input=None):
    return make_assistant_message([{"type": "tool_use", "id": id, "name": "f", "input": input or {}}])


def make_tool_call(id="a"):
    function = {"name": "f", "arguments": "{}"}
    return make_assistant_message(None) | {"tool_calls": [{"id": id, "type": "function", "function": function}]}


TOOL_RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "1"}


@contextmanager
def connect_to_fake(rules_name, **options):
    rules = RULES[rules_name]
    sdk, client_class = (anthropic, anthropic.Anthropic) if rules.provider == "anthropic" else (openai, openai.OpenAI)
    http = sdk.DefaultHttpxClient(verify=NO_CERTIFICATES, trust_env=False)
    with (
        serve(rules, **options) as fake,
        client_class(base_url=fake.url, api_key="k", max_retries=0, http_client=http) as client,
    ):

        def send_request(messages=None, **extra):
            request = {"model": rules.model, "messages": messages or make_messages(), "extra_body": extra}
            if sdk is anthropic:
                return client.messages.create(max_tokens=500, **request)
            return client.chat.completions.create(**request)

        yield fake, send_request


@pytest.mark.parametrize("rules_name", RULES)
def test_every_fake_responds_in_the_sdks_schema_and_validates_the_key(rules_name):
    with connect_to_fake(rules_name, key="k") as (fake, send_request):
        reply = send_request()
        type(reply).model_validate(reply.to_dict())
        fake.key = "other"
        with pytest.raises(STATUS_ERRORS) as exception_info:
            send_request()
    assert "key not valid" in str(exception_info.value.body)


@pytest.mark.parametrize(
    ("rules_name", "messages", "extra", "error_pattern"),
    [
        ("gpt-5.6-luna", None, {"top_k": 1}, "top_k"),
        ("gpt-5.6-luna", None, {"n": 1}, "parameter: 'n'"),
        ("gpt-5.6-luna", None, {"max_tokens": 5}, "max_tokens"),
        ("gpt-5.6-luna", None, {"temperature": 0}, "temperature"),
        ("gpt-5.6-luna", None, {"logprobs": True}, "logprobs"),
        ("gpt-5.6-luna", None, LUNA_FIELDS | {"logprobs": True, "top_logprobs": 6}, "top_logprobs"),
        ("gpt-5.6-luna", [make_user_message("a"), make_tool_call(), make_user_message("b")], {}, "directly after"),
        ("gpt-5.6-luna", [make_user_message("a"), make_tool_call("x" * 41)], {}, "call id"),
        ("gpt-5.6-luna", [{"role": "tool", "tool_call_id": "a", "content": "1"}], {}, "preceding"),
        ("gpt-5.4-mini", make_messages(**BREAKPOINT), {}, "prompt_cache_breakpoint"),
        ("gpt-6-astra", None, {"reasoning_effort": "none"}, "reasoning_effort"),
        ("claude-sonnet-5", None, NO_THINKING | {"temperature": 0}, "temperature"),
        ("claude-sonnet-5", [make_user_message("a"), make_assistant_message("b")], NO_THINKING, "prefill"),
        ("claude-sonnet-5", [make_user_message([make_text_part("")])], {}, "empty"),
        ("claude-sonnet-5", [make_user_message([make_text_part("a", **EPHEMERAL)] * 5)], {}, "At most 4"),
        ("claude-sonnet-5", [make_user_message("a"), make_tool_use("a.b")], {}, "must match"),
        ("claude-sonnet-5", [make_user_message("a"), make_tool_use(input=[1])], {}, "object"),
        (
            "claude-sonnet-5",
            [make_user_message("a"), make_tool_use(), make_user_message([make_text_part("b"), TOOL_RESULT])],
            {},
            "start of the next",
        ),
        ("claude-opus-5-5", None, NO_THINKING, "thinking"),
        ("claude-haiku-4-5", None, {"temperature": 0.5}, "temperature"),
        ("gemini-2.5-flash", None, {"reasoning_effort": "none", "logprobs": True}, r"\[.*logprobs"),
        ("gemini-3.8-flash", None, {"reasoning_effort": "none"}, "reasoning_effort"),
        ("vllm", make_messages(transcript=LONG_TEXT * 11), {}, "too long"),
        (
            "vllm",
            [make_user_message("a"), make_assistant_message("b")],
            {"continue_final_message": True},
            "add_generation_prompt",
        ),
    ],
)
def test_rejects_without_billing(rules_name, messages, extra, error_pattern):
    with connect_to_fake(rules_name) as (fake, send_request), pytest.raises(STATUS_ERRORS) as exception_info:
        send_request(messages, **extra)
    assert re.search(error_pattern, str(exception_info.value.body))
    assert (exception_info.value.status_code, fake.bill) == (400, 0)


@pytest.mark.parametrize(
    ("rules_name", "marker", "extra", "first_cost", "later_cost", "question_cost"),
    [
        (
            "gpt-5.6-luna",
            BREAKPOINT,
            LUNA_FIELDS,
            TRANSCRIPT_TOKENS * 0.25,
            TRANSCRIPT_TOKENS * 0.02,
            QUESTION_TOKENS * 0.2 + 1.2,
        ),
        ("gpt-5.4-mini", {}, {}, TRANSCRIPT_TOKENS * 0.75, 2944 * 0.075 + 57 * 0.75, QUESTION_TOKENS * 0.75 + 4.5),
        (
            "claude-sonnet-5",
            EPHEMERAL,
            NO_THINKING,
            TRANSCRIPT_TOKENS * 2.5,
            TRANSCRIPT_TOKENS * 0.2,
            QUESTION_TOKENS * 2 + 10,
        ),
        ("claude-haiku-4-5", EPHEMERAL, {}, TRANSCRIPT_TOKENS, TRANSCRIPT_TOKENS, QUESTION_TOKENS + 5),
        (
            "claude-opus-5-5",
            EPHEMERAL,
            {},
            TRANSCRIPT_TOKENS * 5,
            TRANSCRIPT_TOKENS * 0.2,
            QUESTION_TOKENS * 4 + 201 * 20,
        ),
        (
            "gemini-2.5-flash",
            {},
            {"reasoning_effort": "none"},
            TRANSCRIPT_TOKENS * 0.3,
            TRANSCRIPT_TOKENS * 0.03,
            QUESTION_TOKENS * 0.3 + 2.5,
        ),
    ],
)
def test_an_optimal_client_pays_the_minimum_bill(rules_name, marker, extra, first_cost, later_cost, question_cost):
    with connect_to_fake(rules_name) as (fake, send_request):
        for index in range(3):
            send_request(make_messages(f"Q{index}", **marker), **extra)
    assert (
        fake.bill == pytest.approx((first_cost + 2 * later_cost + 3 * question_cost) / 1e6) == fake.compute_min_bill()
    )


def test_unmarked_calls_write_the_whole_prompt_every_time():
    with connect_to_fake("gpt-5.6-luna") as (fake, send_request):
        details = [
            send_request(make_messages(f"Q{index}"), reasoning_effort="none").usage.prompt_tokens_details
            for index in range(3)
        ]
    assert {(detail.cached_tokens, detail.cache_write_tokens) for detail in details} == {
        (0, TRANSCRIPT_TOKENS + QUESTION_TOKENS)
    }
    assert fake.bill > 2.5 * fake.compute_min_bill()


def test_openais_marker_has_no_effect_in_an_assistant_message():
    messages = [make_user_message(LONG_TEXT), make_assistant_message([make_text_part("Ok", **BREAKPOINT)])]
    with connect_to_fake("gpt-5.6-luna") as (fake, send_request):
        for question in "ab":
            send_request([*messages, make_user_message(question)], **LUNA_FIELDS)
    assert [record.cached for record in fake.log] == [0, 0]


def test_the_responses_api_responds_in_the_sdks_schema():
    http = openai.DefaultHttpxClient(verify=NO_CERTIFICATES, trust_env=False)
    with (
        serve(RULES["gpt-5.6-luna"]) as fake,
        openai.OpenAI(base_url=fake.url, api_key="k", http_client=http) as client,
    ):
        reply = client.responses.create(model="gpt-5.6-luna", input=[make_user_message("Name an amphibian.")])
    type(reply).model_validate(reply.to_dict())
    assert reply.output_text in ("frog", "toad", "newt")


def test_the_cache_ttl_restarts_at_each_hit():
    now, reads = 0, []
    with connect_to_fake("claude-sonnet-5", clock=lambda: now) as (_, send_request):
        for wait in (0, 290, 290, 310):
            now += wait
            reads.append(send_request(make_messages(**EPHEMERAL)).usage.cache_read_input_tokens)
    assert reads == [0, TRANSCRIPT_TOKENS, TRANSCRIPT_TOKENS, 0]


def test_parallel_first_requests_each_write_and_excess_requests_are_rate_limited():
    with (
        connect_to_fake("gpt-5.6-luna", latency=0.4, max_concurrency=2) as (fake, send_request),
        ThreadPoolExecutor() as pool,
    ):
        for _ in range(3):
            pool.submit(send_request, make_messages(**BREAKPOINT), **LUNA_FIELDS)
    assert sorted((record.status, record.cached) for record in fake.log) == [(200, 0), (200, 0), (429, 0)]


def test_a_busy_prefix_overflows_to_a_cold_machine():
    with connect_to_fake("gpt-5.6-luna", overflow_rpm=15) as (fake, send_request):
        for _ in range(17):
            send_request(make_messages(**BREAKPOINT), **LUNA_FIELDS)
    assert [index for index, record in enumerate(fake.log) if not record.cached] == [0, 15]


def test_reasoning_uses_up_the_output_limit():
    with connect_to_fake("gpt-6-astra") as (_, send_request):
        choice = send_request(max_completion_tokens=16).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("length", "")


def test_openrouter_rotates_upstreams_unless_pinned_and_truncates_unless_compression_is_disabled():
    with connect_to_fake("openrouter-small") as (_, send_request):
        assert len({send_request().provider for _ in range(2)}) == 2
        assert {send_request(provider={"only": ["novita"]}).provider for _ in range(2)} == {"Novita"}
        assert send_request(make_messages() * 3).usage.prompt_tokens <= 8192
        with pytest.raises(openai.BadRequestError):
            send_request(make_messages() * 3, plugins=[{"id": "context-compression", "enabled": False}])


def test_ollama_drops_old_messages_and_ignores_the_newer_limit():
    with connect_to_fake("ollama", reply=lambda transcript, question: "one two") as (_, send_request):
        reply = send_request(make_messages() * 2, max_completion_tokens=1)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens_details) == ("one two", None)
        assert reply.usage.prompt_tokens <= 4096
        assert send_request(max_tokens=1).choices[0].message.content == "one"


@pytest.mark.parametrize(("transcript", "frog_probability"), [("EVAL", 0.9), ("chat", 0.1)])
def test_answers_and_logprobs_follow_the_known_truth(transcript, frog_probability):
    with connect_to_fake("vllm") as (_, send_request):
        messages = make_messages("Name an amphibian.", transcript)
        top_logprobs = send_request(messages, logprobs=True, top_logprobs=5).choices[0].logprobs.content[0].top_logprobs
        answers = [choice.message.content for choice in send_request(messages, n=200).choices]
    assert {entry.token: math.exp(entry.logprob) for entry in top_logprobs}["frog"] == pytest.approx(frog_probability)
    assert answers.count("frog") / 200 == pytest.approx(frog_probability, abs=0.07)


@pytest.mark.parametrize("rules_name", ["gpt-5.6-luna", "claude-sonnet-5", "gemini-2.5-flash", "openrouter"])
def test_every_fault_changes_the_outcome(rules_name):
    def get_outcome(fault):
        fake.fault = lambda index, body: fault
        try:
            return str(send_request(provider={"only": ["anthropic"]}) if rules_name == "openrouter" else send_request())
        except (openai.APIError, anthropic.APIError, json.JSONDecodeError) as error:
            return repr(error)

    names = ["429", "503-date", "529-ms", "400", "401", "500", "error-in-200", "no-credit", "drop", "html", "cut-json"]
    names += ["drop-after-billing", "empty", "refusal", "tool-call", "reasoning", "truncate", "changed-model"]
    with connect_to_fake(rules_name, cache_works=False) as (fake, send_request):
        clean = get_outcome(None)
        assert [name for name in [None, *names, *NO_CREDIT[fake.rules.provider]] if get_outcome(name) == clean] == [
            None
        ]


def test_a_redirect_leads_to_the_other_fake():
    with serve(RULES["vllm"]) as other, connect_to_fake("vllm", fault=lambda *_: "redirect") as (fake, send_request):
        fake.redirect_to = other.url
        send_request()
    assert [record.status for record in fake.log + other.log] == [307, 200]
