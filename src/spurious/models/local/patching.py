"""Temporary changes to a network's modules and config."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def override_attribute(target: object, name: str, value: Any) -> Iterator[None]:
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)
