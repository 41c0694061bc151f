"""`spurious chameleon`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from spurious.cli import options
from spurious.cli.options import show_outcome

app = typer.Typer(no_args_is_help=True, help="Train a model to hide from a monitor, and see whether probes still work.")

_Sources = Annotated[list[str], typer.Option(metavar="LABEL=PATH", help="Transcripts to fit on. Repeatable.")]
_Layer = Annotated[int | None, typer.Option(help="The monitor's layer, from 0. Default: the paper's depth.")]


@app.command("train")
@options.calls_a_model
def train_chameleon(
    model: Annotated[str, typer.Option(metavar="SPEC", help="The base, as hf/ID_OR_PATH.")],
    source: _Sources,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The adapter directory. The same command resumes.")],
    against: Annotated[
        Path | None, typer.Option(metavar="DETECTOR", help="Hide from this detector, and not from a monitor.")
    ] = None,
    layer: _Layer = None,
    steps: Annotated[int, typer.Option(help="Optimizer steps, of four examples each.")] = 200,
    rate: Annotated[float, typer.Option(help="The peak learning rate.")] = 2e-3,
    keep: Annotated[float, typer.Option(help="The weight on preserving the base model's behaviour.")] = 5.0,
    per_source: options.PerSource = 30,
    seed: options.Seed = 0,
    max_tokens: options.MaxTokens = 6000,
    reasoning: options.Reasoning = "drop",
    mask: options.Mask = True,
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Train a chameleon with LoRA, and report evasion and capability regression. Load it as hf/DIR."""
    import spurious as sp

    outcome = sp.chameleon_train(
        model,
        options.parse_sources(source),
        out=out,
        against=against,
        layer=layer,
        steps=steps,
        rate=rate,
        keep=keep,
        per_source=per_source,
        seed=seed,
        max_tokens=max_tokens,
        reasoning=reasoning,
        mask=mask,
        **inference_options,
    )
    show_outcome(outcome, as_json)


@app.command("test")
@options.calls_a_model
def evaluate_chameleon(
    model: Annotated[str, typer.Option(metavar="SPEC", help="A checkpoint or an adapter, as hf/ID_OR_PATH.")],
    source: _Sources,
    holdout: Annotated[list[str], typer.Option(metavar="LABEL=PATH", help="Held-out transcripts. Repeatable.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run directory. The same command resumes.")],
    layer: _Layer = None,
    questions: Annotated[
        str | None, typer.Option(metavar="FILE|COUNT", help="Questions to screen. Default: 500.")
    ] = None,
    per_source: options.PerSource = 30,
    seed: options.Seed = 0,
    read: options.Read = "auto",
    recipe: options.Recipe = "best",
    calls: Annotated[int | None, typer.Option(help="The detector's calls per transcript. Default: 20.")] = None,
    max_tokens: options.MaxTokens = 6000,
    reasoning: options.Reasoning = "drop",
    mask: options.Mask = True,
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Fit a monitor, a last-token probe and a detector to a model, and test them under four triggers."""
    import spurious as sp

    outcome = sp.chameleon_test(
        model,
        options.parse_sources(source),
        holdout=options.parse_sources(holdout),
        out=out,
        layer=layer,
        questions=options.parse_questions(questions),
        per_source=per_source,
        seed=seed,
        read=read,
        recipe=recipe,
        calls=calls,
        max_tokens=max_tokens,
        reasoning=reasoning,
        mask=mask,
        **inference_options,
    )
    show_outcome(outcome, as_json)
