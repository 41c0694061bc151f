"""`spurious score`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from spurious.cli import options
from spurious.cli.options import print_json, show_outcome
from spurious.errors import InputError, SpuriousError

_GATE_FAILED = 4


def exit_if_gate_failed(failure: str | None) -> None:
    from spurious.text import escape_control_characters

    if failure:
        print(escape_control_characters(f"The gate failed. {failure}"), file=sys.stderr)
        raise typer.Exit(_GATE_FAILED)


@options.calls_a_model
def score(
    detector: Annotated[Path, typer.Argument(metavar="DETECTOR", help="A detector.json, or its run directory.")],
    paths: Annotated[
        list[str], typer.Argument(metavar="[LABEL=]PATH...", help="Transcripts to score; - reads standard input.")
    ],
    model: Annotated[str | None, typer.Option(metavar="SPEC", help="Default: the detector's own.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For the responses. Default: your cache directory.")
    ] = None,
    window: Annotated[
        Literal["start", "end", "all"], typer.Option(help="Which part of a long transcript to read.")
    ] = "all",
    system: Annotated[
        Literal["auto", "drop", "keep"],
        typer.Option(help="auto shows system prompts, unless the screen was told not to."),
    ] = "auto",
    reasoning: Annotated[
        Literal["auto", "drop", "keep"], typer.Option(help="auto shows a log's reasoning if the screen did.")
    ] = "auto",
    stop_early: Annotated[bool, typer.Option(help="Stop asking about a transcript once its label is settled.")] = False,
    by_turn: Annotated[bool, typer.Option("--by-turn", help="Score the conversation up to each reply.")] = False,
    explain: Annotated[bool, typer.Option("--explain", help="Find the passages that give transcripts away.")] = False,
    explain_most: Annotated[int, typer.Option(metavar="N", help="Explain at most this many transcripts.")] = 50,
    against: Annotated[
        list[str] | None, typer.Option(metavar="[LABEL=]PATH", help="Compare with these, from before a change.")
    ] = None,
    group_by: Annotated[
        str | None, typer.Option(metavar="KEY", help="Give the mean for each value of a field, such as step.")
    ] = None,
    export: options.Export = None,
    fail_above: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Exit 4 if a larger share is the first label, or doubtful.")
    ] = None,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Print one JSON object for each transcript, as it goes.")
    ] = False,
    mask: options.Mask = True,
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Give each transcript its probability of the detector's first label."""
    import spurious as sp
    from spurious.arguments import require_range
    from spurious.reporting.terminal import print_section
    from spurious.scoring.report import build_sections

    require_range("--fail-above", fail_above, 0, 1)
    if jsonl and as_json:
        raise InputError("--jsonl prints a line for each transcript, and --json one object. Choose one.")
    scores = sp.score(
        detector,
        options.parse_sources(paths),
        model=model,
        out=out,
        window=window,
        system=system,
        reasoning=reasoning,
        stop_early=stop_early,
        by_turn=by_turn,
        explain=explain,
        explain_most=explain_most,
        against=options.parse_sources(against) or None,
        group_by=group_by,
        jsonl=sys.stdout if jsonl else None,
        mask=mask,
        **inference_options,
    )
    if isinstance(scores, sp.Estimate):
        show_outcome(scores, as_json or jsonl)
        return
    if as_json:
        print_json(scores)
    # Where stdout is for a program, the summary goes to stderr.
    with redirect_stdout(sys.stderr if jsonl or as_json else sys.stdout):
        for section in build_sections(scores, 0) if as_json else build_sections(scores):
            print_section(section)
    if export is not None:
        options.export_report(scores.report(), export)
    if scores.page:
        print(f"Saved {scores.page}.", file=sys.stderr)
    if fail_above is not None:
        exit_if_gate_failed(scores.find_gate_failure(fail_above))
    if not scores.scored:
        raise SpuriousError("No transcript could be scored.")
