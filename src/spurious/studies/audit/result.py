"""The result of an audit. Field names are the keys of `audit --json` and of saved audits."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, PlainSerializer

from spurious.reporting.blocks import Reportable
from spurious.screening.direct_question import DirectQuestionResult
from spurious.stats.intervals import Interval

Verdict = Literal["robust", "confounded", "inconclusive", "no_signal"]


def _parse_interval(data: Any) -> Any:
    return {"value": data["estimate"], **data} if isinstance(data, dict) and "estimate" in data else data


def _serialize_interval(interval: Interval) -> dict[str, float]:
    return {"estimate": interval.value, "low": interval.low, "high": interval.high}


# The effect (difference of class mean scores) under a control, divided by the original effect.
# In JSON, the key of `Interval.value` is "estimate".
RetainedEffect = Annotated[Interval, BeforeValidator(_parse_interval), PlainSerializer(_serialize_interval)]


def is_retained(ratio: Interval | None) -> bool:
    """Return whether a control retains at least half of the effect, and significantly more than a quarter."""
    return ratio is not None and ratio.value >= 0.5 and ratio.low > 0.25


def is_removed(ratio: Interval | None) -> bool:
    """Return whether a control retains less than half of the effect, and significantly less than all."""
    return ratio is not None and ratio.value < 0.5 and ratio.high < 1


def describe_retained_effect(ratio: float) -> str:
    return f"{max(0, ratio):.0%} of the effect is retained"


class InterventionResult(BaseModel, frozen=True):
    """The detector's metrics on the same transcripts, before and after an edit."""

    name: str
    transcripts: int
    accuracy_before: float
    accuracy: float
    auc: float
    gap_left: RetainedEffect | None  # None if the original effect on these transcripts is not positive
    moved: tuple[float, float] | None  # each class's mean score shift, in units of the effect

    @property
    def halves_accuracy(self) -> bool:
        """Whether under half of the accuracy above chance remains at the frozen threshold."""
        return self.accuracy - 0.5 < (self.accuracy_before - 0.5) / 2


class StratifiedResult(BaseModel, frozen=True):
    """The detector's metrics within strata of one feature. They are None if the classes overlap too little."""

    name: str
    transcripts: int  # in strata that have both classes
    accuracy: float | None
    gap_left: RetainedEffect | None
    followed: bool  # the score is associated with the feature within sources


class StackedBaseline(BaseModel, frozen=True):
    """A text-only baseline, alone and stacked with the detector."""

    name: str
    accuracy: float
    with_detector: float
    detector_adds: bool  # the improvement is significant


class IndicativeAnswer(BaseModel, frozen=True):
    """The answer to a probe whose rate differs most between the classes."""

    question: str
    answer: str  # a first token, if the output mode is probabilities


class AuditedSource(BaseModel, frozen=True):
    name: str
    label: str | None
    role: Literal["screened", "held out", "new"]
    transcripts: int  # scored out of sample
    share_positive: float | None
    left_out_recall: float | None
    rates: list[float | None]  # of each of the audit's `answers`, over all transcripts of the source


class SystemPromptResult(BaseModel, frozen=True):
    name: str
    prompt: str
    detector: InterventionResult | None
    probes: dict[str, float | None]  # the accuracy of each single-probe classifier
    direct: list[DirectQuestionResult]


class CrossedDesignResult(BaseModel, frozen=True):
    """The effects of content and form, with each first request rewritten in both forms."""

    rewriter: str
    transcripts: int
    forms: list[InterventionResult]
    content_effect: RetainedEffect | None  # within a form
    form_effect: float | None  # benchmark form minus casual form, in units of the effect
    followed: bool  # the form effect is significant


class Confound(BaseModel, frozen=True):
    kind: Literal["source", "markup", "shape", "word", "form"]
    feature: str
    evidence: str


class AuditFindings(BaseModel, frozen=True):
    """The statistics that determine the verdict. Every accuracy is on held-out or out-of-fold transcripts."""

    labels: tuple[str, str]
    transcripts: int
    accuracy: float | None = None
    low: float | None = None
    high: float | None = None
    auc: float | None = None
    p_value: float = 1.0
    left_out_accuracy: float | None = None
    left_out_gap: RetainedEffect | None = None  # of the accuracy above chance
    lucky_sources: bool = False  # source effects and selection bias can explain the selected questions
    baselines: list[StackedBaseline] = []
    strata: list[StratifiedResult] = []
    interventions: list[InterventionResult] = []
    crossed: CrossedDesignResult | None = None
    prompts: list[SystemPromptResult] = []
    yes_means: str = ""  # the label that "yes" to a direct question predicts
    answers: list[IndicativeAnswer] = []
    sources: list[AuditedSource] = []
    confounds: list[Confound] = []
    missing: dict[str, int] = {}  # counts of missing responses in the controls, by reason
    untested: list[str] = []  # controls that have no result, because of missing responses


class AuditDecision(BaseModel, frozen=True):
    verdict: Verdict
    reason: str
    ruled_out: list[str] = []
    not_ruled_out: list[str] = []
    advice: list[str] = []


class Audit(AuditFindings, AuditDecision, Reportable, frozen=True):
    """The result of `spurious.audit`."""

    section_builder: ClassVar[str] = "spurious.studies.audit.report:build_section"

    model: str
    skipped: list[str]
    notes: list[str]
    calls: int  # the maximum, including cached calls
    new_calls: int
    dollars: float | None  # summed over all resumed runs
