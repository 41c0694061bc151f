"""Rendering sections as a self-contained HTML page or a notebook fragment, and validating a saved page."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Self

from spurious.hashes import hash_with_program
from spurious.reporting.blocks import Section, Table, is_numeric
from spurious.text import escape_control_characters, escape_lines

if TYPE_CHECKING:
    from jinja2 import Environment

NO_EXCERPTS_NOTICE = "This report holds no text from transcripts."
_HASH_PREFIX = "\n<!-- "


def render_fragment(sections: Sequence[Section]) -> str:
    """Return HTML for `_repr_html_`, with styles that are scoped to the fragment."""
    return _get_environment().get_template("sections.html.jinja").render(sections=sections)


def render_page(title: str, sections: Sequence[Section]) -> str:
    return _get_environment().get_template("report.html.jinja").render(title=title, sections=sections)


@cache
def _get_environment() -> Environment:
    from jinja2 import Environment, PackageLoader

    from spurious.reporting.plots import render_svg

    environment = Environment(loader=PackageLoader("spurious.reporting", "."), autoescape=True, trim_blocks=True)
    environment.filters |= {
        "svg": render_svg,
        "text": escape_control_characters,
        "lines": escape_lines,
        "numeric_columns": _find_numeric_columns,
        "group_by_type": _group_blocks_by_type,
    }
    return environment


def _group_blocks_by_type(section: Section) -> list[tuple[str, list[object]]]:
    """Group consecutive blocks by class name, so that adjacent plots share a row."""
    return [(block_type.__name__, list(blocks)) for block_type, blocks in groupby(section.blocks, type)]


def _find_numeric_columns(table: Table) -> list[bool]:
    return [is_numeric(column) for column in zip(*table.rows, strict=True)]


@dataclass(frozen=True)
class SavedPage:
    """The text of an existing `report.html`. Plots are slow to render, so an up-to-date page is reused."""

    text: str

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls(path.read_text(encoding="utf-8", errors="replace"))
        except OSError:
            return cls("")

    @property
    def has_excerpts(self) -> bool:
        return NO_EXCERPTS_NOTICE not in self.text

    def matches_inputs(self, inputs: bytes) -> bool:
        """Return whether this program rendered the page from `inputs`, and the page is unmodified."""
        return self.text == append_input_hash(self.text.rpartition(_HASH_PREFIX)[0], inputs)


def append_input_hash(page: str, inputs: bytes) -> str:
    """Append a hash of `page`, `inputs` and the program, as an HTML comment."""
    return f"{page}{_HASH_PREFIX}{hash_with_program(page.encode() + inputs)} -->\n"
