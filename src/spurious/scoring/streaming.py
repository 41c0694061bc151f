"""Input of any size in bounded memory: spooled to disk to be read again, or batched as it arrives."""

import pickle
import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO

from spurious.errors import InputError

_MAX_BYTES_IN_MEMORY = 4_000_000


@dataclass(frozen=True)
class Spool[Item]:
    file: IO[bytes]
    item_count: int

    def __len__(self) -> int:
        return self.item_count

    def __iter__(self) -> Iterator[Item]:
        offset = 0
        for _ in range(self.item_count):
            self.file.seek(offset)  # Several iterators may be active.
            item = pickle.load(self.file)
            offset = self.file.tell()
            yield item


@contextmanager
def open_spool[Item](items: Iterable[Item]) -> Iterator[Spool[Item]]:
    """The file is private and unnamed, so no other process can access it, and it is deleted on exit."""
    with SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY) as file:
        item_count = 0
        for item in items:
            try:
                pickle.dump(item, file)
            except OSError as error:
                raise InputError(f"Cannot write a temporary file: {error.strerror}. Set TMPDIR elsewhere.") from None
            item_count += 1
        yield Spool(file, item_count)


def iter_ready_batches[Item](items: Iterable[Item], max_size: int) -> Iterator[list[Item]]:
    """Yield whatever has arrived, so that a slow producer delays nothing and a fast one fills each batch."""
    buffer: queue.Queue[tuple[Item] | Exception | None] = queue.Queue(max_size)

    def fill_buffer() -> None:
        try:
            for item in items:
                buffer.put((item,))
            buffer.put(None)
        except Exception as error:
            buffer.put(error)

    threading.Thread(target=fill_buffer, daemon=True).start()
    while True:
        entries = [buffer.get(), *(buffer.get() for _ in range(buffer.qsize()))]
        if batch := [entry[0] for entry in entries if isinstance(entry, tuple)]:
            yield batch
        if isinstance(entries[-1], Exception):
            raise entries[-1]
        if entries[-1] is None:
            return
