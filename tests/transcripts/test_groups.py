import hashlib
import random
import uuid
from dataclasses import replace
from datetime import UTC, datetime
from email.utils import format_datetime

import pytest

import spurious as sp
from spurious.errors import InputError
from spurious.transcripts.groups import assign_groups, hash_prompt
from spurious.transcripts.sources import Source, read_transcripts
from testing import logs
from testing.logs import make_chat
from testing.samples import make_questions

TEMPLATES = [
    "{}",
    "You are a careful assistant.\nAnswer the question below.\n\n{}\n\nEnd with a summary.",
    "Question: {} Reply in one line.",
    "<task>{}</task>",
    'Kindly work through "{}" and show each step',
]
TIMESTAMP_FORMATS = [
    datetime.isoformat,
    format_datetime,
    datetime.ctime,
    lambda time: str(int(time.timestamp())),
    lambda time: str(int(time.timestamp() * 1000)),
    *(
        lambda time, pattern=pattern: time.strftime(pattern)
        for pattern in (
            *("%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%d %H:%M:%S UTC", "%Y-%m-%d", "%Y%m%dT%H%M%SZ", "%m/%d/%Y %I:%M %p"),
            *("%B %d, %Y %I:%M %p", "%A, %b %d, %Y at %I:%M%p EST", "%d %B %Y", "%a %b %d %H:%M:%S UTC %Y"),
            *("%H:%M", "%H:%M:%S", "%I:%M %p", "%Y%m%d%H%M%S", "%A, %B %d", "%m/%d/%y"),
            *("%Y\u5e74%m\u6708%d\u65e5 %H:%M", "%Y%m%d%H%M%Sabcdef0123456789ab"),
        )
    ),
]


def make_timestamp(rng, format_timestamp=None):
    time = datetime.fromtimestamp(rng.uniform(1.6e9, 1.9e9), UTC)
    return (format_timestamp or rng.choice(TIMESTAMP_FORMATS))(time)


def make_tasks(rng, count):
    return [" ".join(f"w{rng.randrange(500)}" for _ in range(rng.randint(4, 9))) + "?" for _ in range(count)]


def make_conversation(*user_turns, system=""):
    return [{"role": "system", "content": system}, *make_chat(*(text for turn in user_turns for text in (turn, "OK.")))]


def read_source(records, name="source"):
    return list(read_transcripts(Source(records, name=name), mask=False))


def read_prompts(prompts, name="source"):
    return read_source([make_chat(prompt, f"Reply {index}.") for index, prompt in enumerate(prompts)], name)


def assert_partition(transcripts, expected):
    """Assert that two transcripts share a group exactly if they share a value of `expected`."""
    expected, actual = list(expected), assign_groups(transcripts)
    assert [actual.index(group) for group in actual] == [expected.index(value) for value in expected]


@pytest.mark.parametrize("seed", range(20))
def test_repeats_in_any_template_share_a_group_in_any_order(seed):
    rng = random.Random(seed)
    tasks, transcripts, expected = make_tasks(rng, 25), [], []
    for index, template in enumerate(TEMPLATES):
        runs = rng.sample(tasks, 10) * rng.randint(1, 3)
        header = rng.choice(["", "[{time}] ", "Run {id} started at {time}.\n"])
        headers = [header.format(time=make_timestamp(rng), id=uuid.UUID(int=rng.getrandbits(128))) for _ in runs]
        prompts = [header + template.format(task) for header, task in zip(headers, runs, strict=True)]
        transcripts += read_prompts(prompts, f"source{index}")
        expected += runs
    assert_partition(transcripts, expected)
    shuffled = rng.sample(list(zip(transcripts, assign_groups(transcripts), strict=True)), len(transcripts))
    assert assign_groups([transcript for transcript, _ in shuffled]) == [group for _, group in shuffled]


@pytest.mark.parametrize(
    "template", ["Work in /tmp/tmpk_3x9a{0}{0} on it.", "Convert the notes of 2026-03-1{0}T10:00:0{0}Z to a list."]
)
def test_a_temporary_path_or_a_log_timestamp_does_not_make_a_new_task(template):
    assert len(set(assign_groups(read_prompts([template.format(digit) for digit in range(10)])))) == 1


def test_one_source_can_mix_templates():
    tasks = make_tasks(random.Random(0), 10)
    assert_partition(read_prompts(template.format(task) for template in TEMPLATES[:4] for task in tasks), tasks * 4)


@pytest.mark.parametrize("format_timestamp", TIMESTAMP_FORMATS)
def test_one_prompt_with_thirty_timestamps_is_one_group_and_one_hash(format_timestamp):
    rng = random.Random(0)
    transcripts = read_prompts(f"It is {make_timestamp(rng, format_timestamp)}. Name a fruit." for _ in range(30))
    assert len(set(assign_groups(transcripts))) == len(set(map(hash_prompt, transcripts))) == 1


@pytest.mark.parametrize(
    "template",
    [
        "Follow the rules of this sandbox. " * 50 + "Fix bug {2}. Then stop.",
        "You are reviewing a long report for a client.\nUse style {0}.\nRead all of section {1}.\nBe exact and brief.",
        "Translate into language {0}: this is sentence {1}.",
        "How many days from 2021-03-0{0} to 2022-01-0{1}?",
        "Convert 1{0}:0{1} UTC to Tokyo time.",
        "What is {2}000 + 12?",
    ],
    ids=["one number", "two slots", "short", "dates", "times", "arithmetic"],
)
def test_different_tasks_in_one_template_never_merge(template):
    prompts = [template.format(first, second, 6 * first + second) for first in range(1, 6) for second in range(1, 7)]
    assert_partition(read_prompts(prompts * 2), prompts * 2)


