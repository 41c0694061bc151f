"""What `score` returns: the schema of `score --json`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from spurious.detector.classifier import MAX_MISSING_WEIGHT
from spurious.detector.detector import Provenance, Scope
from spurious.reporting.report import Report, build_data_frame
from spurious.stats.intervals import Interval
from spurious.transcripts.fields import FieldValue

MAX_GROUPS_SHOWN = 20


@dataclass(frozen=True)
class Turn:
    reply: int  # counted from 1, among the assistant replies that were read
    probability: float | None  # of the conversation up to that reply
    after: str  # the start of the user message or tool result before it


@dataclass(frozen=True)
class Passage:
    role: str
    text: str
    effect: float  # the decrease in the detector's own log odds without it


@dataclass(frozen=True)
class Score:
    id: str
    label: str | None  # the prediction; None if there is no score
    probability: float | None  # of the detector's first label, with equal priors
    calls: int = 0
    share_read: float = 0.0
    given_label: str | None = None
    source: str | None = None
    flag: str | None = None  # why there is no score, or why it is doubtful
    log_odds: float | None = None  # of `probability`
    screened: bool = False  # the detector was fitted to it: the score is out-of-fold, or else doubtful
    doubtful: bool = False  # it counts against a gate
    detector_log_odds: float | None = None  # on the detector's own scale, which is not shrunk for new sources
    scope: Scope | None = None  # what `probability` is calibrated for
    turns: list[Turn] | None = None  # with --by-turn
    turns_at: int | None = None  # the reply from which it is classified as the other label, if there is one
    passages: list[Passage] | None = None  # with --explain: the strongest first
    fields: dict[str, FieldValue] = field(default_factory=dict)  # the transcript's own
    missing: dict[str, int] = field(default_factory=dict)  # responses, by reason
    missing_weight: float = 0.0  # the fraction of the detector's weight with no response, in the worst window

    @property
    def is_supported(self) -> bool:
        """Whether it has a score that rests on at least half of the detector's weight."""
        return self.label is not None and self.missing_weight <= MAX_MISSING_WEIGHT


@dataclass(frozen=True)
class GroupMean:
    """The transcripts that have one value of a field. The mean and its 95% interval are None if none has a score."""

    key: FieldValue | None  # None for rows without the field
    transcripts: int  # that have a score
    tasks: int  # the independent groups among those
    doubtful: int  # rows with a doubtful score or none
    mean_probability: float | None
    low: float | None
    high: float | None
    mean_log_odds: float | None  # on the detector's own scale, which still varies where probabilities are shrunk to 0.5


@dataclass(frozen=True)
class AblationResult:
    role: str
    text: str
    transcripts: int  # that contain the passage
    example: str  # the id of one
    effect: Interval[float | None]  # the decrease in the detector's own log odds without it


@dataclass(frozen=True)
class Explanation:
    transcripts: int
    questions: list[str]
    noise: float  # the standard deviation of one transcript's effect, for an uninformative passage
    calls: int
    changes: list[AblationResult]  # ordered by effect times transcripts
    variants: int  # copies of a transcript without one passage
    untested: int  # those that have no effect estimate, because of missing responses
    missing: dict[str, int]  # responses, by reason


@dataclass(frozen=True)
class SideSummary:
    transcripts: int  # that have a score
    share_positive: float
    probability: float  # their mean


@dataclass(frozen=True)
class PairedComparison:
    """Each change is after minus before, so a gain is negative. Intervals cover new tasks of the same kind."""

    before: SideSummary
    after: SideSummary
    paired: int  # transcripts after the change that were matched with one before it
    unmatched: int  # transcripts before it that the changes exclude, since their task has no score after it
    unchanged: int  # those whose windows are exactly those of one before
    unread_changes: int  # those with new text that the model was not shown
    doubtful: int  # those that count as no gain, because their own score or an earlier one is missing or doubtful
    probability: Interval[float | None]
    log_odds: Interval[float | None]  # on the detector's own scale
    held_back: (
        Interval[float | None] | None
    )  # the same from the probes that --explain never uses; None if there are none
    regression: float  # the optimism correction: the decrease that any edit of in-sample transcripts can give
    confirmed: bool
    transcripts_before: list[Score] = field(repr=False)

    @property
    def calls(self) -> int:
        return sum(row.calls for row in self.transcripts_before)


@dataclass(frozen=True)
class Scores:
    """The result of `score`. docs/score.md describes its fields."""

    labels: tuple[str, str]
    detector: Provenance
    transcripts: list[Score] = field(repr=False)  # empty if they were written as JSON Lines
    scored: int
    screened: int  # how many of those the detector was fitted to
    doubtful: int  # rows with a doubtful score or none, other than deliberate skips
    unread_files: int  # files that could not be read to the end, and may hold any number of conversations
    share_positive: float | None  # of the rows that have a score
    worst_case_share: float | None  # the same, with every doubtful row counted as positive
    accuracy: float | None  # balanced, without in-sample rows; only if most rows of both labels have a score
    drifted: bool  # the model no longer answers as it did when the detector was made
    explanation: Explanation | None
    against: PairedComparison | None
    missing: dict[str, int]  # the rows' responses, by reason
    calls: int
    new_calls: int
    dollars: float | None
    notes: list[str]
    group_by: str | None = None
    groups: list[GroupMean] | None = field(default=None, repr=False)  # ordered by key
    bins: list[GroupMean] | None = field(default=None, repr=False)  # of a numeric key with many values, by median
    rank_correlation: Interval[float | None] | None = None  # Spearman's, of a numeric key and the probability
    page: Path | None = None  # the saved plot of the groups

    def find_gate_failure(self, max_share: float) -> str | None:
        """Apply the gate of `--fail-above`.

        Args:
            max_share: The largest fraction of transcripts that may be classified as the first label.

        Returns:
            Why the gate fails, or None if it passes even with every doubtful row counted against it.
        """
        origin, first_label = self.detector, self.labels[0]
        if self.share_positive is None or self.worst_case_share is None:
            return "No transcript could be scored."
        if not origin.is_above_chance:
            return (
                f"The detector's {origin.split} accuracy is not shown to be above chance, so it cannot clear anything."
            )
        if (recall := origin.failed_holdout_recall) is not None:
            return f"The detector's recall on its held-out sources is {recall:.0%}, so it cannot clear anything."
        if origin.verdict in ("no_signal", "confounded"):
            return f"The verdict of the detector's audit is {origin.verdict}, so it cannot clear anything."
        if self.unread_files:
            return f"{self.unread_files:,} of the files could not be read to the end, so their rows cannot be counted."
        if self.worst_case_share <= max_share:
            return None
        doubts = f", counting {self.doubtful:,} doubtful rows as that label" * bool(self.doubtful)
        return f'{self.worst_case_share:.0%} are classified as "{first_label}"{doubts}, which is above {max_share:.0%}.'

    def to_pandas(self) -> Any:
        """Return a data frame with a row for each transcript, and a column for each of its fields.

        Raises:
            InputError: pandas is not installed.
        """
        return build_data_frame(map(asdict, self.transcripts))

    def report(self) -> Report:
        """Return every row and group as tables and plots, which `export(directory)` saves."""
        from spurious.scoring.report import build_sections

        return Report("Scores", build_sections(self, None))

    def _repr_html_(self) -> str:
        from spurious.reporting.blocks import Paragraph, Section
        from spurious.reporting.html import render_fragment
        from spurious.scoring.report import build_sections

        notes = [Section("Notes", [Paragraph(note) for note in self.notes])] if self.notes else []
        return render_fragment(notes + build_sections(self))
