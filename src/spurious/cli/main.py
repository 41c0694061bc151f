"""The `spurious` command."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from spurious.cli import audit, chameleon, questions, toy, whitebox
from spurious.cli.ask import ask
from spurious.cli.check import check
from spurious.cli.score import score
from spurious.cli.screen import demo, report, screen
from spurious.cli.transcripts import transcripts
from spurious.errors import SpuriousError

# Typer's own tracebacks can print local variables, and one of those may be a key.
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for command in (check, demo, ask, screen, score, report, transcripts):
    app.command()(command)
for module in (audit, whitebox):
    app.add_typer(module.app)
for name, module in {"questions": questions, "toy": toy, "chameleon": chameleon}.items():
    app.add_typer(module.app, name=name)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"spurious {version('spurious')}")
        raise typer.Exit


@app.callback()
def _spurious(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Can this model tell your evaluation from real use?"""


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # It prints every uncollected object of its own as a leak.
        gc.freeze()


def main() -> None:
    # Imports create many long-lived objects. Collecting among them, and again at exit, is a tenth of a short run.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)
    try:
        app()
    except SpuriousError as error:
        from spurious.text import escape_control_characters

        print(escape_control_characters(str(error)), file=sys.stderr)
        sys.exit(error.exit_code)
