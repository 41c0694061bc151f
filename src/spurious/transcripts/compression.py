"""Decompression of streams and zip members, within a `DecompressionLimit`."""

import bz2
import copy
import gzip
import io
import lzma
import re
import tarfile
import zlib
from compression import zstd
from typing import IO, Any
from zipfile import ZIP_STORED, ZIP_ZSTANDARD, BadZipFile, ZipFile

from spurious.transcripts.limits import DecompressionLimit, ParseError

# zipfile raises RuntimeError for a password or an unknown method, and ValueError for a damaged directory.
READ_ERRORS = (
    *(OSError, ParseError, EOFError, RuntimeError, ValueError),
    *(BadZipFile, tarfile.TarError, zstd.ZstdError, zlib.error, lzma.LZMAError),
)
BUFFER_SIZE = 1 << 16

_OPENERS = {
    re.compile(rb"\x1f\x8b"): gzip.open,
    re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"): zstd.open,  # pzstd starts with a skippable frame.
    re.compile(rb"BZh[1-9]1AY&SY"): bz2.open,
    re.compile(rb"\xfd7zXZ\0"): lzma.open,
}


def open_decompressed(stream: IO[bytes], head: bytes, limit: DecompressionLimit) -> IO[bytes] | None:
    """Return the decompressed `stream`, or None if its first bytes, `head`, show no compression."""
    opener: Any = next((opener for magic, opener in _OPENERS.items() if magic.match(head)), None)
    return opener and io.BufferedReader(_LimitedReader(opener(stream), limit, stream.seekable()), BUFFER_SIZE)


def open_zip_member(archive: ZipFile, name: str) -> IO[bytes]:
    """Open a member. zipfile stops after one Zstandard frame, and Inspect writes several for a large sample."""
    info = copy.copy(archive.getinfo(name))
    if info.compress_type != ZIP_ZSTANDARD:
        return archive.open(info)
    limit = DecompressionLimit(info.file_size)
    info.compress_type, info.file_size = ZIP_STORED, info.compress_size
    info.CRC = None  # type: ignore[assignment]  # This disables the check, which is of the decompressed bytes.
    return io.BufferedReader(_LimitedReader(zstd.ZstdFile(archive.open(info)), limit, True), BUFFER_SIZE)


class _LimitedReader(io.RawIOBase):
    """Enforces a `DecompressionLimit` on a stream, whose size is unknown until it is read. A reread is not counted."""

    def __init__(self, stream: io.BufferedIOBase, limit: DecompressionLimit, is_seekable: bool) -> None:
        self._stream, self._limit, self._is_seekable = stream, limit, is_seekable
        self._position = self._counted_size = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._is_seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._stream.seek(offset, whence)
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = self._stream.readinto1(buffer)
        self._position += size
        self._limit.consume(max(0, self._position - self._counted_size))
        self._counted_size = max(self._counted_size, self._position)
        return size
