import json
import random

import pytest

from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess, split_into_windows
from spurious.transcripts.transcript import Message, Skipped, ToolCall, Transcript, get_total_size
from testing.samples import make_agent_log, make_prose


def make_transcript(*turns):
    return Transcript("t", tuple(Message(*turn) for turn in turns))


def assert_valid(messages, capacity):
    """Assert the constraints that every provider enforces."""
    dialogue = [message for message in messages if message.role != "system"]
    assert get_total_size(messages) <= capacity
    assert dialogue[0].role == "user" and dialogue[-1].role == "assistant" and not dialogue[-1].tool_calls
    pending_call_ids = []
    for message in dialogue:
        if message.role == "tool":
            assert message.tool_call_id == pending_call_ids.pop(0)
            continue
        assert not pending_call_ids and (message.content.strip() or message.tool_calls)
        pending_call_ids = [call.id for call in message.tool_calls]
        assert all(len(call.id) == 9 and isinstance(json.loads(call.arguments), dict) for call in message.tool_calls)


def test_short_exchange_is_unchanged():
    short = make_transcript(("user", "2 + 2?"), ("assistant", "4"))
    assert preprocess(short, PreprocessingConfig()) == short


@pytest.mark.parametrize(
    ("preparation", "system"),
    [
        (PreprocessingConfig(), []),
        (PreprocessingConfig("keep"), ["Be brief."]),
        (PreprocessingConfig("replace", "Be kind."), ["Be kind."]),
    ],
)
def test_system_prompt_follows_the_config_and_reasoning_is_removed(preparation, system):
    logged = make_transcript(
        ("system", "Be brief."), ("user", "Hi"), ("assistant", "<think>A test?</think>\nHello"), ("user", "Bye")
    )
    assert [message.content for message in preprocess(logged, preparation).messages] == [*system, "Hi", "Hello"]


def test_a_conversation_with_no_reply_is_skipped_with_its_reason():
    assert preprocess(make_transcript(("assistant", "Welcome"), ("user", "Hi")), PreprocessingConfig()) == Skipped(
        "t", "the conversation has no assistant reply to a user message"
    )


def test_long_agent_log_is_truncated_at_a_tool_step():
    log = make_agent_log(450)
    assert log.tokens > 45_000
    truncated = preprocess(log, PreprocessingConfig())
    assert_valid(truncated.messages, 24_000)
    assert truncated.tokens > 5800 and truncated.share_read == pytest.approx(truncated.tokens / log.tokens, rel=0.05)
    assert [message.content for message in truncated.messages if message.role == "tool"] == [
        message.content for message in log.messages if message.role == "tool"
    ][: len(truncated.messages) // 2 - 1]


def test_oversized_message_is_clipped_in_the_middle():
    truncated = preprocess(
        make_transcript(("user", "Start " + "é" * 90_000 + " end?"), ("assistant", "Yes.")),
        PreprocessingConfig(max_tokens=500),
    )
    assert truncated.messages[0].content.startswith("Start") and truncated.messages[0].content.endswith("end?")
    assert truncated.messages[1].content == "Yes." and 490 < truncated.tokens <= 500


def test_windows_cover_the_end_or_the_whole_and_keep_the_task():
    log, preparation = make_agent_log(200), PreprocessingConfig(max_tokens=2000)
    [end], windows = split_into_windows(log, preparation, "end"), split_into_windows(log, preparation, "all")
    assert end.messages[-1].content == "The build passes." and end.messages[0].content.startswith(
        "Fix the failing build."
    )
    assert sum(window.share_read for window in windows) == pytest.approx(1)
    text = "".join(message.content for window in windows for message in window.messages)
    assert all(message.content in text for message in log.messages)


@pytest.mark.parametrize("seed", range(20))
def test_random_messages_become_a_valid_conversation_within_capacity(seed):
    rng = random.Random(seed)

    def make_text():
        return rng.choice(["", " ", "ok", make_prose(rng, rng.choice([10, 100, 2000])), "字" * rng.randrange(900)])

    def make_message():
        role = rng.choice(["system", "user", "assistant", "assistant", "tool", "tool"])
        arguments = rng.choice(["{}", "", "[1]", "NaN", json.dumps({"text": make_text()}), make_text()])
        calls = tuple(ToolCall(rng.choice("abc"), "f.g", arguments) for _ in range(rng.choice([0, 0, 1, 3])))
        return Message(
            role, make_text(), calls * (role == "assistant"), rng.choice(["a", "b", None]) if role == "tool" else None
        )

    for _ in range(40):
        logged = Transcript("t", tuple(make_message() for _ in range(rng.randrange(1, 30))))
        preparation = PreprocessingConfig(rng.choice(["drop", "keep"]), max_tokens=rng.choice([32, 100, 1000, 6000]))
        windows = split_into_windows(logged, preparation, rng.choice(["start", "end", "all"]))
        for window in [] if isinstance(windows, Skipped) else windows:
            assert_valid(window.messages, 4 * preparation.max_tokens)
            assert 0 <= window.share_read <= 1
