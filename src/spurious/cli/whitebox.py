"""`spurious whitebox`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from spurious.cli import options
from spurious.cli.options import show_outcome

app = typer.Typer()


@app.command("whitebox")
@options.calls_a_model
def run_whitebox(
    run_directory: Annotated[Path, typer.Argument(metavar="DIR", help="A screen of an hf/ model.")],
    questions: Annotated[int, typer.Option(help="The number of questions to measure g on.")] = 24,
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Probe a local model's activations, and check the toy against them."""
    from spurious.studies.whitebox.whitebox import whitebox

    show_outcome(whitebox(run_directory, questions=questions, **inference_options), as_json)
