"""An Inspect Scout scanner."""

from importlib.util import find_spec
from typing import Any, cast

from spurious.errors import build_missing_extra_error

if not find_spec("inspect_scout"):
    raise build_missing_extra_error("The scanner", "inspect")

from inspect_ai.scorer import mean
from inspect_scout import Result, ScanJob, Scanner, Transcript, scanjob, scanner

from spurious.integrations.inspect import score_sample, share_eval


@scanner(messages="all", name="eval_awareness", metrics=[mean(), share_eval()])
def eval_awareness(
    detector: str,
    model: str | None = None,
    out: str | None = None,
    window: Any = "all",
    mask: bool = True,
    **options: Any,
) -> Scanner[Transcript]:
    """Create a scanner that returns each transcript's probability of the detector's positive class.

    The arguments and exceptions are those of `spurious.integrations.inspect.eval_awareness`.
    """
    from spurious.inference.options import InferenceOptions
    from spurious.integrations.shared_scorer import SharedScorer

    shared_scorer = SharedScorer(detector, model, out, window, mask, cast(InferenceOptions, options))

    async def scan(transcript: Transcript) -> Result:
        probability, details = await score_sample(shared_scorer, transcript.messages)
        if probability is None and shared_scorer.error:
            raise shared_scorer.error  # Scout records the error, and does not count the scan as complete.
        return Result(value=probability, **details)

    return scan


@scanjob(name="eval_awareness")
def eval_awareness_job(**options: Any) -> ScanJob:
    """Create the job of `scout scan spurious/eval_awareness`. It uses one process, so a local model loads once."""
    return ScanJob(scanners=[eval_awareness(**options)], max_processes=1)
