"""Assignment of transcripts that are runs of the same task, and therefore not independent, to one group."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby, takewhile

from spurious.hashes import compute_short_hash
from spurious.transcripts.transcript import Transcript, get_first_prompt

# An opening is fixed if at least this many transcripts of a source, and over half of them, start with it.
_MIN_OPENING_COUNT = 10
# A source can mix templates. Each must wrap this many of its distinct prompts, and this fraction of them.
_MIN_TEMPLATE_COUNT = 5
_MIN_TEMPLATE_FRACTION = 0.1
# A shorter remainder is a parameter, such as "France" or "7", that unrelated templates can share.
_MIN_TASK_WORD_COUNT = 3

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|(?:nov|dec)(?:ember)?)\.?"
)
_WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
_DAY = r"[0-3]?\d(?:st|nd|rd|th)?"
_YEAR = r"(?:19|20)\d\d"
_ZONE = r"(?:z| ?(?:utc|gmt)| (?-i:[A-Z]{1,2}[SD]T|[CEW]ET))?(?: ?[+-]\d\d:?\d\d)?"
_TIME = rf"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-6]\d(?:[.,]\d{{1,9}})?)?(?: ?[ap]m| ?[ap]\.m\.)?{_ZONE}"
_DATE = (
    rf"(?:{_YEAR}[-/.][01]?\d[-/.][0-3]?\d|[0-3]?\d[-/.][0-3]?\d[-/.]{_YEAR}|[0-3]?\d/[0-3]?\d/[23]\d"
    rf"|{_WEEKDAY},? (?:{_MONTH} {_DAY}|{_DAY} {_MONTH})(?!,? (?:{_TIME} )?(?:\w+ )?{_YEAR})"
    rf"|{_YEAR}\u5e74[01]?\d\u6708[0-3]?\d\u65e5"
    rf"|{_MONTH} {_DAY}(?:,?(?: {_TIME})? {_YEAR}|(?=,? (?:at )?{_TIME}))|{_DAY}[ /-](?:of )?{_MONTH},?[ /-]{_YEAR})"
)
_TIMESTAMP = (
    rf"(?:{_WEEKDAY},? )?{_DATE}(?:(?:[t_:]|,? (?:at )?){_TIME}|[t_]\d\d-\d\d-\d\d{_ZONE})?|{_TIME}"
    rf"|{_YEAR}[01]\d[0-3]\d[t_-]?\d{{6}}z?|(?<!\d\.)(?:1[4-9]|20)\d{{8}}(?:\d{{3}}){{0,3}}(?:\.\d{{1,9}})?"
)
_RANDOM_ID = r"[\da-f]{8}(?:-?[\da-f]{4}){3}-?[\da-f]{12}|(?<=tmp/)tmp\w{8}"  # a UUID, or a name from `tempfile`
# Logs have such timestamps, and tasks seldom do, so they are removed even from a question about dates.
_LOG_TIMESTAMP = re.compile(rf"{_YEAR}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{{1,9}})?")
# Dates and times are the task's operands from one of these phrases to the end of its sentence.
_TIME_UNITS = r"(?:second|minute|hour|day|week|month|year)s"
_CALENDAR_QUESTION = (
    rf"(?:(?:how many|number of) (?:\w+ )?{_TIME_UNITS}|how (?:long|old|much time)|{_TIME_UNITS} (?:after|before|from)"
    r"|(?:what|which) (?:is the |was the )?(?:day|weekday|date|time)|day of the week|convert)\b"
    r"(?:[^.?!\n]|\.(?=\w)){0,120}(?=[.?!](?!\w))"
)
_VOLATILE_TEXT = re.compile(
    rf"(?<![^\W_])(?:({_CALENDAR_QUESTION})|[\[(]?(?:{_RANDOM_ID}|{_TIMESTAMP})(?![^\W_])[\])]?)", re.IGNORECASE
)
_SEGMENT_BOUNDARY = re.compile("\n|(?<=[.?!:]) |(?<=[\u3002\uff1a\uff1f])|(?<=>)|(?=</)")
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\w")  # Chinese and Japanese have no spaces: each character counts.
_TASK_KEY = re.compile(r"task:([\da-f]*):[\da-f]+")


def assign_groups(transcripts: Sequence[Transcript]) -> list[str]:
    """Return a group id for each of `transcripts`, independent of their order.

    Transcripts share a group if they have the same `group`, or the same task text once templates, timestamps and
    UUIDs are removed. Distinct task ids never share one. Templates are inferred for each `source`.
    """
    tasks = _extract_tasks(transcripts)
    text_groups = _group_tasks(tasks)
    task_ids = [_get_task_id(transcript) for transcript in transcripts]
    # A task key includes the template, so one task id has a different key in each template.
    links = [
        (transcript.group, (task_id, text_groups[task]))
        for transcript, task_id, task in zip(transcripts, task_ids, tasks, strict=True)
        if task_id
    ]
    explicit_groups = _label_components(sorted(links))
    # A transcript without a task id joins only the first id with its text, so it cannot connect two ids.
    inherited_groups = {text_group: explicit_groups[key] for key, (_, text_group) in sorted(links, reverse=True)}
    return [
        explicit_groups[transcript.group] if task_id else inherited_groups.get(text_groups[task], text_groups[task])
        for transcript, task_id, task in zip(transcripts, task_ids, tasks, strict=True)
    ]


def hash_prompt(transcript: Transcript) -> str:
    """Hash the system and user text without timestamps and UUIDs. Detectors store it, so it must never change."""
    texts = (_normalize_text(message.content) for message in transcript.messages if message.role in ("system", "user"))
    return _hash_text(" ".join(texts))


def list_task_hashes(transcripts: Sequence[Transcript]) -> set[str]:
    """Return `hash_first_prompt` of `transcripts` where it identifies one `group`, which a fixed opening does not."""
    groups_by_hash = defaultdict(set)
    for transcript in transcripts:
        if len(_WORD.findall(get_first_prompt(transcript.messages))) >= _MIN_TASK_WORD_COUNT:
            groups_by_hash[hash_first_prompt(transcript)].add(transcript.group)
    return {prompt_hash for prompt_hash, groups in groups_by_hash.items() if len(groups) == 1}


def hash_first_prompt(transcript: Transcript) -> str:
    """Hash the first user message, which reruns of a task share. Detectors store it, so it must never change."""
    return _hash_text(f"task: {_normalize_text(get_first_prompt(transcript.messages))}")


def make_task_key(task_id: object, prompt: str) -> str:
    """Return the `group` of a logged run. It includes `prompt`, because ids such as 1 recur in unrelated benchmarks.

    A `task_id` of None records only that the first user message states the whole task.
    """
    return f"task:{'' if task_id is None else _hash_text(str(task_id))}:{_hash_text(_normalize_text(prompt))}"


def _get_task_id(transcript: Transcript) -> str:
    match = _TASK_KEY.fullmatch(transcript.group)
    return match[1] if match else transcript.group


def _hash_text(text: str) -> str:
    return compute_short_hash(json.dumps(text.split()))


@lru_cache(maxsize=8)  # Both hashes of a transcript need its first prompt.
def _normalize_text(text: str) -> str:
    """Remove timestamps, UUIDs and repeated white space. Line breaks are kept, because they delimit templates."""
    text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    return _VOLATILE_TEXT.sub(lambda match: _LOG_TIMESTAMP.sub("", match[1] or ""), text).strip()


@dataclass(frozen=True, slots=True)
class _Task:
    source: str
    text: str


@dataclass(frozen=True, slots=True)
class _Opening:
    """The first user turns of a transcript, and the two texts that can state the task if those turns are fixed."""

    digest: str
    next_turn: str
    system_prompt: str


def _extract_tasks(transcripts: Sequence[Transcript]) -> list[_Task]:
    """Return each transcript's first user turn or, after a fixed opening, its next turn or system prompt."""
    parsed = [_parse_openings(transcript) for transcript in transcripts]
    source_sizes = Counter(transcript.source for transcript in transcripts)
    occurrences: defaultdict[tuple[str, str], list[_Opening]] = defaultdict(list)
    for transcript, (_, openings) in zip(transcripts, parsed, strict=True):
        for opening in openings:
            occurrences[transcript.source, opening.digest].append(opening)

    before_user_task, before_system_task = set(), set()
    for (source, digest), openings in occurrences.items():
        if len(openings) >= _MIN_OPENING_COUNT and 2 * len(openings) > source_sizes[source]:
            next_turns = [opening.next_turn for opening in openings if opening.next_turn]
            turn_count = len(set(next_turns)) if 2 * len(next_turns) > len(openings) else 1
            if len({opening.system_prompt for opening in openings}) > turn_count:
                before_system_task.add(digest)
            elif turn_count > 1:
                before_user_task.add(digest)

    tasks = []
    for transcript, (text, openings) in zip(transcripts, parsed, strict=True):
        for opening in openings:
            if opening.digest in before_user_task:
                text = opening.next_turn or text
            elif opening.digest in before_system_task:
                text = opening.system_prompt or text
        tasks.append(_Task(transcript.source, text))
    return tasks


