"""Limits that reject a damaged or malicious file before it exhausts memory. Real logs are far below them."""

from dataclasses import dataclass

MEGABYTE = 1_000_000
MAX_RECORD_SIZE = 256 * MEGABYTE  # characters of one line, array item, table cell or JSON object
MAX_NESTING_DEPTH = 1000  # approximate; enforced by the JSON parsers
MAX_EXPANSION_RATIO = 500
MIN_EXPANSION_LIMIT = 128 * MEGABYTE  # allowed for an archive of any size
MAX_ARCHIVE_DEPTH = 3
MAX_UNKNOWN_RECORDS = 1000  # before the first conversation of a file
MAX_SPOOL_MEMORY = 16 * MEGABYTE  # a larger temporary copy is written to disk

TOO_LARGE = f"a record exceeds {MAX_RECORD_SIZE // MEGABYTE} MB"
TOO_DEEP = f"the record is nested more than about {MAX_NESTING_DEPTH:,} levels deep"
TOO_COMPRESSED = (
    f"the file expands to more than {MAX_EXPANSION_RATIO} times its size. If it is trusted, decompress it first"
)


class ParseError(Exception):
    """A file or record cannot be parsed. The message becomes `Skipped.reason`."""


class AbortedParse(ParseError):
    """The rest of the file cannot be read either."""


@dataclass
class DecompressionLimit:
    """The number of bytes to which one file, including its nested archives, may still expand."""

    remaining_bytes: int

    @classmethod
    def from_file_size(cls, size: int) -> DecompressionLimit:
        return cls(max(MIN_EXPANSION_LIMIT, MAX_EXPANSION_RATIO * size))

    def consume(self, size: int) -> None:
        self.remaining_bytes -= size
        if self.remaining_bytes < 0:
            raise ParseError(TOO_COMPRESSED)
