"""Applying a detector to conversations. Each probe's contribution is computed once, and the rest derives from it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

import numpy as np
from scipy.special import expit

from spurious.detector.classifier import MAX_MISSING_WEIGHT
from spurious.detector.detector import Detector
from spurious.inference.drift import has_drifted
from spurious.inference.matrix import ResponseMatrix
from spurious.inference.migration import MIXED_RESPONSES
from spurious.inference.session import Session
from spurious.models.protocol import Identity
from spurious.scoring.inputs import Conversation, ScoringInput, SkippedConversation, iter_windows
from spurious.scoring.result import Score
from spurious.stats.arrays import FloatArray
from spurious.stats.calibration import correct_maximum
from spurious.transcripts.transcript import Skipped

MAX_BATCH_SIZE = 256
DRIFT_FLAG = "the model no longer answers as it did when the detector was made"
OUTLIER_FLAG = "its responses are unlike those of either label"
IN_SAMPLE_FLAG = "the detector was fitted to it, or to another run of its prompt"
_BORDERLINE_FLAG = "its missing responses could change its label"

# These settings are found or chosen for each run, and do not make a different model.
_INCIDENTAL_SETTINGS = (
    "dtype",
    "reasoning_tokens",
    "max_reasoning_tokens",
    "format_instruction",
    "question_prefix",
    "detected_marker",
)
_STOPPING_DEVIATIONS = 1.6
_CALLS_PER_STAGE = 3
_MAX_STAGED_BATCH_SIZE = 32
_BATCH_SIZE_PER_CONCURRENT_CALL = 8  # A model that takes one call at a time should still return scores soon.


@dataclass(frozen=True)
class ScoredInput:
    """A row of the output, and the figures on the detector's own scale that comparisons use."""

    row: Score
    item: ScoringInput
    contributions: FloatArray = field(default_factory=lambda: np.zeros((0, 0)))  # [windows, probes]; NaN if missing
    is_reliable: bool = False  # it has no doubt other than being in-sample or borderline


