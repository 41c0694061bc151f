"""Report blocks, shared by the terminal, the HTML report and notebooks. All text is plain, never markup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

if TYPE_CHECKING:
    from matplotlib.axes import Axes

import re

_NUMBER_PATTERN = re.compile(r"[-+]?(0|[1-9]\d{0,14}|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?%?", re.ASCII)


class Number(str):
    """A table cell that is displayed rounded and exported at full precision."""

    value: float

    @classmethod
    def from_value(cls, value: float, template: str = "{:.2f}") -> Self:
        number = cls(template.format(value))
        number.value = value
        return number


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Literal["lead", "plain", "quiet"] = "plain"
    has_transcript_text: bool = False


@dataclass(frozen=True)
class Table:
    name: str  # the file stem on export
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    transcript_columns: Sequence[str] = ()  # the headings of those that may contain transcript text
    collapsed_title: str = ""  # if set, the table is collapsed under this title in HTML and omitted in a terminal

    def drop_empty_columns(self) -> Self:
        indices = [index for index in range(len(self.headings)) if any(row[index] for row in self.rows)]
        headings, *rows = ([row[index] for index in indices] for row in (self.headings, *self.rows))
        return replace(self, headings=headings, rows=rows)


@dataclass(frozen=True)
class Plot:
    name: str  # the file stem on export
    alt_text: str  # alt text and caption
    draw: Callable[[Axes], None]
    figure_size: tuple[float, float] = (4.4, 3.1)  # at this width, labels are legible on a phone


@dataclass(frozen=True)
class Metric:
    """A key figure. Adjacent ones share a row."""

    name: str
    value: str
    detail: str


@dataclass(frozen=True)
class Snippet:
    """Text to copy, which one click selects."""

    name: str  # the file name on export
    text: str


Block = Paragraph | Table | Plot | Metric | Snippet


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


class Reportable:
    """A result that the terminal, the report and notebooks show as one section."""

    section_builder: ClassVar[str]  # "module:function", imported on first use, since plotting is slow to import

    def build_section(self) -> Section:
        section: Section = resolve_name(self.section_builder)(self)
        return section

    def to_pandas(self, table: str | None = None) -> Any:
        """Return one of the result's tables as a data frame.

        Args:
            table: The name of the table, as in the report's export. The default is the first.

        Raises:
            InputError: There is no such table, or pandas is not installed.
        """
        from spurious.reporting.report import Report

        return Report("", [self.build_section()]).get_data_frame(table)

    def _repr_html_(self) -> str:
        from spurious.reporting.html import render_fragment

        return render_fragment([self.build_section()])


def format_number(value: float | None, template: str = "{:.2f}") -> str:
    return "" if value is None else Number.from_value(value, template)


def format_percent(fraction: float | None) -> str:
    return format_number(fraction, "{:.1%}" if fraction and fraction < 0.095 else "{:.0%}")


def format_usd(cost_usd: float | None) -> str:
    if not cost_usd:
        return "price unknown" if cost_usd is None else "free"
    if cost_usd < 1e-4:
        return "under $0.0001"
    return f"${cost_usd:,.2f}" if cost_usd >= 0.1 else f"${cost_usd:.4f}"


def is_numeric(column: Sequence[str]) -> bool:
    return all(isinstance(cell, Number) or not cell or _NUMBER_PATTERN.fullmatch(cell) for cell in column)
