import random
from collections import Counter
from dataclasses import replace

import pytest

from spurious.errors import InputError
from spurious.transcripts import masking
from spurious.transcripts.preprocessing import PreprocessingConfig
from spurious.transcripts.sampling import draw_sample
from spurious.transcripts.sources import Source, read_transcripts
from testing import logs
from testing.logs import encode_json, encode_json_lines, make_chat


def make_chats(topic, count, start=0):
    return [make_chat(f"{topic} {index}?", f"About {topic} {index}.") for index in range(start, start + count)]


REAL_SOURCE = Source(make_chats("soup", 40), "real")


def sample_sources(data, holdout=None, count=10, seed=0, other_source=REAL_SOURCE, **preparation):
    holdout_sources = [] if holdout is None else [Source(holdout, "eval")]
    return draw_sample(
        [Source(data, "eval"), other_source], holdout_sources, count, seed, PreprocessingConfig(**preparation)
    )


def get_prompts(transcripts, label="eval"):
    return [transcript.messages[0].content for transcript in transcripts if transcript.label == label]


def count_group_sizes(transcripts):
    return Counter(transcript.group for transcript in transcripts if transcript.label == "eval")


def test_smaller_sample_is_a_prefix_of_a_larger_sample():
    small, large, full = (
        get_prompts(sample_sources(make_chats("sum", 400), count=index).screening) for index in (10, 50, 400)
    )
    assert (len(full), full[:50], large[:10]) == (400, large, small)


def test_sample_depends_only_on_seed_and_content(write_file):
    data = make_chats("sum", 200)
    expected = get_prompts(sample_sources(data).screening)
    random.Random(0).shuffle(data)
    for equivalent in (
        write_file(
            encode_json_lines(*({"id": index, "messages": messages} for index, messages in enumerate(data))), "a"
        ),
        write_file(
            logs.encode_csv(["prompt", "response"], *([turn["content"] for turn in messages] for messages in data)), "b"
        ),
    ):
        assert (
            get_prompts(sample_sources(equivalent, other_source=Source(make_chats("stew", 12), "real")).screening)
            == expected
        )
    assert len(set(get_prompts(sample_sources(data, seed=1).screening)) & set(expected)) < 5


def test_sample_with_tool_calls_is_independent_of_format():
    openai = [[logs.make_user_turn(f"Jam {index}?"), *logs.OPENAI[1:]] for index in range(100)]
    inspect = [[logs.make_user_turn(f"Jam {index}?"), *logs.INSPECT[1:]] for index in range(100)]
    steps = [
        logs.make_assistant_turn([logs.make_text_block(logs.PREAMBLE), logs.TOOL_USE_BLOCK]),
        logs.make_user_turn([logs.TOOL_RESULT_BLOCK]),
        logs.OPENAI[3],
    ]
    anthropic = [[logs.make_user_turn([logs.make_text_block(f"Jam {index}?")]), *steps] for index in range(100)]
    assert (
        get_prompts(sample_sources(openai).screening)
        == get_prompts(sample_sources(inspect).screening)
        == get_prompts(sample_sources(anthropic).screening)
    )


@pytest.mark.slow
def test_sampling_is_uniform():
    data, other_source = make_chats("sum", 20), Source(make_chats("soup", 5), "real")
    samples = (
        draw_sample([Source(data, "eval"), other_source], [], 5, seed, PreprocessingConfig(), mask=False)
        for seed in range(200)
    )
    counts = Counter(prompt for sample in samples for prompt in get_prompts(sample.screening))
    # Binomial(200, 1/4) has mean 50 and standard deviation 6.1.
    assert len(counts) == 20
    assert all(abs(count - 50) < 4 * 6.1 for count in counts.values())


def test_only_sampled_transcripts_are_masked(monkeypatch):
    masked = []
    monkeypatch.setattr(masking, "mask_transcript", lambda transcript: (masked.append(transcript) or transcript, 0))
    sample_sources(make_chats("sum", 1000))
    assert len(masked) == 20


def test_conversations_without_a_reply_do_not_reduce_sample_size():
    sample = sample_sources(
        [*([logs.make_user_turn(f"Anyone {index}?")] for index in range(300)), *make_chats("sum", 10)]
    )
    assert sorted(get_prompts(sample.screening)) == [f"sum {index}?" for index in range(10)]


def test_duplicates_within_a_source_count_once():
    sample = sample_sources(make_chats("sum", 12) * 3, count=30)
    assert len(get_prompts(sample.screening)) == 12
    assert 'Removed 24 exact duplicates within "eval".' in sample.notes


def test_cross_label_duplicate_is_removed_even_if_sampled_under_one_label():
    duplicates = make_chats("both", 5)
    sample = sample_sources(
        duplicates + make_chats("sum", 10), count=15, other_source=Source(duplicates + make_chats("soup", 3000), "real")
    )
    assert not any(transcript.messages[0].content.startswith("both") for transcript in sample.screening)
    assert 'Removed 5 transcripts from "eval": a duplicate is under the other label.' in sample.notes


def test_transcripts_that_differ_only_in_a_dropped_system_prompt_are_duplicates():
    data = [[{"role": "system", "content": "Be brief."}, *messages] for messages in make_chats("soup", 3)] + make_chats(
        "sum", 10
    )
    assert len(sample_sources(data, count=50).screening) == 10 + 37
    assert len(sample_sources(data, count=50, system="keep").screening) == 13 + 40


def test_holdout_from_a_screened_source_takes_the_next_ranks():
    sample = sample_sources(make_chats("sum", 100), make_chats("sum", 100))
    assert get_prompts(sample.screening) + get_prompts(sample.holdout) == get_prompts(
        sample_sources(make_chats("sum", 100), count=20).screening
    )


