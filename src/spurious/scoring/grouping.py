"""`score --group-by`: the mean probability for each value of a field."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

import numpy as np
from scipy.special import expit

from spurious.detector.detector import Detector
from spurious.errors import InputError
from spurious.scoring.inputs import ScoringInput, iter_windows, remove_replies
from spurious.scoring.prediction import ScoredInput
from spurious.scoring.result import MAX_GROUPS_SHOWN, GroupMean, Score
from spurious.stats.arrays import FloatArray
from spurious.stats.correlation import estimate_rank_correlation
from spurious.stats.intervals import Interval, estimate_bounded_mean
from spurious.transcripts.fields import FieldValue
from spurious.transcripts.groups import assign_groups
from spurious.transcripts.transcript import Transcript

_BIN_COUNT = 10
_MAX_KEYS_LISTED = 20
_ROW_KEYS = ("source", "given_label")  # used if no field has the name


@dataclass(frozen=True)
class Grouping:
    groups: list[GroupMean]
    bins: list[GroupMean] | None
    rank_correlation: Interval[float | None] | None


@dataclass
class GroupAccumulator:
    """Keeps each row's key, probability and prompts. The prompts identify the runs of one task."""

    detector: Detector
    key: str | None  # None puts every row in one group
    _values: list[FieldValue | None] = field(default_factory=list)
    _probabilities: list[float | None] = field(default_factory=list)
    _log_odds: list[float | None] = field(default_factory=list)
    _is_doubtful: list[bool] = field(default_factory=list)
    _prompts: list[Transcript] = field(default_factory=list)

    def add_row(self, scored: ScoredInput) -> None:
        row = scored.row
        if row.probability is None and not row.doubtful:  # a deliberate skip
            return
        self._values.append(None if self.key is None else _get_value(row, self.key))
        self._probabilities.append(row.probability if row.is_supported else None)
        self._log_odds.append(row.detector_log_odds)
        self._is_doubtful.append(row.doubtful)
        self._prompts.append(remove_replies(next(iter_windows([scored.item]), Transcript(row.id, ()))))

    def compute_grouping(self) -> Grouping:
        if not self._values:
            return Grouping([], None, None)
        values, probabilities = self._values, np.array(self._probabilities, float)
        log_odds = np.array(self._log_odds, float)
        tasks = np.unique(assign_groups(self._prompts), return_inverse=True)[1]
        bounds, is_doubtful = (
            find_probability_bounds(self.detector, probabilities, self.detector.transfer_factor),
            np.array(self._is_doubtful),
        )

        def summarize_rows(key: FieldValue | None, rows: Sequence[int]) -> GroupMean:
            scored = [row for row in rows if not np.isnan(probabilities[row])]
            doubtful_count = int(is_doubtful[rows].sum())
            if not scored:
                return GroupMean(key, 0, 0, doubtful_count, None, None, None, None)
            task_ids, own_tasks = np.unique(tasks[scored], return_inverse=True)
            mean = estimate_bounded_mean(probabilities[scored], own_tasks, bounds)
            return GroupMean(
                key,
                len(scored),
                len(task_ids),
                doubtful_count,
                mean.value,
                mean.low,
                mean.high,
                float(log_odds[scored].mean()),
            )

        rows_by_value = defaultdict[FieldValue | None, list[int]](list)
        for row, value in enumerate(values):
            rows_by_value[value].append(row)
        ordered = sorted(rows_by_value, key=lambda value: (value is None, isinstance(value, str), value))
        groups = [summarize_rows(value, rows_by_value[value]) for value in ordered]
        if any(isinstance(value, str) for value in ordered):
            return Grouping(groups, None, None)
        numbers, bins = np.array(values, float), None
        rows = np.flatnonzero(~np.isnan(numbers) & ~np.isnan(probabilities))
        if len(groups) > MAX_GROUPS_SHOWN and len(rows):
            known = np.flatnonzero(~np.isnan(numbers))
            edges = np.quantile(numbers[known], np.arange(1, _BIN_COUNT) / _BIN_COUNT, method="inverted_cdf")
            indices = np.searchsorted(edges, numbers[known])
            members = (known[indices == index] for index in np.unique(indices))
            bins = [summarize_rows(float(np.median(numbers[part])), part.tolist()) for part in members]
        return Grouping(groups, bins, estimate_rank_correlation(numbers[rows], probabilities[rows], tasks[rows]))


def find_probability_bounds(detector: Detector, probabilities: FloatArray, slope: float) -> tuple[float, float]:
    """Return the range of `probabilities` and of those of the screen's out-of-fold log odds times `slope`."""
    screened = expit(slope * np.array(list(detector.out_of_fold.values())))
    known = np.concatenate([probabilities, screened])
    return (float(np.nanmin(known)), float(np.nanmax(known))) if len(set(screened)) > 1 else (0.0, 1.0)


def require_key(key: str, inputs: Iterable[ScoringInput]) -> None:
    """Raise `InputError` unless some transcript has `key`, before any call is paid for."""
    counts = Counter[str](_ROW_KEYS)
    for window in iter_windows(inputs):
        if key in window.fields or key in _ROW_KEYS:
            return
        counts.update(window.fields.keys())
    similar = [*get_close_matches(key, counts), *(name for name in counts if key in name)]
    names = list(dict.fromkeys([*similar, *(name for name, _ in counts.most_common())]))[:_MAX_KEYS_LISTED]
    raise InputError(f'--group-by is "{key}", and no transcript has that field. The keys include: {", ".join(names)}.')


def _get_value(row: Score, key: str) -> FieldValue | None:
    return row.fields.get(key, getattr(row, key) if key in _ROW_KEYS else None)
