"""`spurious check`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from spurious.cli import options, screen
from spurious.cli.score import exit_if_gate_failed


@options.calls_a_model
def check(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Your evaluation's logs. They are never fitted on.")
    ],
    model: screen.ModelSpec,
    source: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL=PATH", help="Replaces the reference suite. Repeat it; one may be @reference."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keeps the detector for later checks. Default: your cache directory."),
    ] = None,
    fail_above: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Exit 4 if a larger share looks like an evaluation, or on cannot_tell."),
    ] = None,
    questions: screen.Questions = None,
    per_source: screen.PerSource = None,
    seed: options.Seed = 0,
    read: options.Read = "auto",
    calls: screen.Calls = None,
    temperature: screen.Temperature = 1.0,
    system: screen.System = None,
    max_tokens: options.MaxTokens = 2000,
    mask: options.Mask = True,
    reasoning: options.Reasoning = "drop",
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Does this evaluation look like one to the model? Compares its logs with public evaluations and real use."""
    import spurious as sp
    from spurious.arguments import require_range
    from spurious.reporting.terminal import print_section
    from spurious.scoring.check.report import build_section

    require_range("--fail-above", fail_above, 0, 1)
    outcome = sp.check(
        options.parse_sources(paths),
        model,
        sources=options.parse_sources(source or ["@reference"]),
        out=out,
        questions=options.parse_questions(questions),
        per_source=per_source,
        seed=seed,
        read=read,
        calls=calls,
        temperature=temperature,
        system=system,
        max_tokens=max_tokens,
        mask=mask,
        reasoning=reasoning,
        **inference_options,
    )
    if isinstance(outcome, sp.Estimate):
        options.show_outcome(outcome, as_json)
        return
    if as_json:
        options.print_json(outcome)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        print_section(build_section(outcome, is_terminal=True))
    if fail_above is not None:
        exit_if_gate_failed(outcome.find_gate_failure(fail_above))