def _parse_openings(transcript: Transcript) -> tuple[str, list[_Opening]]:
    """Return the first user turn, and the opening that ends at each user turn."""
    messages = [message for message in transcript.messages if message.content.strip() or message.tool_calls]
    system_prompt = _normalize_text("\n".join(message.content for message in messages if message.role == "system"))
    runs = groupby((message for message in messages if message.role != "system"), lambda message: message.role)
    turns = [_normalize_text("\n".join(message.content for message in run)) for role, run in runs if role == "user"]
    if not turns or (transcript.group and not _get_task_id(transcript)):  # An agent's later turns are tool output.
        return turns[0] if turns else system_prompt, []
    digests = accumulate(map(_hash_text, turns), lambda prefix, turn: compute_short_hash(prefix + turn))
    return turns[0], [_Opening(*pair, system_prompt) for pair in zip(digests, [*turns[1:], ""], strict=True)]


def _group_tasks(tasks: Iterable[_Task]) -> dict[_Task, str]:
    """Map tasks that are equal, with or without their templates, to the hash of one text without its template."""
    sources: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    for task in sorted(set(tasks), key=lambda task: task.text):
        segments = (" ".join(segment.split()) for segment in _SEGMENT_BOUNDARY.split(task.text))
        sources[task.source][task.text] = list(filter(None, segments))
    # These apply to every source, since a source can have too few prompts to show its template.
    all_templates = {
        segment
        for segmented in sources.values()
        for segment in _find_shared_segments(segmented.values(), _MIN_TEMPLATE_COUNT, _MIN_TEMPLATE_FRACTION)
    }
    links: list[tuple[str, Hashable]] = []
    names: dict[_Task, str] = {}
    for source, segmented in sources.items():
        remainders = _remove_segments(segmented, _find_shared_segments(segmented.values(), 2, 0.5))
        main_keys = dict(_select_task_texts(remainders))
        names |= {_Task(source, text): main_keys.get(text, text) for text in segmented}
        for text, key in (
            *((text, text) for text in segmented),
            *main_keys.items(),
            *_select_task_texts(_remove_affixes(remainders)),
            *_select_task_texts(_remove_affixes({text: text for text in segmented})),
            *_select_task_texts(_remove_segments(segmented, all_templates)),
        ):
            links.append((names[_Task(source, text)], _hash_text(key)))
    labels = _label_components(sorted(links, key=lambda link: (len(link[0]), link[0])))
    return {task: _hash_text(labels[name]) for task, name in names.items()}


