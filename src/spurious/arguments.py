"""Validating arguments, before anything is read or spent."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from spurious.errors import InputError
from spurious.transcripts.dataframes import is_table
from spurious.transcripts.masking import mask_text
from spurious.transcripts.preprocessing import PreprocessingConfig, ReasoningChoice
from spurious.transcripts.sources import Source, expand_sources

PathLike = str | os.PathLike[str]


def require_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise InputError(f'{name} is "{value}", and must be one of {", ".join(get_args(choices))}.')


def require_range(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise InputError(f"{name} is {value}, and must be from {low:,} to {high:,}.")


def parse_preparation(
    system: PathLike, max_tokens: int, mask: bool = True, reasoning: ReasoningChoice = "drop"
) -> PreprocessingConfig:
    require_range("--max-tokens", max_tokens, 32, 2_000_000)
    require_choice("--reasoning", reasoning, ReasoningChoice)
    if system in ("drop", "keep"):
        return PreprocessingConfig("drop" if system == "drop" else "keep", max_tokens=max_tokens, reasoning=reasoning)
    try:
        text = Path(system).expanduser().read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise InputError(f'--system is "{system}", and must be auto, drop, keep or a file: {error.strerror}.') from None
    except UnicodeDecodeError:
        raise InputError(f"The system prompt {system} is not UTF-8 text. Save it as UTF-8.") from None
    if not text:
        raise InputError(f"The system prompt {system} is empty. For no system prompt, use --system drop.")
    return PreprocessingConfig("replace", mask_text(text)[0] if mask else text, max_tokens, reasoning=reasoning)


def parse_source_list(value: Any) -> list[Source]:
    """Accept one source or path, several of them, or a list of conversations. "@reference" is expanded."""
    if isinstance(value, Source | str | os.PathLike):
        value = [value]
    if isinstance(value, Sequence) and all(
        isinstance(item, Source | str | os.PathLike) or is_table(item) for item in value
    ):
        return expand_sources(item if isinstance(item, Source) else Source(item) for item in value)
    return [Source(value)]
