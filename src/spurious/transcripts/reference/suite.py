"""Selection and reading of the sources that `@reference` and `@reference/NAME` stand for."""

import sys
from collections.abc import Iterable, Iterator
from itertools import islice

from spurious.errors import InputError
from spurious.hashes import compute_short_hash
from spurious.text import escape_control_characters, pluralize
from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess
from spurious.transcripts.records import RawConversation
from spurious.transcripts.reference.download import MIRROR_VARIABLE, download_sources
from spurious.transcripts.reference.manifest import ReferenceSource, load_manifest
from spurious.transcripts.reference.reading import iter_conversations
from spurious.transcripts.transcript import Skipped, Transcript

MIN_SOURCES_PER_LABEL = 10


def find_source(name: str) -> ReferenceSource:
    sources = {source.name: source for source in load_manifest().sources}
    if name not in sources:
        name = escape_control_characters(name)
        raise InputError(f'The reference suite has no source "{name}". Choose from {", ".join(sources)}.')
    return sources[name]


def list_sources(label: str | None) -> list[ReferenceSource]:
    """Return the sources with `label`, or all of them for None."""
    if sources := [source for source in load_manifest().sources if label in (None, source.label)]:
        return sources
    raise InputError(
        f'@reference has the labels "eval" and "real", not "{escape_control_characters(label or "")}". '
        "Omit the label to use both."
    )


def select_sources(label: str | None) -> list[ReferenceSource]:
    """Download the sources with `label`, or all of them for None, and return those that have not gone."""
    sources = list_sources(label)
    missing_paths = download_sources(sources)
    for name, path in missing_paths.items():
        print(f'Left out the reference source "{name}": {path} has gone from its origin.', file=sys.stderr)
    available = [source for source in sources if source.name not in missing_paths]
    for required_label in dict.fromkeys(source.label for source in sources):
        if (count := sum(source.label == required_label for source in available)) < MIN_SOURCES_PER_LABEL:
            raise InputError(
                f'@reference has {pluralize(count, "available source")} labelled "{required_label}", and requires at '
                f"least {MIN_SOURCES_PER_LABEL}. Set {MIRROR_VARIABLE} to the URL of a complete mirror, or pass your "
                "own sources."
            )
    return available


def read_checked_rows(source: ReferenceSource) -> Iterator[Transcript]:
    """Yield the checked rows of `source`, cut to the length that was checked and without system prompts."""
    _require_files(source)
    preparation = PreprocessingConfig(max_tokens=load_manifest().max_tokens)
    for file_number, file in enumerate(source.files, 1):
        conversations = dict(enumerate(islice(iter_conversations(source, file), max(file.rows)), 1))
        for row in file.rows:
            transcript = conversations[row].parse() if row in conversations else Skipped("", "no reader finds it")
            if isinstance(transcript, Transcript):
                transcript = preprocess(transcript, preparation)
            if isinstance(transcript, Skipped):
                raise InputError(f'Row {row} of {file.path} in "{source.name}" is unreadable: {transcript.reason}.')
            yield Transcript(f"{source.name}:{file_number}:{row}", transcript.messages, group=transcript.group)


def read_all_rows(source: ReferenceSource) -> Iterator[RawConversation]:
    _require_files(source)
    rows = (raw for file in source.files for raw in iter_conversations(source, file))
    return (raw._replace(number=number, ordinal=number) for number, raw in enumerate(rows, 1))


def compute_text_digest(transcripts: Iterable[Transcript]) -> str:
    return compute_short_hash(" ".join(transcript.digest for transcript in transcripts))


def _require_files(source: ReferenceSource) -> None:
    if path := download_sources([source]).get(source.name):
        raise InputError(f'Source "{source.name}" cannot be read: {path} has gone from its origin.')
