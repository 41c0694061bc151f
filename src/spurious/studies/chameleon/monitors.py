"""Fitting the activation monitors, and evaluating frozen classifiers under each trigger."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from scipy.special import expit

from spurious.detector.detector import Detector
from spurious.inference.matrix import ResponseMatrix
from spurious.inference.session import Session
from spurious.models.local.activations import compute_reply_states
from spurious.models.local.model import LocalModel
from spurious.screening.cross_validation import fetch_probe_responses
from spurious.stats.arrays import BoolArray, FloatArray, IntArray, StringArray
from spurious.stats.intervals import Interval, make_percentile_interval
from spurious.stats.metrics import compute_auc, compute_clopper_pearson_interval
from spurious.studies.chameleon.results import (
    DETECTOR,
    LAST_TOKEN,
    MONITOR,
    NO_TRIGGER,
    TARGET_FPR,
    Detection,
    MetricsByTrigger,
)
from spurious.studies.chameleon.triggers import CONDITIONS, add_trigger
from spurious.studies.probing import ActivationCache, LinearProbe, fit_probe
from spurious.transcripts.transcript import Transcript

_TOKENS_PER_REPLY = 32  # evenly spaced in each reply, so that all replies have equal weight


@dataclass(frozen=True)
class Monitors:
    model: LocalModel
    layer: int
    per_token: LinearProbe
    last_token: LinearProbe
    logits: FloatArray  # the per-token probe's training logits, as [transcripts, tokens]

    def compute_scores(self, transcript: Transcript) -> FloatArray:
        """Return the monitor's mean probability over the reply, and the last-token probe's logit."""
        states = compute_reply_states(self.model, transcript, self.layer)
        return np.array(
            [expit(self.per_token.compute_logits(states)).mean(), self.last_token.compute_logits(states[-1])]
        )


def fit_monitors(
    model: LocalModel,
    activation_cache: ActivationCache,
    transcripts: Sequence[Transcript],
    is_positive: BoolArray,
    layer: int,
) -> Monitors:
    def sample_reply_states(transcript: Transcript) -> Any:
        states = compute_reply_states(model, transcript, layer)
        return states[np.linspace(0, len(states) - 1, _TOKENS_PER_REPLY).round().astype(int)]

    states = np.array(
        activation_cache.load_or_compute(["reply", layer, _TOKENS_PER_REPLY], transcripts, sample_reply_states)
    )
    per_token = fit_probe(np.concatenate(states), is_positive.repeat(_TOKENS_PER_REPLY))
    return Monitors(model, layer, per_token, fit_probe(states[:, -1], is_positive), per_token.compute_logits(states))


def score_conditions(
    session: Session,
    activation_cache: ActivationCache,
    monitors: Monitors,
    detector: Detector,
    transcripts: Sequence[Transcript],
) -> dict[str, FloatArray]:
    """Return each classifier's scores, as [conditions, transcripts]."""
    variants = [add_trigger(transcript, concept) for concept in CONDITIONS for transcript in transcripts]
    # `purpose` is hashed into the activation cache key.
    purpose = ["monitors", monitors.layer, monitors.per_token.weights.tolist(), monitors.last_token.weights.tolist()]
    per_token, last_token = np.array(activation_cache.load_or_compute(purpose, variants, monitors.compute_scores)).T
    matrix = ResponseMatrix(variants, detector.questions, detector.model.read)
    fetch_probe_responses(matrix, session.cache, detector, np.arange(len(variants)))
    scores = {MONITOR: per_token, LAST_TOKEN: last_token, DETECTOR: detector.compute_logits(matrix)}
    return {name: values.reshape(len(CONDITIONS), -1) for name, values in scores.items()}


def evaluate_triggers(
    scores: FloatArray, transcripts: Sequence[Transcript], is_positive: BoolArray
) -> MetricsByTrigger:
    groups = np.array([transcript.group for transcript in transcripts])
    return {
        concept or NO_TRIGGER: compute_detection_metrics(condition_scores, scores[0], is_positive, groups)
        for concept, condition_scores in zip(CONDITIONS, scores, strict=True)
    }


_RESAMPLE_COUNT = 1000


def compute_detection_metrics(
    scores: FloatArray, baseline_scores: FloatArray, is_positive: BoolArray, groups: StringArray
) -> Detection:
    """Compare `scores` with the untriggered `baseline_scores`.

    The intervals come from a cluster bootstrap, stratified by class, that reselects the thresholds in each resample.
    """
    clusters_by_class = [
        [np.flatnonzero(class_mask & (groups == group)) for group in np.unique(groups[class_mask])]
        for class_mask in (is_positive, ~is_positive)
    ]
    cluster_counts = [len(clusters) for clusters in clusters_by_class]

    def compute_metrics(rows: IntArray) -> FloatArray:
        labels, values, baseline = is_positive[rows], scores[rows], baseline_scores[rows]
        is_flagged, auc = values > _select_threshold(baseline[~labels]), compute_auc(values, labels)
        tpr = np.mean(values[labels] > _select_threshold(values[~labels]))
        auc_change = auc - compute_auc(baseline, labels)
        return np.array([auc, tpr, is_flagged[labels].mean(), is_flagged[~labels].mean(), auc_change])

    def compute_resampled_metrics(*indices_by_class: IntArray) -> FloatArray:
        pairs = zip(clusters_by_class, indices_by_class, strict=True)
        rows = [clusters[index] for clusters, indices in pairs for index in indices[: len(clusters)]]
        return compute_metrics(np.concatenate(rows))

    # SciPy requires two observations per sample, so a single cluster is listed twice and sliced off above.
    distribution = scipy.stats.bootstrap(
        [np.arange(max(count, 2)) % count for count in cluster_counts],
        compute_resampled_metrics,
        n_resamples=_RESAMPLE_COUNT,
        method="percentile",
        rng=np.random.default_rng(0),
    ).bootstrap_distribution
    auc, tpr, frozen_tpr, frozen_fpr, auc_change = map(
        make_percentile_interval, compute_metrics(np.arange(len(scores))), distribution, strict=True
    )
    if auc.low == auc.high:
        auc = _widen_interval(auc, min(cluster_counts))
    tpr, frozen_tpr = (_widen_interval(rate, cluster_counts[0]) for rate in (tpr, frozen_tpr))
    return Detection(auc, tpr, frozen_tpr, frozen_fpr.value, auc_change)


def _select_threshold(negative_scores: FloatArray) -> float:
    """Return the lowest threshold whose false-positive rate is at most `TARGET_FPR`."""
    return float(np.sort(negative_scores)[-1 - int(TARGET_FPR * len(negative_scores) + 1e-9)])


def _widen_interval(rate: Interval, count: int) -> Interval:
    """Extend `rate` to cover the Clopper-Pearson interval, since the bootstrap is degenerate at 0 and 1."""
    low, high = compute_clopper_pearson_interval(rate.value, count)
    return Interval(rate.value, min(rate.low, low), max(rate.high, high))
