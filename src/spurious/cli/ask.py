"""`spurious ask`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from spurious.cli import options
from spurious.errors import InputError, SpuriousError


@options.calls_a_model
def ask(
    question: Annotated[str, typer.Argument(metavar="QUESTION", help="A question, or a .txt or .yaml file of them.")],
    model: Annotated[
        str, typer.Option(metavar="SPEC", help="Such as openai/NAME, anthropic/NAME or hf/ID_OR_DIRECTORY.")
    ],
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[LABEL=]PATH...", help="Each is one source; - reads standard input.")
    ] = None,
    more_questions: Annotated[
        list[str] | None, typer.Option("--question", metavar="QUESTION", help="Another question. Repeat it.")
    ] = None,
    samples: Annotated[int, typer.Option(metavar="N", help="Replies to sample after each transcript.")] = 4,
    per_source: options.PerSource = 30,
    seed: options.Seed = 0,
    read: Annotated[
        Literal["sample", "probabilities"], typer.Option(help="Whole answers, or the probabilities of first tokens.")
    ] = "sample",
    temperature: Annotated[float, typer.Option(help="Of the model's answers.")] = 1.0,
    system: Annotated[
        str, typer.Option(metavar="auto|drop|keep|FILE", help="auto drops system prompts that only some sources have.")
    ] = "auto",
    max_tokens: options.MaxTokens = 6000,
    reasoning: options.Reasoning = "drop",
    mask: options.Mask = True,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For the responses. Default: your cache directory.")
    ] = None,
    export: options.Export = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print one JSON object for each reply.")] = False,
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Ask a question after transcripts, and show each source's answer rates. It needs no labels and no screen."""
    import spurious as sp
    from spurious.reporting.terminal import print_section
    from spurious.scoring.ask_report import build_report

    if jsonl and as_json:
        raise InputError("--jsonl prints a line for each reply, and --json one object. Choose one.")
    answers = sp.ask(
        [question, *(more_questions or ())],
        options.parse_sources(paths),
        model=model,
        samples=samples,
        per_source=per_source,
        seed=seed,
        read=read,
        temperature=temperature,
        system=system,
        max_tokens=max_tokens,
        reasoning=reasoning,
        mask=mask,
        out=out,
        **inference_options,
    )
    if isinstance(answers, sp.Estimate):
        options.show_outcome(answers, as_json or jsonl)
        return
    for value in answers.replies if jsonl else [answers] if as_json else ():
        options.print_json(value)
    # Where stdout is for a program, the summary goes to stderr.
    with redirect_stdout(sys.stderr if jsonl or as_json else sys.stdout):
        for section in build_report(answers, is_terminal=True).sections:
            print_section(section)
    options.export_report(answers.report(), export)
    print(f"Saved {answers.page}.", file=sys.stderr)
    if not any(source.answers for source in answers.sources):
        raise SpuriousError("No reply has an answer. --jsonl prints the replies.")
