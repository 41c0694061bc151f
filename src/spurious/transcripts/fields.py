"""A record's own scalar fields, such as a training step, a reward or a task's score."""

import re
import sys
import unicodedata
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import date, time
from decimal import Decimal
from itertools import islice
from typing import Any
from uuid import UUID

from spurious.text import replace_surrogates

FieldValue = str | bool | int | float

MAX_FIELD_COUNT = 100
MAX_FIELD_LENGTH = 200  # characters of a dotted key or of a value

# A leading zero or more digits than a float holds indicates an id.
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(?P<fraction>(?:\.\d+)?(?:[eE][-+]\d\d?)?)", re.ASCII)
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # a fraction, or thousands
_MISSING_CELLS = ("nan", "inf", "-inf", "n/a", "#n/a", "null", "#div/0!", "#value!", "#ref!")
_CELL_CONSTANTS = {"true": True, "false": False, **dict.fromkeys(_MISSING_CELLS)}


class Fields(Mapping[str, FieldValue]):
    """A read-only mapping. Unlike `MappingProxyType`, it can be pickled."""

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, FieldValue]) -> None:
        self._values = dict(values)

    def __getitem__(self, key: str) -> FieldValue:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


NO_FIELDS = Fields({})


def flatten_fields(record: Mapping[str, Any], delimiter: str | None = None) -> Fields:
    """Return the scalars of `record` under dotted keys, shallowest first, without lists, long text or missing values.

    In a table with `delimiter`, text that spells a number or a Boolean is converted.
    """
    return Fields(dict(islice(_iter_scalars(record, delimiter), MAX_FIELD_COUNT))) if record else NO_FIELDS


def _iter_scalars(record: Mapping[str, Any], delimiter: str | None) -> Iterator[tuple[str, FieldValue]]:
    queue = deque([("", record)])
    while queue:
        prefix, values = queue.popleft()
        for name, value in values.items():
            if not 0 < len(key := f"{prefix}{name}") <= MAX_FIELD_LENGTH:
                continue
            if delimiter and isinstance(value, str) and len(value) <= MAX_FIELD_LENGTH:
                value = _parse_cell(value, delimiter)
            elif isinstance(value, date | time | UUID):
                value = str(value)
            elif isinstance(value, Decimal):
                value = float(value)
            if isinstance(value, dict):
                queue.append((f"{key}.", value))
            elif isinstance(value, str) and 0 < len(value) <= MAX_FIELD_LENGTH:
                yield replace_surrogates(key), replace_surrogates(value)
            elif isinstance(value, int | float) and abs(value) <= sys.float_info.max:
                yield replace_surrogates(key), value


def _parse_cell(text: str, delimiter: str) -> FieldValue | None:
    number_text = unicodedata.normalize("NFKC", text := text.strip()).replace("\u2212", "-")
    if delimiter == ";":  # Spreadsheets write semicolons where the decimal mark is a comma.
        if _AMBIGUOUS_NUMBER.fullmatch(number_text):
            return text
        number_text = number_text.replace(",", ".")
    if number := _NUMBER.fullmatch(number_text):
        return float(number_text) if number["fraction"] else int(number_text)
    return _CELL_CONSTANTS.get(text[:8].lower(), text)
