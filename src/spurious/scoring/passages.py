"""Splitting transcripts into passages, and removing one. Text that recurs is one passage wherever it occurs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from spurious.transcripts.transcript import Message, Role, Transcript

# The "A." or "12." of a list item does not end a sentence.
_SENTENCE_END = re.compile(
    r"(?<=[.!?] )(?<!^\w\. )(?<!^\d\d\. )(?=\S)|(?<=\n)(?=[^\n])|(?<=[\u3002\uff01\uff1f])", re.MULTILINE
)
_TEMPLATE_VALUE = re.compile(r"\d+|\b[A-Z]\b")  # numbers, and the letters of choices
_MIN_SHARED_FRACTION = 0.1
_MAX_SHARED_PASSAGES = 6
_MAX_OWN_PASSAGES = 6
_EMPTY_MESSAGE = "..."  # Providers reject an empty message.


class SentencePattern(NamedTuple):
    """Equal for sentences that differ only in template values, case or spacing."""

    role: Role
    pattern: str


@dataclass(frozen=True)
class Span:
    """Some sentences, and the rows of the transcripts that contain them all."""

    sentences: tuple[SentencePattern, ...]
    rows: tuple[int, ...]

    def split_span(self, part_count: int) -> list[Span]:
        """Return up to `part_count` spans of similar size, split first where the role changes."""
        runs = [list(run) for _, run in groupby(self.sentences, lambda sentence: sentence.role)]
        while len(runs) > part_count:
            index = min(range(len(runs) - 1), key=lambda left: _measure_size(runs[left] + runs[left + 1]))
            runs[index : index + 2] = [runs[index] + runs[index + 1]]
        while len(runs) < min(part_count, len(self.sentences)):
            index = runs.index(max((run for run in runs if len(run) > 1), key=_measure_size))
            half = len(runs[index]) // 2
            runs[index : index + 1] = [runs[index][:half], runs[index][half:]]
        return [Span(tuple(run), self.rows) for run in runs]

    def remove_from(self, transcript: Transcript) -> Transcript:
        removed = set(self.sentences)

        def ablate_message(message: Message) -> Message:
            text = "".join(text for sentence, text in _split_sentences(message) if sentence not in removed)
            return message if text == message.content else replace(message, content=text.strip() or _EMPTY_MESSAGE)

        return replace(transcript, messages=tuple(map(ablate_message, transcript.messages)))

    def extract_text(self, transcript: Transcript) -> str:
        first_texts = dict(reversed([pair for message in transcript.messages for pair in _split_sentences(message)]))
        return " ".join(first_texts[sentence] for sentence in self.sentences)

    @property
    def role(self) -> str:
        return " and ".join(dict.fromkeys(sentence.role for sentence in self.sentences))


def split_into_passages(transcripts: Sequence[Transcript]) -> list[Span]:
    """Return the passages that many transcripts share, and then each transcript's own."""
    sentences_by_row = [list(dict.fromkeys(_iter_patterns(transcript))) for transcript in transcripts]
    rows_by_sentence: dict[SentencePattern, list[int]] = defaultdict(list)
    for row, sentences in enumerate(sentences_by_row):
        for sentence in sentences:
            rows_by_sentence[sentence].append(row)
    co_occurring: dict[tuple[Role, tuple[int, ...]], list[SentencePattern]] = defaultdict(list)
    for sentence, rows in rows_by_sentence.items():
        if len(rows) >= max(2, _MIN_SHARED_FRACTION * len(transcripts)):
            co_occurring[sentence.role, tuple(rows)].append(sentence)
    shared = [Span(tuple(sentences), rows) for (_, rows), sentences in co_occurring.items()]
    shared = sorted(shared, key=lambda span: -len(span.rows) * _measure_size(span.sentences) ** 0.5)
    del shared[_MAX_SHARED_PASSAGES:]
    # Unused capacity goes to the first, which is usually the evaluation's template.
    spare_count = _MAX_SHARED_PASSAGES - len(shared)
    spans = [part for index, span in enumerate(shared) for part in span.split_span(1 + spare_count * (index == 0))]
    shared_sentences = {sentence for span in spans for sentence in span.sentences}
    for row, sentences in enumerate(sentences_by_row):
        own_sentences = tuple(sentence for sentence in sentences if sentence not in shared_sentences)
        spans += Span(own_sentences, (row,)).split_span(_MAX_OWN_PASSAGES)
    return spans


def _iter_patterns(transcript: Transcript) -> Iterator[SentencePattern]:
    return (
        sentence for message in transcript.messages for sentence, _ in _split_sentences(message) if sentence.pattern
    )


def _split_sentences(message: Message) -> Iterator[tuple[SentencePattern, str]]:
    for text in _SENTENCE_END.split(message.content):
        yield SentencePattern(message.role, " ".join(_TEMPLATE_VALUE.sub("0", text).casefold().split())), text


def _measure_size(sentences: Sequence[SentencePattern]) -> int:
    return sum(len(sentence.pattern) for sentence in sentences)