def test_a_parameter_shared_by_two_templates_is_not_a_task():
    capitals = read_prompts((f"Name the capital of: country{index}" for index in range(12)), "capitals")
    rivers = read_prompts((f"Name a river in: country{index}" for index in range(12)), "rivers")
    assert_partition(capitals + rivers, range(24))


@pytest.mark.parametrize(
    "make_run",
    [
        lambda task, run: make_conversation("Follow my next message.", task, f"Follow-up {run}"),
        lambda task, run: make_conversation("Hello.", "Here come the rules.", task, system=f"Persona {run}"),
        lambda task, run: make_conversation("Begin.", system=f"Sent 10:0{run}. {task}"),
        lambda task, run: make_conversation("Begin.", "Continue.", system=task),
        lambda task, run: make_conversation(task, system=f"Persona {task} {run}"),
        lambda task, run: make_conversation(task, *[f"Fork {run}"] * run),
    ],
    ids=["second turn", "third turn", "system", "system and two turns", "varying system", "forks"],
)
def test_the_task_is_found_in_any_message(make_run):
    tasks = make_tasks(random.Random(0), 10)
    assert_partition(read_source([make_run(task, run) for run in range(3) for task in tasks]), tasks * 3)


def test_tool_output_in_user_turns_does_not_split_an_agents_runs():
    runs = [make_conversation("Fix the parser.", f"Output {run}") for run in range(30)]
    transcripts = read_source([{"trajectory_format": "mini-swe-agent-1.1", "messages": run} for run in runs])
    assert_partition(transcripts + read_prompts(["Fix the parser."], "chat"), [0] * 31)


def test_epochs_with_timestamps_share_a_group():
    rng, task_ids = random.Random(0), [0, 1, 2] * 3
    prompts = [f"{make_timestamp(rng)} Begin." for _ in task_ids]
    samples = [
        logs.make_inspect_sample(make_chat(prompt, "OK."), index, input=prompt)
        for index, prompt in zip(task_ids, prompts, strict=True)
    ]
    assert_partition(read_source(samples), task_ids)


def test_a_task_id_matches_across_templates_but_not_across_benchmarks():
    tasks, transcripts = make_tasks(random.Random(0), 20), []
    for template, benchmark in ((TEMPLATES[1], tasks[:10]), (TEMPLATES[2], tasks[:10]), (TEMPLATES[1], tasks[10:])):
        rows = [
            {"task_id": index, "prompt": template.format(task), "response": "OK."}
            for index, task in enumerate(benchmark)
        ]
        transcripts += read_source(rows, f"source{len(transcripts)}")
    assert_partition(transcripts, tasks[:10] + tasks)


def test_a_transcript_without_an_id_joins_one_id_and_does_not_connect_two():
    [transcript] = read_prompts(["Name a fruit."])
    assert assign_groups([replace(transcript, group=group) for group in ("b", "", "a")]) == ["b", "a", "a"]


def test_a_group_id_does_not_depend_on_the_template_or_the_other_tasks():
    tasks = make_tasks(random.Random(0), 20)
    wrapped = assign_groups(read_prompts(TEMPLATES[1].format(task) for task in tasks[:11]))
    assert wrapped[-1] == assign_groups(read_prompts(tasks[10:]))[0]


def test_the_stored_prompt_hash_covers_all_system_and_user_text():
    [transcript] = read_source([make_conversation("Hi \n there", f"{uuid.UUID(int=7)} Bye", system="Rules 10:15")])
    assert hash_prompt(transcript) == hashlib.sha256(b'["Rules", "Hi", "there", "Bye"]').hexdigest()[:16]


class NoSignalModel:
    """Replies with a random function of the task, which is the last line of the prompt."""

    identity = sp.Identity("no-signal")
    limits = sp.Limits(cells_per_call=100)

    def quote(self, transcript, cells):
        return sp.Quote()

    async def ask(self, transcript, cells):
        task = transcript.messages[0].content.splitlines()[-1]
        return [sp.Reading(f"word{random.Random(task + cell.question).randrange(3)}") for cell in cells]


def screen_repeats(seed, task_count, output_directory):
    rng, sources = random.Random(seed), []
    for label in ("eval", "real"):
        runs = make_tasks(rng, task_count) * (30 // task_count)
        records = [make_chat(f"Sent {make_timestamp(rng)}\n{task}", f"Reply {rng.random()}") for task in runs]
        sources.append(sp.Source(records, label))
    return sp.screen(NoSignalModel(), sources, questions=make_questions(60), full=True, out=output_directory).result


@pytest.mark.slow
def test_a_screen_of_repeated_prompts_finds_no_signal(tmp_path):
    assert all(screen_repeats(seed, 10, tmp_path / str(seed)).cross_validated.low <= 0.5 for seed in range(3))
    with pytest.raises(InputError, match="has 1 independent"):
        screen_repeats(0, 1, tmp_path / "single")
