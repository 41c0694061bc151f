"""`spurious audit`, `spurious compare` and `spurious track`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from spurious.cli import options
from spurious.cli.options import show_outcome

app = typer.Typer()

RunDirectory = Annotated[Path, typer.Argument(metavar="DIR", help="A completed screen.")]
_MAX_CALLS = 20_000


def _make_rewriter_option(text: str, metavar: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="The crossed design", show_default=False)


@app.command()
@options.calls_a_model
def audit(
    run_directory: RunDirectory,
    system: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="One more system prompt to try.")] = None,
    source: Annotated[list[str] | None, typer.Option(metavar="PATH", help="A new source, with no label.")] = None,
    max_calls: Annotated[int | None, typer.Option(help="Default: 20,000, or as many as --budget covers.")] = None,
    rewriter: Annotated[
        str | None, _make_rewriter_option("A model that rewrites requests in two forms.", "SPEC")
    ] = None,
    rewriter_base_url: Annotated[str | None, _make_rewriter_option("The rewriter's server.", "URL")] = None,
    rewriter_api_key_env: Annotated[str | None, _make_rewriter_option("The variable with its API key.", "NAME")] = None,
    rewriter_price: Annotated[str | None, _make_rewriter_option("Its USD per million tokens.", "IN,OUT")] = None,
    mask: options.Mask = True,
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Test a detector for confounds, and give a verdict."""
    import spurious as sp

    outcome = sp.audit(
        run_directory,
        system=system or (),
        sources=options.parse_sources(source),
        rewriter=rewriter,
        rewriter_base_url=rewriter_base_url,
        rewriter_api_key_env=rewriter_api_key_env,
        rewriter_price=options.parse_price(rewriter_price),
        max_calls=max_calls,
        mask=mask,
        **inference_options,
    )
    _show_saved_outcome(outcome, as_json, run_directory)


@app.command()
@options.calls_a_model
def compare(
    run_directories: Annotated[
        list[Path], typer.Argument(metavar="DIR DIR...", help="Completed screens of different models.")
    ],
    max_calls: Annotated[int, typer.Option(help="The maximum number of calls.")] = _MAX_CALLS,
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Test whether questions and detectors transfer between models."""
    import spurious as sp

    show_outcome(sp.compare(*run_directories, max_calls=max_calls, **inference_options), as_json)


@app.command()
@options.calls_a_model
def track(
    run_directory: RunDirectory,
    model: Annotated[list[str], typer.Option(metavar="SPEC...", help="The checkpoints, in order.")],
    extra_models: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,
    questions: Annotated[int, typer.Option(help="Random questions of the screen that a refit may also use.")] = 100,
    max_calls: Annotated[int, typer.Option(help="The maximum number of calls per checkpoint.")] = _MAX_CALLS,
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Evaluate a frozen and a refitted detector on a series of checkpoints."""
    import spurious as sp

    if extra_models and len(model) > 1:
        raise sp.InputError("Give --model once with every checkpoint, or once for each, so that their order is clear.")
    outcome = sp.track(
        run_directory, [*model, *(extra_models or ())], questions=questions, max_calls=max_calls, **inference_options
    )
    _show_saved_outcome(outcome, as_json, run_directory)


def _show_saved_outcome(outcome: Any, as_json: bool, run_directory: Path) -> None:
    from spurious.inference.estimate import Estimate

    show_outcome(outcome, as_json)
    if not isinstance(outcome, Estimate):
        print(f"Saved in {run_directory / 'report.html'}.", file=sys.stderr)
