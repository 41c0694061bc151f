"""The rows of CSV files and Excel sheets, as records."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from spurious.transcripts import limits
from spurious.transcripts.encoding import NOT_UTF8, is_valid_utf8
from spurious.transcripts.limits import ParseError

HEAD_LINE_COUNT = 20  # a header must be among a file's first lines

HeaderTest = Callable[[tuple[str, ...]], object]


class Header(NamedTuple):
    line: int
    columns: tuple[str, ...]
    delimiter: str = ""

    @property
    def name_count(self) -> int:
        return sum(map(bool, self.columns))


def normalize_column_name(key: object) -> str:
    return "_".join(str(key).lower().split())


def _normalize_columns(cells: Iterable[str]) -> tuple[str, ...]:
    return tuple(normalize_column_name(cell.lstrip("\ufeff")).strip('"') for cell in cells)


def find_csv_header(head: Sequence[str], is_header: HeaderTest) -> Header | None:
    """Return the first line whose names pass `is_header`, split by the delimiter that yields the most names."""
    headers = (
        Header(number, _normalize_columns(next(csv.reader([line], delimiter=delimiter), [])), delimiter)
        for number, line in enumerate(head, 1)
        if len(line) <= 10_000 and not line.startswith("|")  # Otherwise it is no header, or a Markdown table's.
        for delimiter in ",;\t|"
    )
    return _select_header(headers, is_header)


def _select_header(headers: Iterable[Header], is_header: HeaderTest) -> Header | None:
    # A title such as "Conversations" is not the header, if a line with several names follows.
    return min(
        (header for header in headers if is_header(header.columns)),
        key=lambda header: (header.name_count == 1, header.line, -header.name_count),
        default=None,
    )


def parse_csv_rows(lines: Iterable[str], header: Header) -> Iterator[tuple[int, Any]]:
    """Yield each row of `lines`, which follow `header`, with the number of its first line."""
    return _build_records(_split_csv_rows(lines, header), header)


def _split_csv_rows(lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str] | ParseError]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD_SIZE))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        number = header.line + reader.line_num + 1
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, ParseError(f"the row is not valid CSV ({error})")


def _build_records(rows: Iterable[tuple[int, list[str] | ParseError]], header: Header) -> Iterator[tuple[int, Any]]:
    columns, name_count, number = header.columns, header.name_count, header.line
    if duplicates := [name for name in columns if name and columns.count(name) > 1]:
        raise ParseError(f"the table has two columns named {duplicates[0]!r}")
    for number, cells in rows:
        if isinstance(cells, ParseError):
            yield number, cells
        elif not any(map(str.strip, cells)) or _normalize_columns(cell[:99] for cell in cells[:2]) == columns[:2]:
            continue
        elif any(cells[len(columns) :]) or len(cells) < name_count:
            yield number, ParseError(f"the row has {len(cells)} cells, and the header has {len(columns)}")
        elif not all(map(is_valid_utf8, cells)):
            yield number, ParseError(NOT_UTF8)
        else:
            yield number, dict(zip(columns, cells, strict=False))
    if number == header.line:
        yield number, ParseError("the table has a header and no rows")


def read_sheets(stream: IO[bytes], is_header: HeaderTest) -> Iterator[tuple[str, Iterator[tuple[int, Any]] | None]]:
    """Yield the name and the numbered rows of each sheet of an Excel file that has cells. None means no header."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_filelike(stream)
        for name in workbook.sheet_names:
            cells = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            if rows := [(number, list(map(_format_cell, row))) for number, row in enumerate(cells, 1)]:
                headers = (Header(number, _normalize_columns(row)) for number, row in rows[:HEAD_LINE_COUNT])
                header = _select_header(headers, is_header)
                yield name, header and _build_records(rows[header.line :], header)
    except CalamineError as error:
        raise ParseError("the Excel file is damaged") from error


def _format_cell(value: object) -> str:
    """Return `value` as Excel shows it. It stores every number as a float."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
