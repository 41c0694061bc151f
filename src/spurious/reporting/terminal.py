"""Terminal output. User text is printed literally, never as markup or control codes."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from spurious.reporting import blocks
from spurious.reporting.blocks import Section
from spurious.text import escape_control_characters

_PIPED_WIDTH = 160
_MAX_RICH_TABLE_ROWS = 200  # Rich lays out longer tables slowly.


def print_section(section: Section) -> None:
    """Print `section`, without plots, snippets or collapsed tables."""
    for block in section.blocks:
        if isinstance(block, blocks.Paragraph):
            print_text(block.text, {"lead": "bold", "plain": "", "quiet": "dim"}[block.tone])
        elif isinstance(block, blocks.Metric):
            print_text(f"{block.name}: {block.value} ({block.detail})")
        elif isinstance(block, blocks.Table) and not block.collapsed_title:
            _print_table(block.headings, block.rows)


def print_text(text: str, style: str = "") -> None:
    _create_console().print(Text(escape_control_characters(text), style), soft_wrap=True)


def _print_table(headings: Sequence[str], rows: Sequence[Iterable[str]]) -> None:
    if len(rows) > _MAX_RICH_TABLE_ROWS:
        print("\n".join("\t".join(map(escape_control_characters, row)) for row in (headings, *rows)))
    elif rows:
        table = Table(
            *(Column(Text(escape_control_characters(heading)), overflow="fold") for heading in headings),
            box=box.SIMPLE_HEAD,
            pad_edge=False,
        )
        for row in rows:
            table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
        _create_console().print(table)


def _create_console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=_PIPED_WIDTH)
