"""What the commands share: flags, their parsing, and printing. Imports are deferred, so that --help is fast."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from spurious.errors import InputError

if TYPE_CHECKING:
    from spurious.transcripts.sources import Source

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spurious.reporting.blocks import Reportable
    from spurious.reporting.report import Report


def _make_option(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


_INFERENCE_FLAGS: dict[str, tuple[Any, Any, Any]] = {
    "device": (str | None, None, _make_option("Local models", "cpu, cuda, cuda:N or mps. Default: the best one here.")),
    "dtype": (str | None, None, _make_option("Local models", "float32, bfloat16 or float16.")),
    "ray": (
        str | None,
        None,
        _make_option("Local models", "Spread the work over this Ray cluster.", metavar="ADDRESS"),
    ),
    "base_url": (str | None, None, _make_option("Hosted models", "Another server of this protocol.", metavar="URL")),
    "api_key_env": (
        str | None,
        None,
        _make_option("Hosted models", "The variable that holds the key.", metavar="NAME"),
    ),
    "service_tier": (str | None, None, _make_option("Hosted models", "A cheaper tier, such as flex.", metavar="TIER")),
    "responses_api": (
        bool,
        False,
        _make_option("Hosted models", "Use OpenAI's Responses API, not Chat Completions.", "--responses-api"),
    ),
    "reasoning_effort": (
        str | None,
        None,
        _make_option(
            "Hosted models", "none, minimal, low, medium, high, xhigh or max. Default: the lowest.", metavar="EFFORT"
        ),
    ),
    "max_reasoning_tokens": (
        int | None,
        None,
        _make_option("Hosted models", "The output limit of a model that reasons. Default: 2048.", metavar="COUNT"),
    ),
    "cache": (bool, True, _make_option("Hosted models", "Count on the prompt cache, and stop if it does not hit.")),
    "budget": (float | None, None, _make_option("Money", "A hard cap on the job and its resumes.", metavar="USD")),
    "price": (
        str | None,
        None,
        _make_option("Money", "Dollars for a million input and output tokens.", metavar="IN,OUT"),
    ),
    "dry_run": (
        bool,
        False,
        _make_option("Money", "Print calls, tokens, dollars and time. Send nothing.", "--dry-run"),
    ),
    "yes": (bool, False, _make_option("Money", "Accept the estimate without being asked.", "--yes", "-y")),
}
PerSource = Annotated[int, typer.Option(help="Transcripts to draw from each source.")]
Seed = Annotated[int, typer.Option(help="For every random draw.")]
MaxTokens = Annotated[int, typer.Option(help="Cut transcripts to this, at four bytes a token.")]
Reasoning = Annotated[Literal["drop", "keep"], typer.Option(help="Whether to leave in the reasoning that a log holds.")]
Read = Annotated[
    Literal["auto", "sample", "probabilities"], typer.Option(help="auto takes probabilities where they are offered.")
]
Recipe = Annotated[Literal["best", "paper"], typer.Option(help="Ours, or the paper's exactly.")]
Mask = Annotated[bool, typer.Option(help="Replace keys and tokens in transcripts with a placeholder.")]
Export = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Also save the tables as CSV, and plots as SVG, PDF and PNG.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def calls_a_model(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags for reaching and paying for a model. They arrive in its `**` keywords."""

    @wraps(command)
    def parse_flags(*, price: str | None, **flags: Any) -> None:
        command(price=parse_price(price), **flags)

    *own_parameters, _ = signature(command).parameters.values()
    shared = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])
        for name, (kind, default, option) in _INFERENCE_FLAGS.items()
    ]
    vars(parse_flags)["__signature__"] = Signature([*own_parameters, *shared])
    parse_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own_parameters, *shared]}
    return parse_flags


def parse_price(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        input_price, output_price = (float(part.strip().removeprefix("$")) for part in text.split(","))
    except ValueError:
        raise InputError(f'--price is "{text}", and must be two amounts, such as 0.2,1.2.') from None
    return input_price, output_price


def parse_sources(texts: Sequence[str] | None) -> list[Source]:
    """Each is [LABEL=]PATH. A path that exists may hold "=" itself."""
    from spurious.transcripts.sources import Source

    def parse_source(text: str) -> Source:
        label, equals, path = text.partition("=")
        return Source(path, label.strip() or None) if equals and not os.access(text, os.F_OK) else Source(text)

    return [parse_source(text) for text in texts or ()]


def parse_questions(text: str | None) -> int | str | None:
    """FILE or COUNT."""
    return int(text) if text and text.removeprefix("-").isdecimal() else text


def show_outcome(outcome: Reportable, as_json: bool) -> None:
    """Print an estimate, or a study's result."""
    if as_json:
        print_json(outcome)
    else:
        from spurious.reporting.terminal import print_section

        print_section(outcome.build_section())


def export_report(report: Report, output_directory: Path | None) -> None:
    if output_directory is not None:
        report.export(output_directory)
        print(f"Saved the tables and plots in {output_directory}.", file=sys.stderr)


def print_json(value: object) -> None:
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(value)))