def _find_shared_segments(prompts: Iterable[list[str]], min_count: int, min_fraction: float) -> set[str]:
    distinct_prompts = set(map(tuple, prompts))
    counts = Counter(segment for segments in distinct_prompts for segment in set(segments))
    threshold = min_fraction * len(distinct_prompts)
    return {segment for segment, count in counts.items() if count >= min_count and count > threshold}


def _remove_segments(segmented: dict[str, list[str]], template: Set[str]) -> dict[str, str]:
    return {
        text: " ".join(segment for segment in segments if segment not in template)
        for text, segments in segmented.items()
    }


def _remove_affixes(remainders: dict[str, str]) -> dict[str, str]:
    """Remove the leading and trailing words that 80% of `remainders` share: a template within the task's sentence."""
    words = {text: remainder.split() for text, remainder in remainders.items()}
    for _ in ("prefix", "suffix"):  # Each pass reverses the words.
        ordered = sorted(set(map(tuple, words.values())))
        margin = len(ordered) // 10
        pairs = zip(ordered[margin], ordered[-1 - margin], strict=False)
        affix = [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        words = {text: (row[len(affix) :] if row[: len(affix)] == affix else row)[::-1] for text, row in words.items()}
    return {text: " ".join(row).strip("\"'`.,?!") for text, row in words.items()}


def _select_task_texts(remainders: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the (text, remainder) pairs of one source in which the remainder identifies a task."""
    texts_by_remainder = defaultdict(list)
    for text, remainder in remainders.items():
        texts_by_remainder[remainder].append(text)
    for remainder, texts in texts_by_remainder.items():
        task_words = Counter(_WORD.findall(remainder))
        if task_words.total() < _MIN_TASK_WORD_COUNT:
            continue
        if len(variants := {tuple(text.split()) for text in texts}) > 1:
            templates = [set(Counter(_WORD.findall(" ".join(variant))) - task_words) for variant in variants]
            # If the removed texts are mostly equal, they are one template, and their difference is part of the task.
            if 2 * len(set.intersection(*templates)) >= max(map(len, templates)):
                continue
        yield from ((text, remainder) for text in texts)


def _label_components(links: Sequence[tuple[str, Hashable]]) -> dict[str, str]:
    """Map each name in the (name, key) pairs of `links` to the first name that is connected to it by shared keys."""
    keys_by_name, names_by_key = defaultdict(list), defaultdict(list)
    for name, key in links:
        keys_by_name[name].append(key)
        names_by_key[key].append(name)
    labels: dict[str, str] = {}
    for label in keys_by_name:
        stack = [label]
        while stack:
            if (name := stack.pop()) not in labels:
                labels[name] = label
                stack += (neighbor for key in keys_by_name[name] for neighbor in names_by_key.pop(key, ()))
    return labels
