"""Codex's paginated history. A revert or a fork starts a file whose `history_base` names a prefix of another."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from spurious.transcripts.files import read_path
from spurious.transcripts.formats.format import Json, as_object, omit_keys
from spurious.transcripts.records import RawConversation
from spurious.transcripts.transcript import Skipped

_FILE_NAME = re.compile(r"rollout-.{19}-(?P<thread>[^_.]+)(?:_(?P<rollout>[^.]+))?\.jsonl(?:\.zst)?")
_SESSION_DIRECTORIES = ("sessions", "archived_sessions")


class _RolloutIndex(NamedTuple):
    paths: dict[str, Path]  # by rollout id
    replacements: dict[str, Path]  # the file of each thread's last revert, by thread id


@dataclass
class HistoryResolver:
    """Joins the rollouts of the source at `source_path`. As in Codex, they are found by their file names."""

    source_path: Path
    indexes: dict[Path, _RolloutIndex] = field(default_factory=dict)

    def resolve_history(self, raw: RawConversation) -> Iterator[RawConversation | Skipped]:
        """Yield `raw` with its inherited records, or a skip if a later file of the source replaces it."""
        metadata, path = _get_metadata(raw.record), Path(raw.location.path).absolute()
        if metadata.get("history_mode") != "paginated" and not metadata.get("history_base"):
            yield raw
            return
        index = self._get_index(path)
        name = _FILE_NAME.fullmatch(path.name)
        replacement = index.replacements.get(name["thread"], path) if name else path
        if replacement.stem not in (path.stem, path.name) and replacement.is_relative_to(self.source_path):
            yield Skipped(raw.where, "the thread was reverted, and continues in a later file", is_deliberate=True)
            return
        records, base = raw.record[1:], metadata.get("history_base")
        unread_paths = dict(index.paths) if base else {}  # Reading a file once ends a cycle.
        while isinstance(base, dict) and (base_path := unread_paths.pop(str(base.get("thread_id")), None)):
            entries = list(read_path(str(base_path)))
            yield from (entry for entry in entries if isinstance(entry, Skipped))
            sessions = [entry.record for entry in entries if isinstance(entry, RawConversation)]
            if len(sessions) != 1 or not isinstance(end := base.get("end_ordinal_exclusive"), int):
                break
            records = [record for record in sessions[0][1:] if _is_before(record, end)] + records
            base = _get_metadata(sessions[0]).get("history_base")
        # The parser refuses a rollout that still has a base.
        header = {"type": "session_meta", "payload": omit_keys(metadata, ["history_base"])}
        yield raw if base else raw._replace(record=[header, *records])

    def _get_index(self, path: Path) -> _RolloutIndex:
        home = next((parent.parent for parent in path.parents if parent.name in _SESSION_DIRECTORIES), None)
        if (root := home or self.source_path) not in self.indexes:
            if home:
                files = [file for name in _SESSION_DIRECTORIES for file in (home / name).rglob("rollout-*")]
            else:
                files = list(root.rglob("rollout-*") if root.is_dir() else root.parent.glob("rollout-*"))
            index = self.indexes[root] = _RolloutIndex({}, {})
            names = [(name, file) for file in files if (name := _FILE_NAME.fullmatch(file.name))]
            for name, file in sorted(names, key=lambda pair: pair[1].name):  # A name starts with its time.
                index.paths[name["rollout"] or name["thread"]] = file
                if name["rollout"]:
                    index.replacements[name["thread"]] = file
        return self.indexes[root]


def _get_metadata(records: list[Json]) -> Json:
    return as_object(records[0].get("payload")) if isinstance(records, list) and records else {}


def _is_before(record: Json, end_ordinal: int) -> bool:
    return isinstance(ordinal := record.get("ordinal"), int) and ordinal < end_ordinal
