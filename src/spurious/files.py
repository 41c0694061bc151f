"""Atomic file writes."""

from pathlib import Path

from spurious.errors import Stopped


def write_atomically(path: Path, text: str) -> None:
    """A kill or a full disk leaves the old file, never part of the new one."""
    temporary_path = path.with_name(f".{path.name}.tmp")
    try:
        temporary_path.write_text(text, encoding="utf-8")
        temporary_path.replace(path)
    except OSError as error:
        temporary_path.unlink(missing_ok=True)
        raise Stopped(
            f"Cannot write {path}: {error.strerror}. The responses are saved: fix that, and run again."
        ) from None
