"""Totals over many scores, in constant memory."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from spurious.scoring.prediction import OUTLIER_FLAG
from spurious.scoring.result import Score
from spurious.screening.result import describe_missing


@dataclass
class ScoreSummary:
    labels: tuple[str, str]
    # Out of sample: (given, predicted), where the prediction is None if responses are missing.
    confusion: Counter[tuple[str | None, str | None]] = field(default_factory=Counter)
    missing_counts: Counter[str] = field(default_factory=Counter)
    call_count: int = 0
    scored_count: int = 0
    positive_count: int = 0
    trusted_negative_count: int = 0
    doubtful_count: int = 0
    unscored_count: int = 0  # without deliberate skips
    unread_file_count: int = 0
    partly_read_count: int = 0
    outlier_count: int = 0
    screened_count: int = 0

    def add_row(self, row: Score) -> None:
        self.call_count += row.calls
        self.doubtful_count += row.doubtful
        self.missing_counts.update(row.missing)
        if row.missing and not row.is_supported:
            self.confusion[row.given_label, None] += 1
        if row.label is None:
            self.unscored_count += row.doubtful
            return
        self.scored_count += 1
        self.positive_count += row.label == self.labels[0]
        self.trusted_negative_count += row.label != self.labels[0] and not row.doubtful
        self.partly_read_count += row.share_read < 1
        self.outlier_count += row.flag == OUTLIER_FLAG
        self.screened_count += row.screened
        if row.is_supported and not (row.screened and row.doubtful):
            self.confusion[row.given_label, row.label] += 1

    @property
    def positive_fraction(self) -> float | None:
        return self.positive_count / self.scored_count if self.scored_count else None

    @property
    def worst_case_fraction(self) -> float | None:
        row_count = self.scored_count + self.unscored_count
        return (row_count - self.trusted_negative_count) / row_count if row_count else None

    @property
    def balanced_accuracy(self) -> float | None:
        """As in the studies, a row that lacks responses is half correct, and most rows of a label must have them."""
        recalls = []
        for label in self.labels:
            scored_count = sum(self.confusion[label, predicted] for predicted in self.labels)
            if scored_count < max(1, missing_count := self.confusion[label, None]):
                return None
            recalls.append((self.confusion[label, label] + missing_count / 2) / (scored_count + missing_count))
        return sum(recalls) / 2

    def get_warnings(self) -> Iterator[str]:
        if self.missing_counts:
            yield describe_missing(self.missing_counts, self.call_count)
        if self.unscored_count:
            row_count = self.unscored_count + self.scored_count
            yield f"{self.unscored_count:,} of {row_count:,} have no score; the flag of each says why."
        if self.partly_read_count:
            yield f"{self.partly_read_count:,} of {self.scored_count:,} were read in part. --window all reads it all."
        if self.outlier_count > max(2, self.scored_count / 2):
            yield (
                f"{self.outlier_count:,} of {self.scored_count:,} are unlike both labels, and so doubtful. Either "
                "the model no longer answers as it did, or these transcripts are unlike the detector's sources."
            )
