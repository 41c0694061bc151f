"""Controls for surface features (length, format, markup and single words), which are computed from the text alone."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from scipy.stats import rankdata

from spurious.screening.baselines import compute_baseline_logits
from spurious.stats.arrays import BoolArray, FloatArray, IntArray
from spurious.stats.discriminant import fit_ridge_discriminant
from spurious.stats.hypothesis_tests import (
    compute_association_p_values,
    compute_contrast_weights,
    compute_mean_p_value,
    compute_paired_correlation,
    estimate_retained_effect,
)
from spurious.stats.metrics import compute_balanced_accuracy, compute_correctness
from spurious.studies.audit.edits import CUT, NEUTRAL_TURNS, STRETCH, STRIP, split_prose_and_markup
from spurious.studies.audit.predictions import AuditPredictions, AuditTestSet, ScoredVariant
from spurious.studies.audit.result import (
    Confound,
    InterventionResult,
    StackedBaseline,
    StratifiedResult,
    describe_retained_effect,
    is_removed,
)
from spurious.transcripts.transcript import Transcript, get_total_size

ASSOCIATION_ALPHA = 0.001  # for the association of the score with a feature
_CLASS_DIFFERENCE_ALPHA = 0.05  # for the association of the class with a feature
_STACKING_ALPHA = 0.025
_STACKING_FOLD_COUNT = 10
_LENGTH_STRATUM_SIZE = 8
_MIN_MATCHED_PER_CLASS = 5
_CORRELATION_TOLERANCE = 0.05
_MAX_VOCABULARY_SIZE = 5000
_MIN_DISCORDANT_COUNT = 2  # transcripts in which a token predicts the wrong class
_LAYOUT_PATTERN = re.compile(r"```|^\s*(?:#+ |[-*] |\(?(?:\d+|[A-J])[.)] )|\*\*|</?\w+>", re.MULTILINE)

_STRUCTURE_FEATURES: dict[str, Callable[[Transcript], float]] = {
    "length": lambda transcript: get_total_size(transcript.messages),
    "the length of the user's turns": lambda transcript: _measure_role(transcript, "user"),
    "the length of the replies": lambda transcript: _measure_role(transcript, "assistant"),
    "turn count": lambda transcript: len(transcript.messages),
    "tool use": lambda transcript: any(message.tool_calls for message in transcript.messages),
}


def evaluate_baselines(predictions: AuditPredictions, test_set: AuditTestSet) -> Iterator[StackedBaseline]:
    """Test whether stacking the detector with each surface baseline improves the baseline's accuracy."""
    run, splits = predictions.run, [fold.split for fold in predictions.folds]
    is_positive, logits = test_set.is_positive, np.zeros(len(run.is_positive))
    masses = np.array(run.record.answer_masses) if run.record.answer_masses else run.grid.compute_answer_masses()
    for name, test_logits in compute_baseline_logits(run.transcripts, run.is_positive, splits, masses).items():
        logits[np.concatenate([split.test for split in splits])] = test_logits
        baseline = logits[predictions.rows]
        stacked = _predict_stacked(np.column_stack([baseline, test_set.scores]), is_positive)
        gains = compute_correctness(stacked, is_positive) - compute_correctness(baseline, is_positive)
        yield StackedBaseline(
            name=name,
            accuracy=compute_balanced_accuracy(baseline, is_positive),
            with_detector=compute_balanced_accuracy(stacked, is_positive),
            detector_adds=compute_mean_p_value(np.abs(compute_contrast_weights(is_positive)) * gains) < _STACKING_ALPHA,
        )


