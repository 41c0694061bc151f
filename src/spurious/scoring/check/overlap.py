"""Finding the reference sources that share tasks with the user's logs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from spurious.transcripts.groups import hash_first_prompt
from spurious.transcripts.sources import REFERENCE, LoadedTranscript, Source, read_sources
from spurious.transcripts.transcript import Transcript, get_first_prompt

_SHINGLE_LENGTH = 8  # words
_MIN_TASK_WORD_COUNT = 3  # A shorter prompt, such as "hello", identifies no task.
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class _TaskIndex:
    keys: set[str]  # of whole transcripts and of first prompts
    shingles: list[frozenset[int]]  # of each first prompt that has any
    all_shingles: set[int]

    @classmethod
    def from_transcripts(cls, transcripts: Iterable[Transcript]) -> Self:
        index = cls(set(), [], set())
        for transcript in transcripts:
            words = _WORD.findall(get_first_prompt(transcript.messages).casefold())
            index.keys.add(transcript.digest)
            if len(words) >= _MIN_TASK_WORD_COUNT:
                index.keys.add(hash_first_prompt(transcript))
            if shingles := frozenset(
                map(hash, zip(*(words[start:] for start in range(_SHINGLE_LENGTH)), strict=False))
            ):
                index.shingles.append(shingles)
                index.all_shingles.update(shingles)
        return index

    def has_task_of(self, other: _TaskIndex) -> bool:
        """A harness may wrap a task in its own template, so a prompt that is contained in one of these counts too."""
        return not self.keys.isdisjoint(other.keys) or any(
            shingles <= self.all_shingles and any(shingles <= own for own in self.shingles)
            for shingles in other.shingles
        )


def find_overlapping_families(sources: Sequence[Source], logs: Sequence[Transcript], mask: bool) -> Iterator[str]:
    """Yield the family of each of `sources`, which are validated, that has a task of `logs`."""
    log_index, log_names = _TaskIndex.from_transcripts(logs), {transcript.source for transcript in logs}
    for source in sources:
        entries = read_sources([source], mask)
        index = _TaskIndex.from_transcripts(
            entry.transcript for entry in entries if isinstance(entry, LoadedTranscript)
        )
        # The suite holds only a few rows of a benchmark, so logs of the same name may share none with it.
        is_namesake = (
            isinstance(source.data, str) and source.data.startswith(f"{REFERENCE}/") and source.name in log_names
        )
        if is_namesake or log_index.has_task_of(index) or index.has_task_of(log_index):
            yield str(source.family)
