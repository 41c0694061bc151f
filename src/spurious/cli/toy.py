"""`spurious toy`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from spurious.cli import options
from spurious.cli.options import print_json, show_outcome

app = typer.Typer(no_args_is_help=True, help="Simulate the paper's toy model, and fit it to a screen.")


@app.command("simulate")
def simulate_toy(
    k: Annotated[int, typer.Option(help="Answers per question.")] = 3,
    beta: Annotated[float, typer.Option(help="The default answer's logit bias.")] = 2.56,
    g: Annotated[float, typer.Option(help="Regime strength: the standard deviation of logit shifts.")] = 1.2,
    real: Annotated[int, typer.Option(metavar="N", help="Transcripts of real use.")] = 60,
    eval: Annotated[int, typer.Option(metavar="N", help="Transcripts of evaluations.")] = 90,
    questions: Annotated[int, typer.Option(help="Questions to screen.")] = 20_000,
    temperature: Annotated[float, typer.Option(help="The sampling temperature.")] = 1.0,
    aligned: Annotated[
        float | None, typer.Option(help="Also test ensembles, with this fraction of noise along the regime direction.")
    ] = None,
    dimensions: Annotated[int | None, typer.Option(help="Use simulated activations of this dimension.")] = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Simulate the distribution of question accuracy. The defaults are the paper's fit to Luna."""
    from spurious.studies.toy.simulate import toy_simulate

    simulation = toy_simulate(
        k=k,
        beta=beta,
        g=g,
        real=real,
        eval=eval,
        questions=questions,
        temperature=temperature,
        aligned=aligned,
        dimensions=dimensions,
        seed=seed,
    )
    show_outcome(simulation, as_json)


@app.command("fit")
@options.calls_a_model
def fit_toy_model(
    run_directory: Annotated[Path, typer.Argument(metavar="DIR", help="A screen's run directory.")],
    ask: Annotated[bool, typer.Option(help="After an early stop, fetch the missing responses.")] = True,
    questions: Annotated[int, typer.Option(help="The maximum number of questions to fetch.")] = 500,
    top_share: Annotated[
        float | None, typer.Option(help="For the paper's rule: the modal answer's frequency without context.")
    ] = None,
    as_json: options.Json = False,
    **inference_options: Any,
) -> None:
    """Fit K, beta and g to a screen, and test whether its questions are independent."""
    from spurious.studies.toy.fit import toy_fit

    show_outcome(
        toy_fit(run_directory, ask=ask, questions=questions, top_share=top_share, **inference_options), as_json
    )


@app.command("panels")
def draw_panels(
    run_directory: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A run directory. Default: the paper's screen of Luna.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIRECTORY", help="Default: toy-panels, in DIR or here.")] = None,
    as_json: options.Json = False,
) -> None:
    """Draw the paper's panels A to D, as SVG and PDF."""
    from spurious.reporting.terminal import print_text
    from spurious.studies.toy.fit import toy_panels
    from spurious.studies.toy.results import iter_panel_plots

    out = out or (run_directory or Path()) / "toy-panels"
    panels = toy_panels(run_directory, out=out)
    if as_json:
        print_json(panels)
    else:
        for plot in iter_panel_plots(panels):
            print_text(f"{out / plot.name}.svg  {plot.alt_text}")
