"""Regrouping of the records of interleaved sessions, in bounded memory."""

import pickle
from array import array
from collections.abc import Iterator
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

from spurious.transcripts.limits import MAX_SPOOL_MEMORY


class Run(NamedTuple):
    session_id: str | None
    start: int  # the number of the first record
    records: list[dict[str, Any]]


def merge_runs(runs: Iterator[Run]) -> Iterator[Run]:
    """Yield one run for each session. Until the last run is read, the records are kept in a temporary file."""
    first = next(runs)
    if (second := next(runs, None)) is None:
        yield first
        return
    offsets: dict[str | None, array[int]] = {}
    with SpooledTemporaryFile(MAX_SPOOL_MEMORY) as spool:
        for run in chain([first, second], runs):
            offsets.setdefault(run.session_id, array("Q")).append(spool.tell())
            spool.write(pickle.dumps((run.start, run.records)))
        for session_id, session_offsets in offsets.items():
            parts = []
            for offset in session_offsets:
                spool.seek(offset)
                parts.append(pickle.load(spool))
            yield Run(session_id, parts[0][0], [record for _, records in parts for record in records])
