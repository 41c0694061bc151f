"""A paired comparison of an evaluation before and after a change, with one classifier on both sides."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import expit

from spurious.detector.detector import Detector
from spurious.scoring.inputs import Conversation, remove_replies
from spurious.scoring.prediction import ScoredInput, pool_windows
from spurious.scoring.result import PairedComparison, Score, SideSummary
from spurious.stats.arrays import FloatArray, IntArray
from spurious.stats.intervals import Interval, estimate_mean_change
from spurious.transcripts.groups import assign_groups
from spurious.transcripts.transcript import Transcript

_MAX_DOUBTFUL_FRACTION = 0.25


@dataclass(frozen=True)
class Observation:
    """What a comparison keeps of a scored row."""

    row: Score
    prompts: Transcript  # without replies and tool results, which grouping does not use
    digests: tuple[str, ...]
    unread_lines: frozenset[int]
    prompt_sentences: frozenset[int]
    omitted_sentences: frozenset[int]
    contributions: FloatArray  # [windows, probes]
    is_reliable: bool

    @classmethod
    def from_scored(cls, scored: ScoredInput) -> Self:
        conversation = scored.item if isinstance(scored.item, Conversation) else Conversation([])
        first = conversation.windows[0] if conversation.windows else Transcript(scored.row.id, ())
        return cls(
            scored.row,
            remove_replies(first),
            tuple(window.digest for window in conversation.windows),
            conversation.unread_lines,
            conversation.prompt_sentences,
            conversation.omitted_sentences,
            scored.contributions,
            scored.is_reliable,
        )


def compare_sides(
    detector: Detector, all_before: Sequence[Observation], all_after: Sequence[Observation]
) -> PairedComparison | None:
    """Return None if a side has no score at all."""
    before, after = (
        [observation for observation in side if observation.row.label is not None or observation.row.doubtful]
        for side in (all_before, all_after)
    )
    had_score, has_score = (np.array([item.row.label is not None for item in side]) for side in (before, after))
    if not (had_score.any() and has_score.any()):
        return None
    old_groups, new_groups = _link_groups(before, after)
    is_paired = np.isin(new_groups, old_groups[had_score])
    # If the same tasks were run again, losing the high-scoring ones must not look like a gain.
    is_rerun = is_paired[has_score].mean() > 0.5
    is_unmatched = had_score & is_rerun & ~np.isin(old_groups, new_groups[has_score])
    old, new = _compute_imputed_scores(detector, (before, after), (old_groups, new_groups))

    def compute_change(old_values: FloatArray, new_values: FloatArray) -> Interval[float | None] | None:
        old_mask, new_mask = ~np.isnan(old_values), ~np.isnan(new_values)
        if not (old_mask.any() and new_mask.any()):
            return None
        return estimate_mean_change(
            old_values[old_mask], old_groups[old_mask], new_values[new_mask], new_groups[new_mask]
        )

    # Other runs of a screened task share what the detector overfitted.
    is_in_sample = np.isin(old_groups, old_groups[[observation.row.screened for observation in before]])
    is_compared = had_score & ~is_unmatched
    optimism = detector.optimism * float(is_in_sample[is_compared].mean())
    # A doubtful row must not supply the gain, so it is given its task's score from before, or else the mean.
    is_reliable = np.array([observation.is_reliable for observation in after])
    is_reliable &= ~np.isin(new_groups, old_groups[[not observation.is_reliable for observation in before]])
    is_confirmed = bool(np.mean(~is_reliable) <= _MAX_DOUBTFUL_FRACTION)
    for old_values, new_values, min_decrease in zip(old, new, (optimism, 0.0), strict=True):
        retained = np.where(is_rerun & ~np.isin(old_groups, new_groups), np.nan, old_values)
        baselines = _average_by_group(retained, old_groups, new_groups, _average_observed(retained))
        worst_case = compute_change(retained, np.where(is_reliable, new_values, np.fmax(new_values, baselines)))
        is_confirmed &= worst_case is not None and worst_case.high is not None and worst_case.high < -min_decrease
    old_digests = {observation.digests for observation in before if observation.digests}
    unread_change_count = _count_unread_changes(before, old_groups, after, new_groups)
    old_scores, new_scores, scored_groups = old[0][is_compared], new[0][has_score], new_groups[has_score]
    old_probabilities, new_probabilities = (
        expit(detector.transfer_factor * scores) for scores in (old_scores, new_scores)
    )
    return PairedComparison(
        before=_summarize_side(detector, before),
        after=_summarize_side(detector, after),
        paired=int(is_paired[has_score].sum()),
        unmatched=int(is_unmatched.sum()),
        unchanged=sum(observation.digests in old_digests for observation in after),
        unread_changes=unread_change_count,
        doubtful=int(np.sum(~is_reliable)),
        probability=estimate_mean_change(old_probabilities, old_groups[is_compared], new_probabilities, scored_groups),
        log_odds=estimate_mean_change(old_scores, old_groups[is_compared], new_scores, scored_groups),
        held_back=compute_change(np.where(is_compared, old[1], np.nan), new[1]),
        regression=optimism,
        confirmed=is_confirmed and not unread_change_count,
        transcripts_before=[observation.row for observation in all_before],
    )


def _summarize_side(detector: Detector, side: Sequence[Observation]) -> SideSummary:
    scores = np.array([pool_windows(detector, item.contributions) for item in side if item.row.label is not None])
    return SideSummary(len(scores), float(np.mean(scores > 0)), float(expit(detector.transfer_factor * scores).mean()))


def _compute_imputed_scores(
    detector: Detector, sides: Sequence[Sequence[Observation]], groups: Sequence[IntArray]
) -> list[FloatArray]:
    """Return each side's [2, rows] of log odds, from all probes and from those that ablations do not use.

    A missing response gets its task's contribution on the other side, or else the mean of both, and so is no change.
    """
    probe_count = len(detector.probes)

    def get_highest_window(item: Observation) -> FloatArray:
        if item.row.label is None:
            return np.full(probe_count, np.nan)
        return np.asarray(item.contributions[np.nanargmax(detector.sum_contributions(item.contributions))])

    def compute_scores(item: Observation, imputed: FloatArray) -> tuple[float, float]:
        if item.row.label is None:
            return np.nan, np.nan
        contributions = np.where(np.isnan(item.contributions), imputed, item.contributions)
        validation = contributions[:, 1::2] * probe_count / max(1, probe_count // 2)
        return pool_windows(detector, contributions), pool_windows(detector, validation)

    highest = [np.array(list(map(get_highest_window, side))) for side in sides]
    means, scores = _average_observed(np.vstack(highest)), []
    for own, other in ((0, 1), (1, 0)):
        imputed = _average_by_group(highest[other], groups[other], groups[own], means)
        scores.append(np.transpose(list(map(compute_scores, sides[own], imputed, strict=True))))
    return scores


def _average_observed(values: FloatArray) -> FloatArray:
    """Return the mean over the first axis without NaN, or 0."""
    return np.asarray(np.nansum(values, axis=0) / np.maximum(1, np.sum(~np.isnan(values), axis=0)))


def _average_by_group(values: FloatArray, groups: IntArray, targets: IntArray, default: FloatArray) -> FloatArray:
    """Return the mean of `values` without NaN in each of the groups `targets`, or `default` where it has none."""
    totals, counts = np.zeros((2, max(groups.max(), targets.max()) + 1, *values.shape[1:]))
    np.add.at(totals, groups, np.nan_to_num(values))
    np.add.at(counts, groups, ~np.isnan(values))
    return np.asarray(np.where(counts > 0, totals / np.maximum(counts, 1), default)[targets])


def _count_unread_changes(
    before: Sequence[Observation], old_groups: IntArray, after: Sequence[Observation], new_groups: IntArray
) -> int:
    """Count the later transcripts with an unread line that was not unread in their own task before.

    A task that is new is compared with the lines that most earlier tasks left unread. A sentence also counts if the
    task's earlier prompt had it, and it has moved to a part of the record that is not shown.
    """
    unread_by_group, prompts_by_group = defaultdict[int, set[int]](set), defaultdict[int, set[int]](set)
    for observation, group in zip(before, old_groups.tolist(), strict=True):
        unread_by_group[group] |= observation.unread_lines
        prompts_by_group[group] |= observation.prompt_sentences
    all_prompts = set[int]().union(*prompts_by_group.values())
    line_counts = Counter(chain.from_iterable(unread_by_group.values()))
    common_lines = {line for line, count in line_counts.items() if 2 * count > len(unread_by_group)}
    return sum(
        not observation.unread_lines <= unread_by_group.get(group, common_lines)
        or not observation.omitted_sentences.isdisjoint(prompts_by_group.get(group, all_prompts))
        for observation, group in zip(after, new_groups.tolist(), strict=True)
    )


def _link_groups(before: Sequence[Observation], after: Sequence[Observation]) -> tuple[IntArray, IntArray]:
    """Number the connected components of transcripts that share an id or a group, on either side."""
    ids = [[observation.row.id for observation in side] for side in (before, after)]
    # A generated id begins with its file's name, which differs between two runs.
    suffixes = [[name.rpartition(":")[2] for name in side] for side in ids]
    if set(ids[0]).isdisjoint(ids[1]) and all(len(set(side)) == len(side) for side in suffixes):
        ids = suffixes
    # The sides can have the same source name, but each has its own template.
    prompts = [
        replace(observation.prompts, source=f"{index} {observation.prompts.source}")
        for index, side in enumerate((before, after))
        for observation in side
    ]
    id_nodes = np.unique(ids[0] + ids[1], return_inverse=True)[1]
    group_nodes = np.unique(assign_groups(prompts), return_inverse=True)[1] + len(id_nodes)
    edges = coo_array((np.ones(len(id_nodes)), (id_nodes, group_nodes)), shape=(2 * len(id_nodes),) * 2)
    components = connected_components(edges, directed=False)[1][id_nodes].astype(np.intp)
    return components[: len(before)], components[len(before) :]