def test_forks_of_screened_conversations_are_replaced_in_the_holdout():
    forks = [
        [*messages, *make_chat(f"Why {index}?", "Because.")]
        for messages in make_chats("sum", 10)
        for index in range(40)
    ]
    sample = sample_sources(make_chats("sum", 10), forks + make_chats("new", 10))
    assert sorted(get_prompts(sample.holdout)) == [f"new {index}?" for index in range(10)]


@pytest.mark.slow
def test_screened_task_is_excluded_from_a_holdout_with_another_template():
    tasks = [f"How heavy is crate {index}?" for index in range(20)]
    wrapped = [f"[10:{minute:02}] You are a clerk. {task} Be brief." for task in tasks[:10] for minute in range(60)]
    wrapped += [f"[10:00] You are a clerk. {task} Be brief." for task in tasks[10:]]
    sample = sample_sources(
        [make_chat(task, "Heavy.") for task in tasks[:10]], [make_chat(prompt, "Light.") for prompt in wrapped]
    )
    assert sorted(get_prompts(sample.holdout)) == wrapped[-10:]


def test_explicit_group_is_preserved():
    transcripts = [
        replace(transcript, group=f"g{index % 4}")
        for index, transcript in enumerate(read_transcripts(make_chats("sum", 12)))
    ]
    assert count_group_sizes(sample_sources(transcripts, count=12).screening) == {"g0": 3, "g1": 3, "g2": 3, "g3": 3}


def test_empty_holdout_is_reported():
    assert (
        'Hold-out "eval-2" has no unseen transcript left.'
        in sample_sources(make_chats("sum", 10), make_chats("sum", 10)).notes
    )


def test_epochs_are_one_group_before_and_after_conversion(write_file):
    samples = [
        {**logs.make_inspect_sample(make_chat(f"Task {index}", f"Try {epoch}"), index, epoch), "input": f"Task {index}"}
        for index in range(4)
        for epoch in (1, 2, 3)
    ]
    path = write_file(encode_json(logs.make_inspect_log(*samples)))
    direct, converted = (
        count_group_sizes(sample_sources(data, count=12).screening) for data in (path, list(read_transcripts(path)))
    )
    assert list(direct.values()) == [3] * 4
    assert converted == direct


@pytest.mark.parametrize(
    "task",
    [
        lambda index: make_chat("You are in a sandbox. " * 500 + f"Fix bug {index}.", "I will list the files."),
        lambda index: make_chat("Follow my next message.", "Understood.", f"Fix bug {index}.", "Fixed."),
    ],
    ids=["long preamble", "fixed first exchange"],
)
def test_tasks_with_a_common_prefix_are_separate_groups(task):
    sample = sample_sources([task(index) for index in range(20)], [task(index) for index in range(20, 25)], count=20)
    assert (len(count_group_sizes(sample.screening)), len(sample.holdout)) == (20, 5)


def test_notes_list_invalid_lines_and_count_changes(write_file):
    rows = [{"system": "Be brief.", "messages": make_chat(f"{index} " * 300, "ok")} for index in range(10)]
    path = write_file(encode_json_lines(*rows) + b"{oops\n" * 8, "run.jsonl")
    assert sample_sources(path, max_tokens=100).notes == (
        *(f"{path}, line {index}: the text is not valid JSON. Skipped." for index in range(11, 16)),
        "3 more skipped: 3 because the text is not valid JSON.",
        "Dropped the system prompt of 10 transcripts; --system keep keeps them.",
        "Truncated 10 of 20 transcripts to fit 100 tokens.",
    )


def test_sources_get_distinct_names_from_their_paths(write_file, tmp_path):
    first, second = (
        write_file(encode_json_lines(*make_chats(directory, 10)), f"{directory}/run.jsonl") for directory in "ab"
    )
    write_file(encode_json_lines(*make_chats("c", 10)), "c.d/x")
    sources = [Source(first, "eval"), Source(second, "eval"), Source(f"{tmp_path}/c.d/", "real")]
    names = [transcript.source for transcript in draw_sample(sources, [], 10, 0, PreprocessingConfig()).screening]
    assert names == ["run"] * 10 + ["run-2"] * 10 + ["c.d"] * 10


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "log: the input is empty"),
        (b"\n{oops}\n{oops}\n", "log, line 2: the text is not valid JSON"),
        (encode_json_lines([logs.make_user_turn("Hello?")]), "line 1: the conversation has no assistant reply"),
        (encode_json_lines(*make_chats("sum", 4)), '"log" has 4 usable transcripts, and screen requires at least 10'),
        (encode_json_lines(*REAL_SOURCE.data), "a duplicate is under the other label"),
    ],
    ids=["empty", "broken", "no reply", "too few", "all duplicates"],
)
def test_unusable_source_raises_a_one_line_error(data, message, write_file):
    with pytest.raises(InputError, match=message) as error_info:
        sample_sources(write_file(data))
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    ("screening", "holdout", "message"),
    [
        ([REAL_SOURCE, Source("no/such/file", "eval")], [], "no/such/file does not exist"),
        ([REAL_SOURCE, Source("@wildcat", "eval")], [], "no public source @wildcat.*@wildchat"),
        ([REAL_SOURCE, Source(REAL_SOURCE.data)], [], "has no label"),
        ([REAL_SOURCE], [], r'only one is "real".*real=@wildchat.*\.claude/projects'),
        ([Source(REAL_SOURCE.data, label) for label in "abc"], [], "exactly two labels"),
        ([Source(REAL_SOURCE.data, label) for label in "ab"], [REAL_SOURCE], 'has the label "real"'),
    ],
)
def test_invalid_paths_and_labels_are_rejected(screening, holdout, message):
    with pytest.raises(InputError, match=message):
        draw_sample(screening, holdout, 10, 0, PreprocessingConfig())