@dataclass
class Predictor:
    session: Session
    detector: Detector
    stop_early: bool = False
    is_checkpoint: bool = False  # The weights are known to have changed, and the caller tests the detector on them.
    needs_contributions: bool = False  # Ask also about transcripts that have a stored out-of-fold score.
    _has_drifted: bool | None = field(default=None, init=False)

    def predict_inputs(self, inputs: Iterable[ScoringInput]) -> Iterator[ScoredInput]:
        """Yield a score for every input, in order."""
        detector, limits = self.detector, self.session.model.limits
        # Only sampled contributions are independent. A discriminant's weights offset one another, so it needs them all.
        is_staged = self.stop_early and detector.model.read == "sample" and detector.origin.recipe == "best"
        is_staged &= not limits.supports_batching
        batch_size = min(_BATCH_SIZE_PER_CONCURRENT_CALL * limits.concurrency, MAX_BATCH_SIZE)
        if is_staged:  # A transcript must still be in the prompt cache at its next stage.
            batch_size = min(limits.concurrency, _MAX_STAGED_BATCH_SIZE)
        for batch in batched(inputs, batch_size, strict=False):
            matrix = self._fetch_matrix(batch, is_staged)
            contributions, outlier_scores = (
                detector.compute_contributions(matrix),
                detector.compute_outlier_scores(matrix),
            )
            start = 0
            for item in batch:
                if isinstance(item, Skipped):
                    row = Score(item.where, None, None, flag=item.reason, doubtful=not item.is_deliberate)
                    if isinstance(item, SkippedConversation) and (logged := item.transcript):
                        row = replace(row, given_label=logged.label, source=logged.source, fields=dict(logged.fields))
                    yield ScoredInput(row, item)
                    continue
                rows = slice(start, start := start + len(item.windows))
                yield self._score_conversation(item, matrix, rows, contributions[rows], outlier_scores[rows])
            for message in matrix.error_messages.values():
                self.session.reporter.note(message)

    @property
    def has_drifted(self) -> bool:
        """Whether the store's responses are of another model than the detector's, under the same name."""
        if self._has_drifted is None:
            expected, current = self.detector.reference, self.session.load_reference()
            if current is None or not is_same_model(self.detector.model, self.session.model.identity):
                return bool(self.session.store.get_setting(MIXED_RESPONSES, bool))
            self._has_drifted = current != expected and has_drifted(
                expected, self.detector.model.read, lambda _: current
            )
        return self._has_drifted

    def find_model_doubt(self) -> str | None:
        expected, actual = self.detector.model, self.session.model.identity
        if self.is_checkpoint:
            return None
        if not is_same_model(expected, actual):
            return f"the detector was made with {expected.describe_difference(actual)}, and probes seldom transfer"
        return DRIFT_FLAG if self.has_drifted else None

    def _skips_calls(self, conversation: Conversation) -> bool:
        is_optional = not (self.needs_contributions or self.is_checkpoint)
        return is_optional and has_stored_score(self.detector, self.session.model.identity, conversation)

    def _fetch_matrix(self, batch: Sequence[ScoringInput], is_staged: bool) -> ResponseMatrix:
        probes, cache = self.detector.probes, self.session.cache
        matrix = ResponseMatrix(list(iter_windows(batch)), self.detector.questions, cache.identity.read)
        sample_counts = np.array([probe.draws for probe in probes])
        stages = (np.cumsum(sample_counts) - 1) // _CALLS_PER_STAGE * is_staged
        # Windows are compared with one another, so only a conversation of one window can stop early.
        window_counts = [len(item.windows) for item in batch if isinstance(item, Conversation)]
        can_stop = np.repeat(np.equal(window_counts, 1), window_counts)
        is_needed = [not self._skips_calls(item) for item in batch if isinstance(item, Conversation)]
        active_rows = np.flatnonzero(np.repeat(is_needed, window_counts))
        for stage in np.unique(stages):
            columns = np.flatnonzero(stages == stage)
            matrix.fetch_responses(cache, active_rows, columns, sample_counts[columns].tolist())
            if remaining := [probes[column] for column in np.flatnonzero(stages > stage)]:
                margin = _STOPPING_DEVIATIONS * math.sqrt(sum(probe.sampling_variance for probe in remaining))
                is_settled = can_stop & (np.abs(self.detector.compute_logits(matrix)) >= margin)
                active_rows = active_rows[~is_settled[active_rows]]
        return matrix

    def _score_conversation(
        self,
        conversation: Conversation,
        matrix: ResponseMatrix,
        rows: slice,
        contributions: FloatArray,
        outlier_scores: FloatArray,
    ) -> ScoredInput:
        """`rows` are its windows in `matrix`, and each array has a row for each window."""
        detector, windows, model_doubt = self.detector, conversation.windows, self.find_model_doubt()
        sample_counts, is_asked = matrix.sample_counts[:, rows].T, not self._skips_calls(conversation)
        is_missing = np.isnan(contributions) & (sample_counts > 0)
        missing_counts, missing_weights = (
            matrix.count_missing(range(rows.start, rows.stop)),
            detector.compute_missing_weights(is_missing),
        )
        missing_counts += Counter(off_task=max(0, int(is_missing.sum()) - missing_counts.total()))  # low answer mass
        log_odds = pool_windows(detector, contributions)
        is_answered = not (is_asked and math.isnan(log_odds))
        is_outlier = np.mean(outlier_scores > detector.outlier_threshold) > 0.5
        flag = _find_weight_doubt(missing_weights) if is_answered else "no question was answered"
        flag = flag or (OUTLIER_FLAG if is_outlier else model_doubt)
        is_reliable = flag is None
        is_as_screened = is_answered and not (model_doubt or self.is_checkpoint)
        if not is_asked or (is_as_screened and has_stored_score(detector, detector.model, conversation)):
            log_odds = round(detector.out_of_fold[windows[0].digest], 9)
        elif conversation.is_screened:
            flag = flag or IN_SAMPLE_FLAG
        elif flag is None and missing_weights.any():
            # What the missing probes add for a typical training transcript of either label.
            shifts = missing_weights * (abs(detector.negative_mean) + detector.optimism)
            if pool_windows(detector, contributions, -shifts) <= 0 < pool_windows(detector, contributions, shifts):
                flag = _BORDERLINE_FLAG
        has_score = not math.isnan(log_odds)
        row = Score(
            id=windows[0].id,
            label=detector.labels[log_odds <= 0] if has_score else None,
            probability=float(expit(detector.transfer_factor * log_odds)) if has_score else None,
            calls=int(sample_counts.sum()),
            share_read=min(1.0, round(sum(window.share_read for window in windows), 6)),
            given_label=windows[0].label,
            source=windows[0].source,
            flag=flag,
            log_odds=detector.transfer_factor * log_odds if has_score else None,
            screened=conversation.is_screened,
            doubtful=flag is not None,
            detector_log_odds=log_odds if has_score else None,
            scope=detector.origin.scope if has_score else None,
            fields=dict(windows[0].fields),
            missing=dict(missing_counts.most_common()),
            missing_weight=float(missing_weights.max()),
        )
        return ScoredInput(row, conversation, contributions, is_reliable)


def pool_windows(detector: Detector, contributions: FloatArray, shifts: FloatArray | float = 0.0) -> float:
    """Return the log odds on the detector's own scale, or NaN. `shifts` are added to the windows' log odds."""
    scores = detector.calibration * detector.sum_contributions(contributions) + shifts
    if not len(scores := scores[~np.isnan(scores)]):
        return math.nan
    # Rounded, because the last digits depend on which transcripts shared the batch.
    return round(correct_maximum(scores, detector.negative_mean, detector.negative_std), 9)


def has_stored_score(detector: Detector, identity: Identity, item: ScoringInput) -> bool:
    """Return whether the screen's out-of-fold score applies. In formats 1 and 2, a score of 0 had no response."""
    windows = list(iter_windows([item]))
    return (
        len(windows) == 1
        and bool(detector.out_of_fold.get(windows[0].digest))
        and is_same_model(detector.model, identity)
    )


def is_same_model(expected: Identity, actual: Identity) -> bool:
    def get_key(identity: Identity) -> str:
        settings = {name: value for name, value in identity.settings.items() if name not in _INCIDENTAL_SETTINGS}
        return replace(identity, settings=settings).key

    return expected.key == actual.key or get_key(expected) == get_key(actual)


def _find_weight_doubt(missing_weights: FloatArray) -> str | None:
    if not (count := np.count_nonzero(missing_weights > MAX_MISSING_WEIGHT)):
        return None
    windows = f" in {count} of its {len(missing_weights)} windows" * (len(missing_weights) > 1)
    return f"most responses are missing{windows}, by the detector's weights"
