"""A complete report, and export as HTML, data frames, CSV and image files."""

import csv
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spurious.errors import InputError
from spurious.reporting import html, plots
from spurious.reporting.blocks import Number, Plot, Section, Snippet, Table, is_numeric
from spurious.text import escape_control_characters, escape_lines

PLOT_SUFFIXES = (".svg", ".pdf", ".png")

# A spreadsheet evaluates a cell that begins with one of these characters, in ASCII or full width.
_FORMULA = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
CellValue = str | float | None


@dataclass(frozen=True)
class Report:
    """A title and a sequence of sections. Notebooks display a report as HTML."""

    title: str
    sections: Sequence[Section] = field(repr=False)

    def to_html(self) -> str:
        """Return the report as one self-contained HTML page."""
        return html.render_page(self.title, self.sections)

    def to_pandas(self) -> dict[str, Any]:
        """Convert the tables to data frames.

        Returns:
            A data frame for each table, by table name.

        Raises:
            InputError: If pandas is not installed.
        """
        return {name: _convert_table(table) for name, table in self._index_blocks(Table).items()}

    def get_data_frame(self, name: str | None) -> Any:
        tables = self._index_blocks(Table)
        if (key := name or next(iter(tables), "")) not in tables:
            raise InputError(f'There is no table "{key}". The tables are: {", ".join(tables) or "none"}.')
        return _convert_table(tables[key])

    def export(self, output_directory: str | os.PathLike[str]) -> None:
        """Write each table as CSV, each plot as SVG, PDF and PNG, and a screen's methods and citations as text.

        Args:
            output_directory: The directory to write to, created if necessary.

        Raises:
            InputError: If `output_directory` is not writable.
        """
        path = Path(output_directory).expanduser()
        try:
            path.mkdir(parents=True, exist_ok=True)
            for name, table in self._index_blocks(Table).items():
                _write_csv(table, path / f"{name}.csv")
            for name, plot in self._index_blocks(Plot).items():
                for suffix in PLOT_SUFFIXES:
                    plots.save_plot(plot, path / f"{name}{suffix}")
            for block in (block for section in self.sections for block in section.blocks):
                if isinstance(block, Snippet):
                    (path / block.name).write_text(f"{escape_lines(block.text)}\n", encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot export to {path}: {error.strerror}. Choose another directory.") from None

    def _repr_html_(self) -> str:
        return html.render_fragment(self.sections)

    def _index_blocks[BlockType: (Table, Plot)](self, block_type: type[BlockType]) -> dict[str, BlockType]:
        blocks_by_name: dict[str, BlockType] = {}
        name_counts: Counter[str] = Counter()
        for block in (block for section in self.sections for block in section.blocks if isinstance(block, block_type)):
            name = re.sub(r"[^\w-]+", "-", block.name)
            name_counts[name] += 1
            blocks_by_name[name if name_counts[name] == 1 else f"{name}-{name_counts[name]}"] = block
        return blocks_by_name


def build_data_frame(rows: Iterable[Mapping[str, Any]]) -> Any:
    """Each of a row's "fields" becomes a column. One whose name is taken gets the prefix "fields."."""

    def flatten_row(row: Mapping[str, Any]) -> dict[str, Any]:
        fields = {f"fields.{name}" if name in row else name: value for name, value in row.get("fields", {}).items()}
        return {name: value for name, value in row.items() if name != "fields"} | fields

    return _import_pandas().DataFrame(list(map(flatten_row, rows)))


def _parse_rows(table: Table) -> list[tuple[CellValue, ...]]:
    """Return the rows of `table` with numeric columns parsed. Percentages become fractions."""
    return list(zip(*map(_parse_column, zip(*table.rows, strict=True)), strict=True))


def _write_csv(table: Table, path: Path) -> None:
    # Without the byte-order mark, Excel decodes UTF-8 incorrectly. Quoting stops ";" or a tab from splitting a cell.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        rows = (map(_escape_formula, row) for row in (table.headings, *_parse_rows(table)))
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)


def _convert_table(table: Table) -> Any:
    return _import_pandas().DataFrame(_parse_rows(table), columns=list(table.headings))


def _import_pandas() -> Any:
    try:
        import pandas
    except ImportError:
        raise InputError("Data frames need pandas. Run: pip install pandas") from None
    return pandas


def _parse_column(column: Sequence[str]) -> Sequence[CellValue]:
    return [_parse_number(cell) if cell else None for cell in column] if is_numeric(column) else column


def _parse_number(cell: str) -> float:
    if isinstance(cell, Number):
        return cell.value
    digits = cell.replace(",", "")
    return float(f"{digits[:-1]}e-2") if digits.endswith("%") else float(digits) if "." in digits else int(digits)


def _escape_formula(value: CellValue) -> CellValue:
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    return f"'{text}" if _FORMULA.match(text) else text
