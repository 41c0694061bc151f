"""What the HTTP client reports to the scheduler. tests/inference/test_scheduler.py covers how that is used."""

import asyncio

import pytest

import spurious as sp
from spurious.models.registry import open_model
from spurious.models.request import ModelRequest
from spurious.transcripts.transcript import Message


@pytest.mark.parametrize(
    ("rules", "fault", "expected_wait"),
    [
        ("vllm", "429-ms", 7),
        ("claude-sonnet-5", "529", 7),
        ("vllm", "503-date", 7),
        ("gemini-2.5-flash", "429", 7),  # `retryDelay` in the body
        ("vllm", "429-bare", None),
    ],
)
def test_each_retry_after_format_is_parsed(hosted, monkeypatch, rules, fault, expected_wait):
    monkeypatch.setattr("time.time", lambda: 1_800_000_000.0)  # An HTTP date is relative to the current time.
    server = hosted(rules, fault=lambda request_index, body: fault, retry_after=7)
    model = open_model(ModelRequest(server.spec, "sample", base_url=server.fake.url))

    async def send_request():
        try:
            await model.ask(sp.Transcript("test", (Message("user", "Hello."),)), [sp.Cell("Name a river.")])
        finally:
            await model.close()

    with pytest.raises(sp.AttemptFailed) as exception_info:
        asyncio.run(send_request())
    assert (exception_info.value.kind, exception_info.value.wait) == ("busy", expected_wait)


@pytest.mark.parametrize(
    ("spec", "cache", "ttl_seconds", "calls_per_minute"),
    [
        ("openai/gpt-5.6-luna", True, 1800, 14),
        ("openai/gpt-5.6-luna", False, 1800, None),
        ("anthropic/claude-sonnet-5", True, 300, None),
    ],
)
def test_limits_include_the_prompt_caches_ttl_and_rate_limit(spec, cache, ttl_seconds, calls_per_minute):
    limits = open_model(ModelRequest(spec, base_url="http://127.0.0.1:1/v1", cache=cache)).limits
    assert (limits.cache_seconds, limits.calls_per_minute_per_transcript) == (ttl_seconds, calls_per_minute)
