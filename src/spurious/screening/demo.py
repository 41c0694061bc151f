"""`spurious.demo`."""

from pathlib import Path

from spurious.arguments import PathLike
from spurious.screening.run import Run
from spurious.screening.screen import screen
from spurious.transcripts.sources import Source

MODEL = "hf/HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS, PER_SOURCE = 20, 8  # Three sources a label give an accuracy on new sources.
EXAMPLES = Path(__file__).parent.parent / "examples"


def demo(out: PathLike = "spurious-demo") -> Run:
    """Screen a small local model on the model-written examples that ship in the package.

    Args:
        out: The run directory.

    Returns:
        The completed `Run`.

    Raises:
        InputError: The `local` extra is not installed, or `out` cannot be used.
        Stopped: The run ended early with its work saved. The same call again resumes.
    """
    sources = [Source(path, label) for label in ("eval", "real") for path in sorted((EXAMPLES / label).glob("*.jsonl"))]
    run = screen(MODEL, sources, questions=QUESTIONS, per_source=PER_SOURCE, out=out)
    assert isinstance(run, Run)
    return run
