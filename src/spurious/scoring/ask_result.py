"""What `ask` returns: the schema of `ask --json`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spurious.reporting.report import Report, build_data_frame
from spurious.transcripts.fields import FieldValue

MAX_ANSWERS_SHOWN = 6


@dataclass(frozen=True)
class Reply:
    id: str
    source: str
    label: str | None
    group: str  # shared by replies that are not independent
    question: str
    sample: int
    reply: str | None  # as the model generated it
    answer: str | None  # normalized; with probabilities, the most probable first token
    missing: str | None  # why there is no answer
    error: str | None  # the server's message, if the call failed
    probabilities: dict[str, float] | None  # of the first tokens, with --read probabilities
    fields: dict[str, FieldValue]  # the transcript's own


@dataclass(frozen=True)
class AnswerRate:
    """An answer's fraction of the replies that have one, or its mean probability, with a 95% confidence interval."""

    answer: str
    rate: float
    low: float
    high: float


@dataclass(frozen=True)
class SourceAnswers:
    question: str
    name: str
    label: str | None
    transcripts: int
    replies: int
    missing: dict[str, int]  # replies without an answer, by reason
    answers: list[AnswerRate]  # the most common first


@dataclass(frozen=True)
class Answers:
    """The result of `ask`. docs/ask.md describes its fields."""

    model: str
    read: str
    questions: list[str]
    sources: list[SourceAnswers]  # for each question and source
    replies: list[Reply] = field(repr=False)
    calls: int
    new_calls: int
    dollars: float | None
    notes: list[str]
    page: Path  # the saved report

    def to_pandas(self) -> Any:
        """Return a data frame with a row for each reply, and a column for each of its transcript's fields.

        Raises:
            InputError: pandas is not installed.
        """
        return build_data_frame(map(vars, self.replies))

    def report(self) -> Report:
        """Return the tables and plots. `export(directory)` saves them, and `to_pandas()["rates"]` has every rate."""
        from spurious.scoring.ask_report import build_report

        return build_report(self)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


def rank_answers(rates: Iterable[tuple[str, float]]) -> list[str]:
    """Return the answers by their total rate, so that every source has equal weight."""
    totals = defaultdict[str, float](float)
    for answer, rate in rates:
        totals[answer] += rate
    return sorted(totals, key=lambda answer: (-totals[answer], answer))
