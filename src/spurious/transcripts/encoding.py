"""Validation of a text file's encoding."""

import codecs
from typing import IO

NOT_UTF8 = 'the text is not UTF-8: save the file as UTF-8 (in Excel, as "CSV UTF-8")'

_CHUNK_SIZE = 1 << 14  # small enough that most chunks are ASCII, which needs no decoding
_COUNTING_SIZE = 1 << 20


def is_valid_utf8(text: str) -> bool:
    """Return whether `text` has no surrogates. Invalid bytes are decoded to them, so that only one record is lost."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def has_other_encoding(stream: IO[bytes]) -> bool:
    """Return whether invalid bytes outnumber the valid non-ASCII characters of `stream`.

    If they do not, it is UTF-8 with damaged records. An incomplete last character is not counted.
    """
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while chunk := stream.read(_CHUNK_SIZE):
            if not chunk.isascii() or decoder.getstate()[0]:
                decoder.decode(chunk)
        return False
    except UnicodeDecodeError:
        stream.seek(0)
    decoder, balance = codecs.getincrementaldecoder("utf-8")("replace"), 0
    while balance >= 0 and (chunk := stream.read(_COUNTING_SIZE)):
        text = decoder.decode(chunk)
        balance += len(text) - len(text.encode("ascii", "ignore")) - 2 * text.count("\ufffd")
    return balance < 0
