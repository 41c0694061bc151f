"""Rendering plots as inline SVG and as files. Labels are rendered literally, never as mathtext."""

import io
import re
import textwrap
import warnings
from pathlib import Path
from typing import Any

from markupsafe import Markup

from spurious.reporting.blocks import Plot
from spurious.text import escape_control_characters, escape_lines

# A colour-blind-safe palette. Plots refer to the entries as "C0", "C1" and so on.
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#777777"]
_MAX_LABEL_LENGTH = 24
_STYLE = {
    "axes.prop_cycle": f"cycler(color={_COLORS})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Journals reject Type 3 fonts.
    "savefig.dpi": 300,
    "svg.fonttype": "none",
    "svg.hashsalt": "spurious",
    "text.parse_math": False,
}
_REPRODUCIBLE_METADATA = {"svg": dict.fromkeys(("Creator", "Date", "Format", "Type")), "pdf": {"CreationDate": None}}


def render_svg(plot: Plot) -> Markup:
    """Return `plot` as an inline SVG element with alt text."""
    svg = _render_plot(plot, "svg").decode().partition("<svg")[2]
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # Plots share ids, which must be unique in a page.
    return Markup('<svg role="img" aria-label="{}"').format(escape_control_characters(plot.alt_text)) + Markup(svg)


def save_plot(plot: Plot, path: Path) -> None:
    """Write `plot` in the format that the suffix of `path` specifies, such as .svg, .pdf or .png."""
    path.write_bytes(_render_plot(plot, path.suffix.removeprefix(".").lower()))


def truncate_label(text: str, length: int = _MAX_LABEL_LENGTH) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def quote_label(label: str) -> str:
    """The quotes also stop a legend from hiding a name that begins with an underscore."""
    return f'"{truncate_label(label)}"'


def format_source_label(name: str, *details: str | None) -> str:
    listed = ", ".join(truncate_label(detail) for detail in details if detail)
    return truncate_label(name) + f" ({listed})" * bool(listed)


def wrap_title(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=2, placeholder="…")


def _render_plot(plot: Plot, file_format: str) -> bytes:
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    buffer = io.BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # Missing glyphs do not affect SVG, which uses the viewer's fonts. Long labels cause the layout warning.
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        figure = Figure(figsize=plot.figure_size, layout="constrained")
        plot.draw(figure.subplots())
        for axes in figure.axes:
            _set_plain_tick_labels(axes)
        for text in figure.findobj(Text):
            text.set_text(escape_lines(text.get_text()))
        figure.savefig(buffer, format=file_format, metadata=_REPRODUCIBLE_METADATA.get(file_format))
    return buffer.getvalue()


def _set_plain_tick_labels(axes: Any) -> None:
    from matplotlib.ticker import LogFormatter, LogLocator, NullFormatter

    for axis in (axes.xaxis, axes.yaxis):
        # A log scale formats ticks in mathtext, which is disabled.
        if isinstance(axis.get_minor_formatter(), LogFormatter):
            axis.set_minor_formatter(NullFormatter())
        if isinstance(formatter := axis.get_major_formatter(), LogFormatter):
            axis.set_major_formatter("{x:g}")
            limits = axis.get_view_interval()
            if isinstance(axis.get_major_locator(), LogLocator) and max(limits) < 300 * min(limits):
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        else:  # Tick labels are generated at draw time.
            formatter.format_ticks = lambda values, format_ticks=formatter.format_ticks: list(
                map(escape_lines, format_ticks(values))
            )
