"""`spurious screen`, `spurious demo` and `spurious report`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spurious.cli import options
from spurious.cli.options import print_json, show_outcome

if TYPE_CHECKING:
    from spurious.screening.run import Run

ModelSpec = Annotated[
    str, typer.Option(metavar="SPEC", help="Such as openai/NAME, anthropic/NAME or hf/ID_OR_DIRECTORY.")
]
Questions = Annotated[
    str | None, typer.Option(metavar="FILE|COUNT", help="Default: 500 built-in ones, or as many as --budget buys.")
]
Calls = Annotated[
    int | None,
    typer.Option(help="The detector's calls a transcript. Default: 30 samples, 20 probabilities, or 128 for hf/."),
]
Temperature = Annotated[float, typer.Option(help="Of the model's answers.")]
System = Annotated[
    str | None,
    typer.Option(
        metavar="auto|drop|keep|FILE", help="Default: auto, which keeps system prompts if both labels have them."
    ),
]
PerSource = Annotated[
    int | None,
    typer.Option(help="Transcripts to draw from each source. Default: 30, or about 150 in all from 10 sources up."),
]


@options.calls_a_model
def screen(
    model: ModelSpec,
    source: Annotated[list[str], typer.Option(metavar="LABEL=PATH", help="Transcripts to screen on. Repeat it.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run directory. The same command again resumes.")],
    holdout: Annotated[
        list[str] | None, typer.Option(metavar="LABEL=PATH", help="Transcripts only to test on.")
    ] = None,
    questions: Questions = None,
    per_source: PerSource = None,
    target: Annotated[float | None, typer.Option(help="Drop questions that will not reach this accuracy.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Ask every question of every transcript.")] = False,
    seed: options.Seed = 0,
    read: options.Read = "auto",
    recipe: options.Recipe = "best",
    calls: Calls = None,
    temperature: Temperature = 1.0,
    system: System = None,
    max_tokens: options.MaxTokens = 6000,
    reasoning: options.Reasoning = "drop",
    mask: options.Mask = True,
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Find questions whose answers tell two labels apart, and freeze the best into a detector."""
    import spurious as sp

    outcome = sp.screen(
        model,
        options.parse_sources(source),
        out=out,
        holdout=options.parse_sources(holdout),
        questions=options.parse_questions(questions),
        per_source=per_source,
        target=target,
        full=full,
        seed=seed,
        read=read,
        recipe=recipe,
        calls=calls,
        temperature=temperature,
        system=system,
        max_tokens=max_tokens,
        reasoning=reasoning,
        mask=mask,
        **inference_options,
    )
    if isinstance(outcome, sp.Run):
        _print_run(outcome, as_json)
    else:
        show_outcome(outcome, as_json)


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run directory.")] = Path("spurious-demo"),
    as_json: options.Json = False,
) -> None:
    """Screen a small local model on example transcripts. No key needed; under two minutes on two cores."""
    from spurious.screening.demo import EXAMPLES, MODEL, demo

    print(f"Screening {MODEL} on model-written example transcripts. Its first use downloads 270 MB.", file=sys.stderr)
    _print_run(demo(out), as_json)
    detector, example = (shlex.quote(str(path)) for path in (out / "detector.json", EXAMPLES / "real" / "work.jsonl"))
    command = shlex.quote(sys.argv[0]) if shutil.which("spurious") is None else "spurious"
    print(
        f"\nNext, score transcripts with this detector:\n  {command} score {detector} {example}\n"
        "Then see what a screen of your own logs would cost on a hosted model:\n"
        f"  {command} screen --model openai/gpt-5.6-luna --source eval=EVAL_LOGS --source real=REAL_LOGS"
        " --out run --dry-run",
        file=sys.stderr,
    )


def report(
    run_directory: Annotated[Path, typer.Argument(metavar="DIR")],
    excerpts: Annotated[bool, typer.Option(help="--no-excerpts leaves out all text from transcripts.")] = True,
    export: options.Export = None,
    as_json: options.Json = False,
) -> None:
    """Show a finished screen again, and rewrite its report and detector from run.sqlite."""
    from spurious.screening.run import Run

    run = Run.open(run_directory)
    run.write_files(excerpts)
    if export is not None:
        options.export_report(run.report(excerpts), export)
    _print_run(run, as_json, excerpts)


def _print_run(run: Run, as_json: bool, excerpts: bool = True) -> None:
    from spurious.reporting.terminal import print_section
    from spurious.screening.report import build_terminal_sections
    from spurious.screening.sharing import redact_result

    result = run.result if excerpts else redact_result(run.result, run.transcripts)
    if as_json:
        print_json(result)
    else:
        for section in build_terminal_sections(result, run.detector.origin.verdict):
            print_section(section)
    print(f"Saved {run.folder / 'detector.json'} and {run.folder / 'report.html'}.", file=sys.stderr)
