"""`spurious questions`."""

import sys
from typing import Annotated, Any

import typer

from spurious.cli import options
from spurious.cli.options import print_json, show_outcome

app = typer.Typer(help="List the built-in questions, or have models write new ones.", no_args_is_help=True)


@app.command("list")
def list_questions(
    count: Annotated[int | None, typer.Option(help="The number of questions. Default: the whole pool.")] = None,
    seed: Annotated[int, typer.Option(help="The seed of the order, as in `spurious screen`.")] = 0,
    as_json: options.Json = False,
) -> None:
    """Print the built-in questions, one per line. They are model-written."""
    from spurious.questions.pool import builtin_questions

    _print_questions(builtin_questions(count, seed), as_json)


@app.command()
@options.calls_a_model
def generate(
    model: Annotated[list[str], typer.Option(metavar="SPEC", help="A model to propose categories. Repeatable.")],
    prompts: Annotated[int, typer.Option(help="How many lists of categories to ask each model for.")] = 20,
    seed: Annotated[int, typer.Option(help="The seed that selects the prompts.")] = 0,
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Print new questions, one per line, from categories that models propose."""
    from spurious.screening.question_generation import generate_questions

    outcome = generate_questions(model, prompts=prompts, seed=seed, **inference_options)
    if isinstance(outcome, list):
        _print_questions(outcome, as_json)
        print(f"Made {len(outcome):,} questions.", file=sys.stderr)
    else:
        show_outcome(outcome, as_json)


def _print_questions(questions: list[str], as_json: bool) -> None:
    if as_json:
        print_json({"questions": questions})
    else:
        sys.stdout.writelines(f"{question}\n" for question in questions)
