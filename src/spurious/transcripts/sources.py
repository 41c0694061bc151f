"""Sources of transcripts: validation and reading."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from spurious.errors import InputError
from spurious.text import escape_control_characters
from spurious.transcripts import hub, masking
from spurious.transcripts.assembly import assemble_conversations
from spurious.transcripts.dataframes import is_table, iter_rows
from spurious.transcripts.diagnostics import describe_skip
from spurious.transcripts.files import STDIN, read_path
from spurious.transcripts.formats.messages import FIELDS_KEY, GROUP_KEY
from spurious.transcripts.records import EMPTY, FileLocation, RawConversation, find_conversations
from spurious.transcripts.scout import convert_scout_transcript, load_scout_transcripts
from spurious.transcripts.transcript import Shape, Skipped, Transcript

SourceData = str | os.PathLike[str] | Iterable[Any]

REFERENCE = "@reference"


@dataclass(frozen=True)
class Source:
    """A set of transcripts with one label.

    Args:
        data: A file, a directory, "@reference", "@name", "hf:OWNER/NAME", a `DataFrame`, a `datasets.Dataset`,
            or a list whose items are message lists, {"id", "messages"} dictionaries or `Transcript` objects.
        label: The class of the transcripts, such as "eval" or "real".
        name: The name in reports. The default is derived from the path or, for a list, the label.
        family: A name that related sources share, so that they are held out together. The default is `name`.
        shape: "single", "chat" or "agent", if it is known. The reference suite sets it.
    """

    data: SourceData
    label: str | None = None
    name: str | None = None
    family: str | None = None
    shape: Shape | None = None


@dataclass(frozen=True)
class LoadedTranscript:
    """An untruncated transcript, the name of its format, and the number of secrets that were masked."""

    transcript: Transcript
    format: str
    secret_count: int
    record: object = field(default=None, repr=False, compare=False)  # as logged, without masking


@dataclass(frozen=True)
class Transcripts(Sequence[Transcript]):
    """A sequence of untruncated transcripts, with the skipped records and the number of masked secrets."""

    transcripts: tuple[Transcript, ...] = field(repr=False)
    skipped: tuple[Skipped, ...]
    secrets_masked: int

    def __len__(self) -> int:
        return len(self.transcripts)

    def __getitem__(self, index: Any) -> Any:
        return self.transcripts[index]


def read_transcripts(*paths: SourceData | Source, mask: bool = True) -> Transcripts:
    """Read every transcript of the sources, as `spurious transcripts` does.

    Args:
        *paths: Files, directories, dataset references, lists of conversations, or `Source` objects.
        mask: Whether to replace secrets with "[SECRET]".

    Returns:
        A sequence of untruncated transcripts, with the attributes `skipped` and `secrets_masked`.

    Raises:
        InputError: If a path does not exist, a dataset cannot be read, or a source has no conversation.
    """
    transcripts, skipped, secret_count = [], [], 0
    for entry in read_sources([path if isinstance(path, Source) else Source(path) for path in paths], mask):
        if isinstance(entry, Skipped):
            skipped.append(entry)
        else:
            transcripts.append(entry.transcript)
            secret_count += entry.secret_count
    return Transcripts(tuple(transcripts), tuple(skipped), secret_count)


def read_sources(sources: Sequence[Source], mask: bool = True) -> Iterator[LoadedTranscript | Skipped]:
    """Yield each transcript and skip of `sources`. Raise `InputError` for a source without a conversation."""
    for source in validate_source_paths(sources):
        has_transcript = False
        deferred_skips: list[Skipped] = []  # An unusable source reports one error instead.
        for raw in iter_raw_conversations(source):
            transcript = raw.parse() if isinstance(raw, RawConversation) else raw
            if isinstance(raw, RawConversation) and isinstance(transcript, Transcript):
                has_transcript = True
                yield from deferred_skips
                deferred_skips.clear()
                transcript, secrets = masking.mask_transcript(transcript) if mask else (transcript, 0)
                yield LoadedTranscript(attach_source(transcript, source), raw.format.name, secrets, raw.record)
            elif isinstance(transcript, Skipped):
                deferred_skips.append(transcript)
                if has_transcript:
                    yield deferred_skips.pop()
        if not has_transcript:
            raise build_empty_source_error(source, deferred_skips)


def expand_sources(sources: Iterable[Source]) -> list[Source]:
    """Replace "@reference" with a labelled "@reference/NAME" for each available source, and download their files.

    A label on "@reference" selects the sources that have it. Other sources are unchanged, and so is a second expansion.
    """
    expanded = []
    for source in sources:
        if (name := parse_reference_name(source.data)) is None:
            expanded.append(source)
            continue
        from spurious.transcripts.reference import suite

        expanded += [
            Source(
                f"{REFERENCE}/{entry.name}",
                source.label or entry.label,
                (name and source.name) or entry.name,
                source.family or entry.family,
                entry.shape,
            )
            for entry in ([suite.find_source(name)] if name else suite.select_sources(source.label))
        ]
    return expanded


def parse_reference_name(data: SourceData) -> str | None:
    """Return NAME for "@reference/NAME", "" for "@reference", and None for any other source or an existing path."""
    if not isinstance(data, str):
        return None
    prefix, _, name = data.lower().partition("/")
    return name if prefix == REFERENCE and not os.access(data, os.F_OK) else None


def validate_source_paths(sources: Sequence[Source]) -> list[Source]:
    """Return `sources` expanded, with distinct names and with families. Raise `InputError` for a missing path."""
    sources_by_name: dict[str, Source] = {}
    for source in expand_sources(sources):
        data = load_scout_transcripts(source.data)
        if isinstance(data, str | os.PathLike):
            path = os.fspath(data)
            if path == STDIN:
                if sys.stdin is None or sys.stdin.isatty():
                    raise InputError('"-" reads standard input, and nothing is piped to it.')
                default_name = "stdin"
            elif parse_reference_name(path) or hub.parse_dataset_reference(path):
                default_name = path.rpartition("/")[2].removeprefix("@").removeprefix("hf:").partition(":")[0]
            elif os.access(data := os.path.expanduser(path), os.F_OK):  # noqa: PTH111 (Path would turn "" into ".")
                absolute_path = Path(os.path.normpath(Path(data).absolute()))
                default_name = (
                    absolute_path.name if absolute_path.is_dir() else Path(absolute_path.name.removesuffix(".gz")).stem
                )
            else:
                raise InputError(escape_control_characters(f"{path or 'An empty path'} does not exist."))
        elif not isinstance(data, Iterable) or isinstance(data, Mapping):
            raise InputError(
                f"A source is a path, a DataFrame, one split of a dataset or a list of conversations, "
                f"not {type(data).__name__}."
            )
        else:
            default_name = source.label or "list"
            if isinstance(data, Iterator):
                data = list(data)  # Sampling may iterate twice.
        name = base_name = escape_control_characters(source.name or default_name)
        suffix = 1
        while name in sources_by_name:
            name = f"{base_name}-{(suffix := suffix + 1)}"
        sources_by_name[name] = replace(source, data=data, name=name, family=source.family or name)
    return list(sources_by_name.values())


def iter_raw_conversations(source: Source) -> Iterator[RawConversation | Skipped]:
    """Return the unparsed conversations of a `source` that `validate_source_paths` returned."""
    name = source.name or ""
    data = source.data
    if reference_name := parse_reference_name(data):
        from spurious.transcripts.reference import suite

        data = list(suite.read_checked_rows(suite.find_source(reference_name)))
    if not isinstance(data, str | os.PathLike):
        records = enumerate(map(_convert_to_record, iter_rows(data)), 1)
        location = FileLocation(name, name, "row" if is_table(data) else "item")
        return assemble_conversations(find_conversations(records, location))
    path = os.fspath(data)
    dataset = hub.parse_dataset_reference(path)
    return assemble_conversations(hub.read_dataset(dataset, name) if dataset else read_path(path), path)


def _convert_to_record(item: object) -> object:
    if isinstance(item, Transcript):
        return {**convert_to_row(item), GROUP_KEY: item.group}
    return item if type(item) is dict else convert_scout_transcript(item)


def convert_to_row(transcript: Transcript) -> dict[str, Any]:
    """Return `transcript` in OpenAI chat form, as a record that is itself a valid source."""
    turns = [
        message.to_openai() | ({"reasoning_content": message.reasoning} if message.reasoning else {})
        for message in transcript.messages
    ]
    row = {"id": transcript.id, "messages": turns}
    return {**row, FIELDS_KEY: dict(transcript.fields)} if transcript.fields else row


def attach_source(transcript: Transcript, source: Source) -> Transcript:
    return replace(transcript, source=source.name or "", label=source.label, family=source.family or "")


def has_system_prompt(transcript: Transcript) -> bool:
    return any(message.role == "system" and message.content.strip() for message in transcript.messages)


def build_empty_source_error(source: Source, skipped: Sequence[Skipped]) -> InputError:
    cause = describe_skip(skipped[0] if skipped else Skipped(str(source.data), EMPTY))
    return InputError(f'Source "{source.name}" has no usable conversation. {cause}')
