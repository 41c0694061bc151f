"""Inspect Scout's transcripts as records. Scout imports them from tracing services, so this project needs no client."""

import sys
from collections.abc import AsyncIterable
from typing import Any

from spurious.transcripts.formats.format import Json


def load_scout_transcripts(data: Any) -> Any:
    """Return the records of a Scout collection or importer, or else `data` itself."""
    if not isinstance(data, AsyncIterable) and not _is_scout_object(data, "Transcripts"):
        return data
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as executor:  # A notebook already runs an event loop in this thread.
        return executor.submit(asyncio.run, _collect_records(data)).result()


async def _collect_records(data: Any) -> list[object]:
    if isinstance(data, AsyncIterable):
        return [convert_scout_transcript(item) async for item in data]
    content = sys.modules["inspect_scout"].TranscriptContent(messages="all")
    async with data.reader() as reader:
        return [convert_scout_transcript(await reader.read(info, content)) async for info in reader.index()]


def convert_scout_transcript(item: Any) -> object:
    """Return a Scout `Transcript` with the columns that Scout's database has, and any other `item` itself."""
    if not _is_scout_object(item, "Transcript"):
        return item
    record: Json = item.model_dump(exclude={"events", "timelines", "metadata"})
    return {**item.metadata, **record}


def _is_scout_object(value: object, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("inspect_scout"), class_name, ()))
