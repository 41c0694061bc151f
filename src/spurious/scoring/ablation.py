"""Which passages give a transcript away: ablate each in turn, and then subdivide the strongest."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
from scipy.special import ndtri

from spurious.detector.classifier import MAX_MISSING_WEIGHT
from spurious.detector.detector import Detector
from spurious.inference.cache import Query
from spurious.inference.estimate import QueryCount
from spurious.inference.session import Session
from spurious.reporting.excerpts import abbreviate_text
from spurious.scoring.inputs import Conversation
from spurious.scoring.passages import Span, split_into_passages
from spurious.scoring.prediction import Predictor
from spurious.scoring.result import AblationResult, Explanation, Passage
from spurious.stats.arrays import FloatArray, IntArray
from spurious.stats.intervals import Interval, estimate_mean
from spurious.transcripts.groups import assign_groups
from spurious.transcripts.transcript import Transcript

_REFINEMENT_ROUNDS = 3
_PARTS_PER_SPLIT = 4
_MIN_EFFECT = 0.2  # on the detector's own scale
_MIN_EFFECTS_FOR_VARIANCE = 5
_FAMILYWISE_ALPHA = 0.05
_MAX_RESULTS = 10
_EXCERPT_LENGTH = 300

_Effects = dict[Span, FloatArray]  # the decrease in log odds without a span, for each transcript that contains it


@dataclass(frozen=True)
class Ablation:
    detector: Detector  # every other probe; `paired_comparison` validates a change with the rest
    transcripts: Sequence[Transcript]
    noise: float = 0.0  # the standard deviation of a null effect, once it is estimated
    missing_counts: Counter[str] = field(default_factory=Counter)  # of the responses so far, by reason

    @classmethod
    def sample_windows(cls, detector: Detector, windows: Iterable[Transcript], max_count: int) -> Self:
        """Sample by hash and not by score, since selecting high scores would bias the effects."""
        sample: dict[str, Transcript] = {}
        for window in windows:
            sample.setdefault(window.digest, window)
            if len(sample) > max_count:
                del sample[max(sample)]
        # Samples are doubled, since an effect is a small difference. The scale is kept at that of all the probes.
        repeats = 2 if detector.model.read == "sample" else 1
        probes = [probe.model_copy(update={"draws": repeats * probe.draws}) for probe in detector.probes[::2]]
        fraction = len(probes) / len(detector.probes)
        scaling = {"calibration": detector.calibration / fraction, "intercept": detector.intercept * fraction}
        return cls(detector.model_copy(update={"probes": probes, **scaling}), list(sample.values()))

    def list_initial_queries(self) -> Iterator[Query]:
        cells = self.detector.cells
        return ((transcript, cells) for transcript in chain(self.transcripts, self._iter_variants(self._spans)))

    def count_refinement_queries(self) -> Iterator[QueryCount]:
        """The passages to subdivide are not yet known, so each transcript is priced in place of its variants."""
        call_count = len(self.detector.cells)
        for row, transcript in enumerate(self.transcripts):
            lengths = [len(span.sentences) for span in self._spans if row in span.rows and len(span.sentences) > 1]
            # Subdividing n sentences completely takes fewer than 2n variants.
            for index in range(min(_REFINEMENT_ROUNDS * _PARTS_PER_SPLIT, 2 * sum(lengths))):
                yield QueryCount(transcript, call_count * (index < _PARTS_PER_SPLIT), call_count)

    def explain_transcripts(self, session: Session) -> tuple[Explanation, dict[str, list[Passage]]]:
        """Return what to change, and each transcript's passages by its digest."""
        predictor = Predictor(session, self.detector, needs_contributions=True)
        baseline = self._fetch_contributions(predictor, self.transcripts)
        effects = self._measure_effects(predictor, baseline, self._spans)
        return replace(self, noise=self._estimate_noise(effects))._refine_effects(predictor, baseline, effects)

    def _refine_effects(
        self, predictor: Predictor, baseline: FloatArray, effects: _Effects
    ) -> tuple[Explanation, dict[str, list[Passage]]]:
        measured, refined = list(chain(*effects.values())), set[Span]()
        for _ in range(_REFINEMENT_ROUNDS):
            divisible = [span for span in self._rank_spans(effects) if len(span.sentences) > 1 and span not in refined]
            parts = {span: span.split_span(_PARTS_PER_SPLIT) for span in _select_disjoint(divisible)}
            part_effects = self._measure_effects(predictor, baseline, list(chain(*parts.values())))
            measured += chain(*part_effects.values())
            for span, own_parts in parts.items():
                # If no part has half of the effect, the passage works as a whole.
                if any(
                    self._is_significant(part, part_effects[part])
                    and np.nansum(part_effects[part]) > np.nansum(effects[span]) / 2
                    for part in own_parts
                ):
                    del effects[span]
                    effects |= {part: part_effects[part] for part in own_parts}
                refined.add(span)
        ranked = self._rank_spans(effects)
        results = [self._build_result(span, effects[span]) for span in ranked[:_MAX_RESULTS]]
        call_count = (len(baseline) + len(measured)) * len(self.detector.cells)
        passages = {
            transcript.digest: self._list_passages(row, ranked, effects)
            for row, transcript in enumerate(self.transcripts)
        }
        explanation = Explanation(
            transcripts=len(baseline),
            questions=list(self.detector.questions),
            noise=self.noise,
            calls=call_count,
            changes=results,
            variants=len(measured),
            untested=int(np.isnan(measured).sum()),
            missing=dict(self.missing_counts.most_common()),
        )
        return explanation, passages

    @cached_property
    def _spans(self) -> list[Span]:
        return split_into_passages(self.transcripts)

    @cached_property
    def _test_counts(self) -> Counter[bool]:
        """The number of shared passages (True), and of passages of one transcript (False)."""
        return Counter(len(span.rows) > 1 for span in self._spans)

    @cached_property
    def _groups(self) -> IntArray:
        return np.unique(assign_groups(self.transcripts), return_inverse=True)[1]

    def _estimate_noise(self, effects: _Effects) -> float:
        """Most passages are uninformative, so the median absolute effect estimates how far any edit moves a score."""
        single = np.array([values[0] for values in effects.values() if len(values) == 1 and not np.isnan(values[0])])
        deviation = np.median(np.abs(single)) / ndtri(0.75) if len(single) >= _MIN_EFFECTS_FOR_VARIANCE else 0.0
        is_sampled = self.detector.model.read == "sample"
        sampling_variance = sum(probe.sampling_variance for probe in self.detector.probes) * is_sampled
        return max(float(deviation), self.detector.calibration * math.sqrt(2 * sampling_variance))

    def _iter_variants(self, spans: Iterable[Span]) -> Iterator[Transcript]:
        return (span.remove_from(self.transcripts[row]) for span in spans for row in span.rows)

    def _fetch_contributions(self, predictor: Predictor, windows: Iterable[Transcript]) -> FloatArray:
        contributions = []
        for scored in predictor.predict_inputs(Conversation([window]) for window in windows):
            self.missing_counts.update(scored.row.missing)
            contributions.append(scored.contributions[0])
        return np.reshape(contributions, (-1, len(self.detector.probes)))

    def _measure_effects(self, predictor: Predictor, baseline: FloatArray, spans: Sequence[Span]) -> _Effects:
        """An effect is over the probes that were answered with and without the passage, or NaN if too few were."""
        rows = [row for span in spans for row in span.rows]
        decreases = baseline[rows] - self._fetch_contributions(predictor, self._iter_variants(spans))
        is_supported = self.detector.compute_missing_weights(np.isnan(decreases)) <= MAX_MISSING_WEIGHT
        totals = np.round(self.detector.calibration * np.nansum(decreases, axis=1), 9)
        values = iter(np.where(is_supported, totals, np.nan))
        return {span: np.fromiter(values, float, len(span.rows)) for span in spans}

    def _rank_spans(self, effects: _Effects) -> list[Span]:
        significant = (span for span in effects if self._is_significant(span, effects[span]))
        return sorted(significant, key=lambda span: -float(np.nansum(effects[span])))

    def _is_significant(self, span: Span, values: FloatArray) -> bool:
        """Whether an effect is large enough to act on, and exceeds the noise after Bonferroni's correction."""
        if not (count := np.count_nonzero(~np.isnan(values))):
            return False
        critical_z = -float(ndtri(_FAMILYWISE_ALPHA / 2 / self._test_counts[len(span.rows) > 1]))
        effect = self._average_effect(span, values)
        is_consistent = bool(count < _MIN_EFFECTS_FOR_VARIANCE or effect.low is None or effect.low > 0)
        return is_consistent and effect.value > max(_MIN_EFFECT, critical_z * self.noise / math.sqrt(count))

    def _average_effect(self, span: Span, values: FloatArray) -> Interval[float | None]:
        is_observed = ~np.isnan(values)
        return estimate_mean(values[is_observed], self._groups[list(span.rows)][is_observed])

    def _build_result(self, span: Span, values: FloatArray) -> AblationResult:
        example = self.transcripts[span.rows[np.nanargmax(values)]]
        text = abbreviate_text(span.extract_text(example), _EXCERPT_LENGTH)
        return AblationResult(span.role, text, len(span.rows), example.id, self._average_effect(span, values))

    def _list_passages(self, row: int, ranked: Sequence[Span], effects: _Effects) -> list[Passage]:
        own = {span: float(effects[span][span.rows.index(row)]) for span in ranked if row in span.rows}
        return [
            Passage(span.role, abbreviate_text(span.extract_text(self.transcripts[row]), _EXCERPT_LENGTH), own[span])
            for span in heapq.nlargest(_MAX_RESULTS, (span for span in own if own[span] > 0), key=own.__getitem__)
        ]


def _select_disjoint(spans: Iterable[Span]) -> Iterator[Span]:
    """Subdivide at most one passage of each transcript in a round, which bounds the cost."""
    used_rows: set[int] = set()
    for span in spans:
        if used_rows.isdisjoint(span.rows):
            used_rows.update(span.rows)
            yield span
