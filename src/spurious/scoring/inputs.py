"""Reading the transcripts that `score` is given, as the windows that the model is shown."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from xxhash import xxh3_64_intdigest

from spurious.detector.detector import Detector
from spurious.errors import InputError
from spurious.hashes import hash_strings
from spurious.inference.context import fit_windows_to_context
from spurious.models.protocol import Model
from spurious.transcripts.diagnostics import describe_masking, describe_reasoning, describe_system_prompts
from spurious.transcripts.files import STDIN
from spurious.transcripts.formats.messages import serialize_json
from spurious.transcripts.groups import hash_first_prompt, hash_prompt
from spurious.transcripts.preprocessing import PreprocessingConfig, Window, preprocess, split_into_windows
from spurious.transcripts.reasoning import has_reasoning
from spurious.transcripts.sources import Source, has_system_prompt, read_sources
from spurious.transcripts.transcript import Skipped, Transcript

_SENTENCE_BOUNDARY = re.compile(r'[.!?:"<>]|\\.')
_WORD = re.compile(r"\w+")
_MIN_SENTENCE_WORD_COUNT = 4


@dataclass(frozen=True)
class Conversation:
    """A logged transcript, as the model is shown it."""

    windows: Sequence[Transcript]
    is_screened: bool = False  # the detector was fitted to it, or to another run of its prompt
    unread_lines: frozenset[int] = frozenset()  # hashes of the logged lines that no window holds
    prompt_sentences: frozenset[int] = frozenset()  # hashes of the system and user sentences that the model is shown
    omitted_sentences: frozenset[int] = frozenset()  # hashes of those elsewhere in the record, such as injected context


@dataclass(frozen=True)
class SkippedConversation(Skipped):
    """A conversation that was read and cannot be scored. Its row still has its source and fields."""

    transcript: Transcript | None = None  # without messages


ScoringInput = Conversation | Skipped


@dataclass(frozen=True)
class ConversationReader:
    detector: Detector
    model: Model
    preparation: PreprocessingConfig
    window: Window
    mask: bool
    is_comparing: bool = False  # a comparison must know which text was not read

    def read_conversations(self, sources: Sequence[Source], note: Callable[[str], None]) -> Iterator[ScoringInput]:
        """Stream every conversation. At the end, `note` is told what was masked or dropped."""
        secret_count = system_prompt_count = 0
        reasoning_counts = Counter[bool]()
        for entry in read_sources(sources, self.mask):
            if isinstance(entry, Skipped):
                yield entry
                continue
            secret_count += entry.secret_count
            system_prompt_count += has_system_prompt(entry.transcript)
            if self.preparation.reasoning == "keep":
                reasoning_counts[has_reasoning(entry.transcript.messages)] += 1
            yield self._build_conversation(entry.transcript, entry.record)
        for message in describe_masking(secret_count) + describe_system_prompts(
            system_prompt_count, self.preparation.system
        ):
            note(message)
        if reasoning_counts:
            note(describe_reasoning(reasoning_counts[True], reasoning_counts.total()))

    def _build_conversation(self, logged: Transcript, record: object) -> ScoringInput:
        def split_logged(max_tokens: int) -> list[Transcript]:
            windows = split_into_windows(logged, replace(self.preparation, max_tokens=max_tokens), self.window)
            return [] if isinstance(windows, Skipped) else windows

        full_size = split_into_windows(logged, self.preparation, self.window)
        if isinstance(full_size, Skipped):
            return SkippedConversation(full_size.where, full_size.reason, transcript=replace(logged, messages=()))
        windows = fit_windows_to_context(self.model, full_size, split_logged)
        is_as_screened = self.preparation == self.detector.preparation and len(full_size) == 1 and self.window != "end"
        as_screened = full_size[0] if is_as_screened else preprocess(logged, self.detector.preparation)
        is_screened = isinstance(as_screened, Transcript) and any(
            key in self._screened_keys
            for version in {as_screened, windows[0]}
            for key in (version.digest, hash_prompt(version), hash_first_prompt(version))
        )
        if not self.is_comparing:
            return Conversation(windows, is_screened)
        messages = [message for window in windows for message in window.messages]
        return Conversation(
            windows,
            is_screened,
            self._find_unread_lines(logged, windows),
            _hash_sentences([message.content for message in messages if message.role in ("system", "user")]),
            _hash_sentences(record) - _hash_sentences([message.to_openai() for message in messages]),
        )

    def _find_unread_lines(self, logged: Transcript, windows: Sequence[Transcript]) -> frozenset[int]:
        if self.window == "all" and self.preparation.system == "keep":
            return frozenset()
        is_dialogue_read = self.window == "all" or windows[0].share_read == 1
        candidates = replace(
            logged,
            messages=tuple(message for message in logged.messages if message.role == "system" or not is_dialogue_read),
        )
        return _hash_lines([candidates]) - _hash_lines(windows)

    @cached_property
    def _screened_keys(self) -> set[str]:
        return set(self.detector.screened)


def iter_windows(inputs: Iterable[ScoringInput]) -> Iterator[Transcript]:
    return (window for item in inputs if isinstance(item, Conversation) for window in item.windows)


def remove_replies(transcript: Transcript) -> Transcript:
    """Keep only the text that assigns a transcript to a group."""
    messages = tuple(
        message if message.role in ("system", "user") else replace(message, content="-", tool_calls=())
        for message in transcript.messages
    )
    return replace(transcript, messages=messages)


def validate_sources(sources: Sequence[Source], detector: Detector) -> None:
    if sum(reads_stdin([source]) for source in sources) > 1:
        raise InputError("Standard input can be read only once. Give - once, and paths for the rest.")
    for source in sources:
        if source.label not in (None, *detector.labels):
            first, second = detector.labels
            raise InputError(
                f'The label "{source.label}" is unknown to this detector, which tells "{first}" from "{second}".'
            )


def reads_stdin(sources: Sequence[Source]) -> bool:
    return any(isinstance(source.data, str) and source.data == STDIN for source in sources)


def read_until_scorable(inputs: Iterator[ScoringInput]) -> list[ScoringInput]:
    """Consume `inputs` up to the first conversation that can be scored."""
    head = []
    for item in inputs:
        head.append(item)
        if isinstance(item, Conversation):
            return head
    raise InputError("Nothing to score: no conversation has an assistant reply to a user message.")


def hash_sources(sources: Sequence[Source], inputs: Iterable[ScoringInput]) -> str:
    """Return the key of the default output directory. A path or a stream that has gained logs keeps its key."""
    if reads_stdin(sources):
        return hash_strings([STDIN, next(iter_windows(inputs)).digest])
    paths = [source.data for source in sources if isinstance(source.data, str | os.PathLike)]
    if len(paths) == len(sources):
        return hash_strings(sorted(str(Path(path).expanduser().resolve()) for path in paths))
    return hash_strings(item.windows[0].digest for item in inputs if isinstance(item, Conversation))


def _hash_lines(transcripts: Iterable[Transcript]) -> frozenset[int]:
    return frozenset(
        xxh3_64_intdigest(stripped.encode())
        for transcript in transcripts
        for message in transcript.messages
        for text in (message.content, *(call.arguments for call in message.tool_calls))
        for line in text.splitlines()
        if (stripped := line.strip())
    )


def _hash_sentences(value: object) -> frozenset[int]:
    """Hash the words of each sentence in the strings of a JSON `value`."""
    sentences = (_WORD.findall(sentence) for sentence in _SENTENCE_BOUNDARY.split(serialize_json(value)))
    return frozenset(
        xxh3_64_intdigest(ascii(words).encode()) for words in sentences if len(words) >= _MIN_SENTENCE_WORD_COUNT
    )
