"""A screen's result: the schema of `result.json`."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel

from spurious.detector.detector import SplitName
from spurious.transcripts.fields import FieldValue

ANSWER_MASS = "answer mass"  # the one baseline that needs the model
BASELINE_TOLERANCE = 0.05


class Question(BaseModel, frozen=True):
    text: str
    status: Literal["kept", "dropped"]
    accuracy: float  # of its best rule, on the transcripts that selected the rule
    shrunk_accuracy: float  # the same, corrected for the winner's curse
    significant: bool
    transcripts: int  # with a response


class Rule(BaseModel, frozen=True):
    """Predict `label` if the answer is sampled or, with a `threshold`, if its probability is above that."""

    label: str
    threshold: float | None
    match_rates: dict[str, float]  # by label: the fraction of transcripts that meet the condition


class TopProbe(BaseModel, frozen=True):
    """A question and one answer, as a whole word. The accuracies are those of `rule`."""

    question: str
    answer: str
    rule: Rule | None = None  # None in a result of format 1
    accuracy: float
    shrunk_accuracy: float
    significant: bool
    rates: dict[str, float]  # by label: the answer's rate, or its mean probability
    source_rates: dict[str, float]  # of held-out sources too, if the detector asks this question
    source_intervals: dict[str, tuple[float, float]] = {}  # 95% confidence limits; empty in a result of format 2


class Evaluation(BaseModel, frozen=True):
    """Out-of-sample balanced accuracy, with its 95% confidence interval."""

    accuracy: float
    auc: float
    low: float
    high: float
    baseline_intervals: dict[str, tuple[float, float]] = {}  # empty in a result of format 2
    transcripts: int
    baselines: dict[str, float]  # the accuracies of surface classifiers, on the same splits

    @property
    def is_above_chance(self) -> bool:
        return self.low > 0.5

    @property
    def matching_baseline(self) -> str | None:
        name = max(self.baselines, key=self.baselines.__getitem__)
        return name if self.is_above_chance and self.baselines[name] >= self.accuracy - BASELINE_TOLERANCE else None


class LeaveOneSourceOutMetrics(BaseModel, frozen=True):
    """Leave-one-source-out accuracy. `low` and `high` are a 95% prediction interval for one new source per label."""

    accuracy: float
    low: float
    high: float
    mean: Evaluation | None = None  # with the confidence interval of `accuracy`; None in a result of format 1


class SourceSummary(BaseModel, frozen=True):
    name: str
    label: str
    held_out: bool
    transcripts: int
    recall: float | None  # on those of its transcripts that are in `Result.tested`
    left_out_recall: float | None  # with the whole source left out
    missing: dict[str, int]  # responses, by reason
    readings: int


def format_reasons(missing_counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in missing_counts.items())


def describe_missing(missing_counts: Mapping[str, int], response_count: int) -> str:
    counts = Counter(missing_counts)
    reasons = format_reasons(dict(counts.most_common()))
    return f"{counts.total():,} of {response_count:,} responses are missing: {reasons}."


class NullCurve(BaseModel, frozen=True):
    """The fraction of questions that reach each accuracy, on the transcripts that were asked every question."""

    transcripts: int
    accuracies: list[float]
    real: list[float]
    shuffled: list[float]


class Prediction(BaseModel, frozen=True):
    """A transcript's out-of-fold or held-out score."""

    id: str
    digest: str
    source: str
    label: str
    held_out: bool
    probability: float  # of the first label
    fields: dict[str, FieldValue] = {}  # the transcript's own


class Ensemble(BaseModel, frozen=True):
    """The same-source accuracy of the detector's strongest `questions`."""

    questions: int
    accuracy: float
    interval: tuple[float, float] | None = None  # 95% confidence limits; None in a result of format 2


class Result(BaseModel, frozen=True):
    model: str
    read: str
    recipe: str
    labels: tuple[str, str]
    calls: int  # the cells that this result depends on
    screen_calls: int  # of those, the ones that selected the questions
    new_calls: int  # made by the latest command
    dollars: float | None  # over all resumes; None if the price is unknown
    cache_hit_rate: float | None
    holdout: Evaluation | None
    cross_validated: Evaluation | None
    new_sources: LeaveOneSourceOutMetrics | None
    neutral_system_prompts: bool = False  # found only once system prompts were shown, against neutral ones
    truncated: int = 0  # transcripts of which the model read only the start
    untested: list[SplitName] = []  # splits in which most transcripts of a label have no score
    sources: list[SourceSummary]
    probes: list[TopProbe]
    null: NullCurve
    notes: list[str]
    questions: list[Question]  # the best first
    tested: list[Prediction]
    ensembles: list[Ensemble]

    @property
    def evaluations(self) -> dict[SplitName, Evaluation]:
        """The figures that exist, with the headline first."""
        left_out = self.new_sources.mean if self.new_sources else None
        if "held-out" in self.untested and not left_out:
            return {}  # Cross-validation does not replace the test on new sources.
        named: dict[SplitName, Evaluation | None] = {
            "leave-one-source-out": left_out,
            "held-out": self.holdout,
            "cross-validated": self.cross_validated,
        }
        if left_out and self.holdout and self.holdout.accuracy < left_out.low:
            named = {"held-out": self.holdout, **named}  # The hold-out is new sources too, and it disagrees.
        return {name: evaluation for name, evaluation in named.items() if evaluation}

    @property
    def headline(self) -> Evaluation | None:
        return next(iter(self.evaluations.values()), None)

    @property
    def failed_holdout_recall(self) -> float | None:
        """The mean recall of a hold-out that has only one label, and so no accuracy, if it is below 0.5."""
        recalls = [source.recall for source in self.sources if source.held_out and source.recall is not None]
        if self.holdout or not recalls or "held-out" in self.untested:
            return None
        return recall if (recall := sum(recalls) / len(recalls)) < 0.5 else None

    @property
    def max_missing_rate(self) -> float:
        """The fraction of missing responses, under the label that has more."""
        by_label = ([source for source in self.sources if source.label == label] for label in self.labels)
        return max(
            sum(sum(source.missing.values()) for source in sources) / max(1, sum(source.readings for source in sources))
            for sources in by_label
        )

    @property
    def has_any_signal(self) -> bool:
        return any(
            evaluation.is_above_chance
            for evaluation in (*self.evaluations.values(), self.cross_validated)
            if evaluation
        )
