"""Log formats. Every `Format` that a module of this package defines is registered automatically."""

import pkgutil
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import import_module

from spurious.transcripts.formats.format import Format, Json


@cache
def load_formats() -> tuple[Format, ...]:
    """Import this package's modules, and return their formats by descending `priority`, then by module name."""
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    formats = dict.fromkeys(value for module in modules for value in vars(module).values() if isinstance(value, Format))
    return tuple(sorted(formats, key=lambda format: -format.priority))


@lru_cache(maxsize=256)
def find_candidate_formats(keys: tuple[str, ...]) -> tuple[Format, ...]:
    key_set = frozenset(keys)
    return tuple(format for format in load_formats() if format.matches_keys(key_set))


def detect_format(keys: tuple[str, ...]) -> Format | None:
    """Return the format of highest priority that matches every record with these `keys`, or None."""
    return next((format for format in find_candidate_formats(keys) if format.matches_record is None), None)


@lru_cache(maxsize=256)
def detect_certain_format(keys: tuple[str, ...]) -> Format | None:
    """Return what `detect_record_format` returns if `keys` alone decide that, or else None. This is the fast path."""
    return next((None if format.matches_record else format for format in find_candidate_formats(keys)), None)


def detect_record_format(record: Json) -> Format | None:
    """Return the format of highest priority that matches `record`, or None."""
    for format in find_candidate_formats(tuple(record)):
        if format.matches_record is None or format.matches_record(record):
            return format
    return None


def detect_text_format(head: Sequence[str]) -> Format | None:
    """Return the text format of a file that starts with the lines `head`, or None."""
    lines = [line for line in head if not line.isspace()]
    formats = (format for format in load_formats() if format.text_layout and format.text_layout.matches_head(lines))
    return next(formats, None)