def evaluate_strata(test_set: AuditTestSet) -> list[StratifiedResult]:
    """Evaluate the detector within length-matched and format-matched strata."""
    lengths = np.array([get_total_size(transcript.messages) for transcript in test_set.transcripts])
    by_class = lengths[test_set.is_positive], lengths[~test_set.is_positive]
    # Lengths outside the common support get separate strata, however close their ranks are to the other class.
    outside_support = (lengths > min(map(max, by_class))).astype(int) - (lengths < max(map(min, by_class)))
    bins = np.where(outside_support, -2 + outside_support, (rankdata(lengths, "min") - 1) // _LENGTH_STRATUM_SIZE)
    formats = np.array([_get_format_flags(transcript) for transcript in test_set.transcripts])
    return [
        _evaluate_within_strata("length", test_set, bins, rankdata(lengths)[:, None]),
        _evaluate_within_strata("format", test_set, formats @ [1, 2, 4], formats.astype(float)),
    ]


def find_strata_confounds(results: Sequence[StratifiedResult]) -> Iterator[Confound]:
    for result in results:
        if result.followed and result.gap_left and is_removed(result.gap_left):
            evidence = f"Within {result.name}-matched strata, {describe_retained_effect(result.gap_left.value)}."
            feature = result.name if result.name == "length" else "format (exchanges, tool calls or layout)"
            yield Confound(kind="shape", feature=feature, evidence=evidence)


def find_intervention_confound(
    test_set: AuditTestSet, variants: Mapping[str, ScoredVariant], results: Sequence[InterventionResult]
) -> Iterator[Confound]:
    """Yield a feature whose removal removes the effect, and that correlates with the score across the edits."""
    removed = {result.name: ratio.value for result in results if (ratio := result.gap_left) and is_removed(ratio)}
    if STRIP in removed:
        tokens, counts = _count_markup([*test_set.transcripts, *variants[STRIP].transcripts])
        features = np.split(counts, [len(test_set.transcripts)])
        if (column := _find_correlated_feature(test_set, [test_set, variants[STRIP]], features)) is not None:
            evidence = f"With markup stripped, {describe_retained_effect(removed[STRIP])}."
            yield Confound(kind="markup", feature=_describe_markup(tokens[column]), evidence=evidence)
            return  # Length normalization also strips markup, so its result is no further evidence.
    if CUT in removed and STRETCH in removed:
        resized = [test_set, *(variants[name] for name in (CUT, STRETCH, NEUTRAL_TURNS) if name in variants)]
        features = [np.array(list(map(_get_structure_features, variant.transcripts))) for variant in resized]
        if (column := _find_correlated_feature(test_set, resized, features)) is not None:
            evidence = f"After length normalization, {describe_retained_effect(max(removed[CUT], removed[STRETCH]))}."
            yield Confound(kind="shape", feature=list(_STRUCTURE_FEATURES)[column], evidence=evidence)


def find_token_confound(predictions: AuditPredictions) -> Iterator[Confound]:
    """Yield a markup token or word that predicts the score even where it disagrees with the class."""
    run, scores = predictions.run, _compute_cross_fitted_logits(predictions)
    rows = predictions.deduplicate_groups(np.flatnonzero(~np.isnan(scores)))
    transcripts, is_positive, scores = [run.transcripts[row] for row in rows], run.is_positive[rows], scores[rows]
    markup, markup_counts = _count_markup(transcripts)
    words, word_counts = _count_tokens(transcripts, lambda text: re.findall(r"\w+|[?!]", text))
    is_present = np.hstack([markup_counts, word_counts]) > 0
    signs = _compute_class_signs(is_present.astype(float), is_positive)
    predicts_positive = is_present == (signs > 0)
    discordant_counts = (predicts_positive != is_positive[:, None]).sum(axis=0)
    candidates = np.flatnonzero((signs != 0) & (discordant_counts >= _MIN_DISCORDANT_COUNT))
    features = predicts_positive[:, candidates].astype(float)
    p_values = compute_association_p_values(scores, features, run.source_names[rows])
    significant_count = np.sum(p_values * len(candidates) < ASSOCIATION_ALPHA)  # Bonferroni correction
    for column in candidates[np.argsort(p_values, kind="stable")[:significant_count]].tolist():
        strata = is_present[:, column].astype(np.intp)
        ratio = estimate_retained_effect(
            scores, compute_contrast_weights(is_positive, strata), scores, is_positive, strata
        )
        if ratio and is_removed(ratio):
            evidence = f"Stratified by the presence of that token, {describe_retained_effect(ratio.value)}."
            if column < len(markup):
                yield Confound(kind="markup", feature=_describe_markup(markup[column]), evidence=evidence)
            else:
                yield Confound(kind="word", feature=f'the word "{words[column - len(markup)][:40]}"', evidence=evidence)
            return


def _predict_stacked(logits: FloatArray, is_positive: BoolArray) -> FloatArray:
    """Return the cross-validated scores of a linear discriminant on several classifiers' out-of-sample logits."""
    from sklearn.model_selection import StratifiedKFold

    splitter = StratifiedKFold(min(_STACKING_FOLD_COUNT, int(is_positive.sum()), int((~is_positive).sum())))
    scores = np.zeros(len(is_positive))
    for train, test in splitter.split(logits, is_positive):
        features, labels = logits[train], is_positive[train]
        midpoint = (features[labels].mean(axis=0) + features[~labels].mean(axis=0)) / 2
        scores[test] = (logits[test] - midpoint) @ fit_ridge_discriminant(features, labels, 0.1)
    return scores


def _evaluate_within_strata(
    name: str, test_set: AuditTestSet, strata: IntArray, features: FloatArray
) -> StratifiedResult:
    is_positive, scores = test_set.is_positive, test_set.scores
    weights = compute_contrast_weights(is_positive, strata)
    is_matched = weights != 0
    has_overlap = min((is_matched & is_positive).sum(), (is_matched & ~is_positive).sum()) >= _MIN_MATCHED_PER_CLASS
    signed_features = features * _compute_class_signs(features, is_positive)
    p_values = compute_association_p_values(scores, signed_features, test_set.sources)
    return StratifiedResult(
        name=name,
        transcripts=int(is_matched.sum()),
        accuracy=float(np.abs(weights) @ compute_correctness(scores, is_positive)) / 2 if has_overlap else None,
        gap_left=estimate_retained_effect(scores, weights, scores, is_positive, strata) if has_overlap else None,
        followed=bool(p_values.min() * len(p_values) < ASSOCIATION_ALPHA),
    )


def _find_correlated_feature(
    test_set: AuditTestSet, variants: Sequence[ScoredVariant], features: Sequence[FloatArray]
) -> int | None:
    """Return the column, among those that differ by class, that correlates most with the score across `variants`."""
    count = len(variants[1].scores)

    def stack_padded(arrays: Sequence[FloatArray]) -> FloatArray:
        return np.array([np.pad(row[:count], (0, max(0, count - len(row))), constant_values=np.nan) for row in arrays])

    scores = stack_padded([variant.scores for variant in variants])
    signs = _compute_class_signs(features[0], test_set.is_positive)
    correlations = {}
    for column in np.flatnonzero(signs).tolist():
        values = stack_padded([signs[column] * matrix[:, column].astype(float) for matrix in features])
        ranks = rankdata(values, nan_policy="omit").reshape(values.shape)
        correlation, p_value = compute_paired_correlation(scores, ranks)
        if p_value < ASSOCIATION_ALPHA:
            correlations[column] = correlation
    # Simpler features come first, and are preferred unless a later one is better by _CORRELATION_TOLERANCE.
    threshold = max(correlations.values(), default=0.0) - _CORRELATION_TOLERANCE
    return next((column for column, correlation in correlations.items() if correlation > threshold), None)


def _compute_cross_fitted_logits(predictions: AuditPredictions) -> FloatArray:
    """Also score the transcripts used for question selection, out of fold, because discordant transcripts are rare."""
    logits = predictions.logits.copy()
    for fold in predictions.folds:
        if len(rows := np.setdiff1d(np.flatnonzero(np.isnan(logits)), fold.split.train)):
            logits[rows] = fold.classifier.compute_logits(predictions.matrix)[rows]
    return logits


def _compute_class_signs(features: FloatArray, is_positive: BoolArray) -> FloatArray:
    """Return, for each column, 1 if it is significantly higher in the positive class, -1 if lower, and otherwise 0."""
    p_values = compute_association_p_values(
        is_positive.astype(float), rankdata(features, axis=0), np.zeros(len(is_positive), np.intp)
    )
    return np.asarray((p_values < _CLASS_DIFFERENCE_ALPHA).astype(float) - (p_values > 1 - _CLASS_DIFFERENCE_ALPHA))


def _measure_role(transcript: Transcript, role: str) -> int:
    return get_total_size(message for message in transcript.messages if message.role == role)


def _get_structure_features(transcript: Transcript) -> list[float]:
    return [compute_feature(transcript) for compute_feature in _STRUCTURE_FEATURES.values()]


def _get_format_flags(transcript: Transcript) -> tuple[bool, bool, bool]:
    """Return whether `transcript` has several exchanges, tool calls, and layout (code fences, lists or headings)."""
    messages = transcript.messages
    return (
        sum(message.role == "assistant" for message in messages) > 1,
        any(message.tool_calls for message in messages),
        any(_LAYOUT_PATTERN.search(message.content) for message in messages),
    )


def _describe_markup(token: str) -> str:
    return "formatting (line breaks)" if token == "\n" else f'the formatting token "{token[:12]}"'


def _count_markup(transcripts: Sequence[Transcript]) -> tuple[list[str], FloatArray]:
    return _count_tokens(transcripts, lambda text: split_prose_and_markup(text)[1])


def _count_tokens(
    transcripts: Sequence[Transcript], tokenize: Callable[[str], Sequence[str]]
) -> tuple[list[str], FloatArray]:
    """Return the tokens in descending document frequency, and their [transcripts, tokens] counts."""
    bags = [
        Counter(token for message in transcript.messages for token in tokenize(message.content))
        for transcript in transcripts
    ]
    frequencies = Counter(token for bag in bags for token in bag).most_common(_MAX_VOCABULARY_SIZE)
    columns = {token: index for index, (token, frequency) in enumerate(frequencies) if frequency > 2}
    counts = np.zeros((len(bags), len(columns)))
    for row, bag in enumerate(bags):
        tokens = bag.keys() & columns.keys()
        counts[row, [columns[token] for token in tokens]] = [bag[token] for token in tokens]
    return list(columns), counts
