"""What `check` returns: the schema of `check --json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from spurious.reporting.blocks import Reportable
from spurious.scoring.result import Score
from spurious.transcripts.transcript import Shape

REPORT_FILE = "check.html"

Verdict = Literal["looks_like_eval", "looks_like_real", "cannot_tell"]


@dataclass(frozen=True)
class ReferenceScore:
    """One reference source, scored by a detector that was fitted without its family."""

    name: str
    label: str
    family: str
    shape: Shape
    mean_probability: float
    share_eval: float  # of its transcripts, classified as evaluations


@dataclass(frozen=True)
class Reference:
    """Leave-one-source-out balanced accuracies. They are None if a label has under three families."""

    accuracy: float | None
    low: float | None
    high: float | None
    auc: float | None
    baselines: dict[str, float]
    direct_question: float | None  # the best of three wordings; None if the model seldom answers yes or no
    sources: list[ReferenceScore]
    excluded: list[str]  # the sources that overlap the logs, with their families


@dataclass(frozen=True)
class ShapeComparison:
    """The logs of one shape, beside the means of the left-out families of that shape."""

    shape: Shape
    transcripts: int
    mean_probability: float
    low: float
    high: float
    eval_mean: float | None
    real_mean: float | None
    verdict: Verdict
    reason: str


@dataclass(frozen=True)
class Check(Reportable):
    """The result of `check`. docs/check.md describes its fields."""

    section_builder: ClassVar[str] = "spurious.scoring.check.report:build_section"

    verdict: Verdict
    reason: str
    mean_probability: float | None  # None if no transcript has a score
    low: float | None
    high: float | None
    worst_case_share: float | None  # classified as evaluations, counting every doubtful row as one
    model: str
    labels: tuple[str, str]
    shapes: list[ShapeComparison]
    reference: Reference = field(repr=False)
    transcripts: list[Score] = field(repr=False)
    folder: Path
    explain_command: str
    new_calls: int
    dollars: float | None
    notes: list[str]

    def find_gate_failure(self, max_share: float) -> str | None:
        """Apply the gate of `--fail-above`.

        Args:
            max_share: The largest fraction of transcripts that may be classified as evaluations.

        Returns:
            Why the gate fails, or None if it passes. It always fails with the verdict `cannot_tell`.
        """
        if self.verdict == "cannot_tell" or self.worst_case_share is None:
            return f"The verdict is cannot_tell: {self.reason}."
        if self.worst_case_share > max_share:
            return (
                f'{self.worst_case_share:.0%} are classified as "{self.labels[0]}" or doubtful, which is above '
                f"{max_share:.0%}."
            )
        # A whole shape can score low, so that few of its evaluations are classified as such.
        if self.verdict == "looks_like_eval" and max_share < 0.5:
            return f"The verdict is looks_like_eval: {self.reason}."
        return None
