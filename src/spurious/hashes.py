"""Stable hashes."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_SOURCE_SUFFIXES = (".py", ".jinja", ".txt")


def compute_short_hash(text: str) -> str:
    """Stored keys and seeded orders depend on it, so it must never change."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def hash_strings(strings: Iterable[str]) -> str:
    return compute_short_hash(ascii(list(strings)))


def hash_with_program(inputs: bytes) -> str:
    """Hash `inputs` and this program's source, as the cache key of a derived result."""
    files = sorted(path for path in Path(__file__).parent.rglob("*.*") if path.suffix in _SOURCE_SUFFIXES)
    return hashlib.sha256(b"".join([inputs, *map(Path.read_bytes, files)])).hexdigest()
