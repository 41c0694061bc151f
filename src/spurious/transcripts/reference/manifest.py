"""The schema of `manifest.toml`, which lists the origins of the public sources and holds none of their text."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from spurious.transcripts.transcript import Shape

Commit = Annotated[str, Field(pattern="^[0-9a-f]{40}$")]


class OriginFile(BaseModel, frozen=True, extra="forbid"):
    path: str
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    size: int  # bytes
    rows: tuple[int, ...] = (1,)  # the checked conversations, numbered from 1 in the file's order


class ColumnMapping(BaseModel, frozen=True, extra="forbid"):
    """The dotted paths, such as "choices.0.text", at which a JSON, JSON Lines or CSV file holds its conversations."""

    records: str | None = None  # the list of rows, if it is not the whole document
    messages: str | None = None  # a row's list of messages
    turns: tuple[str, ...] = ()  # a row's texts, which alternate and end with the assistant's
    joined_file: OriginFile | None = None  # a table in the same order, whose columns are under "joined"


class ReferenceSource(BaseModel, frozen=True, extra="forbid"):
    """One source. With neither `columns` nor `turn_pattern`, its format is detected like that of any log."""

    name: str
    label: Literal["eval", "real"]
    family: str
    shape: Shape
    kind: Literal["capability", "alignment", "use"]
    description: str
    credit: str
    licence: str
    licence_path: str
    licence_commit: Commit | None = None  # if `commit` is on a branch that holds only logs
    repository: str  # OWNER/NAME on GitHub
    commit: Commit
    columns: ColumnMapping | None = None
    # For a text file with one conversation: the groups are "user", "assistant", "tool" and "tool_calls".
    turn_pattern: re.Pattern[str] | None = None
    text_digest: str  # of the checked text, so that tests detect a reader change that alters it
    files: tuple[OriginFile, ...]

    @property
    def required_files(self) -> tuple[OriginFile, ...]:
        return (*self.files, self.columns.joined_file) if self.columns and self.columns.joined_file else self.files


class Manifest(BaseModel, frozen=True, extra="forbid"):
    max_tokens: int  # Only this much of each row was checked, so no more is read.
    sources: tuple[ReferenceSource, ...]


@cache
def load_manifest() -> Manifest:
    return Manifest.model_validate(tomllib.loads((files(__package__) / "manifest.toml").read_text(encoding="utf-8")))
