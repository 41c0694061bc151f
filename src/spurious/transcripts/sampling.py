"""Bottom-k hash sampling of each source, with deduplication and a group-disjoint hold-out."""

import heapq
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from spurious.errors import InputError
from spurious.text import pluralize
from spurious.transcripts import hub, masking
from spurious.transcripts.diagnostics import SkipLog, describe_masking, describe_reasoning, describe_system_prompts
from spurious.transcripts.files import STDIN
from spurious.transcripts.groups import assign_groups
from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess
from spurious.transcripts.reasoning import has_reasoning
from spurious.transcripts.records import RawConversation
from spurious.transcripts.sources import (
    Source,
    attach_source,
    build_empty_source_error,
    expand_sources,
    has_system_prompt,
    iter_raw_conversations,
    validate_source_paths,
)
from spurious.transcripts.transcript import Skipped, Transcript

_MIN_PER_SOURCE = 10
_RANK_LIMIT = 1 << 64

_BOTH_LABELS = "a duplicate is under the other label"
_DUPLICATE = "a duplicate was already sampled"
_SCREENED = "a duplicate, a fork or another run of the task is in the screening sample"


@dataclass(frozen=True)
class Sample:
    screening: tuple[Transcript, ...]
    holdout: tuple[Transcript, ...]
    notes: tuple[str, ...]
    preparation: PreprocessingConfig
    shows_system_prompts: bool = False  # as in `Detector`

    @property
    def transcripts(self) -> tuple[Transcript, ...]:
        return self.screening + self.holdout


@dataclass(frozen=True)
class _PreparedTranscript:
    rank: int
    transcript: Transcript  # masked and prepared
    secret_count: int
    had_system_prompt: bool
    has_reasoning: bool


@dataclass
class _CandidatePool:
    """A source's transcripts in rank order, masked and preprocessed lazily."""

    ranking: Ranking
    preparation: PreprocessingConfig
    mask: bool
    groups: dict[int, str] = field(default_factory=dict)  # by rank
    prepared_by_rank: dict[int, _PreparedTranscript] = field(default_factory=dict)
    selected: list[_PreparedTranscript] = field(default_factory=list)
    removal_counts: Counter[str] = field(default_factory=Counter)

    def __iter__(self) -> Iterator[_PreparedTranscript]:
        for rank, logged in self.ranking:
            if rank not in self.prepared_by_rank:
                masked, secret_count = masking.mask_transcript(logged) if self.mask else (logged, 0)
                prepared = preprocess(masked, self.preparation)
                if not isinstance(prepared, Transcript):
                    continue
                self.prepared_by_rank[rank] = _PreparedTranscript(
                    rank,
                    prepared,
                    secret_count,
                    has_system_prompt(logged),
                    self.preparation.reasoning == "keep" and has_reasoning(logged.messages),
                )
            yield self.prepared_by_rank[rank]

    def select_candidates(self, count: int, exclusions: dict[int | str, str]) -> None:
        """Select the first `count` whose rank, digest and group are not in `exclusions`, and add their digests."""
        self.selected, self.removal_counts = [], Counter()
        for candidate in self:
            keys = (candidate.rank, candidate.transcript.digest, f"group {self.groups.get(candidate.rank)}")
            if reason := next((exclusions[key] for key in keys if key in exclusions), None):
                self.removal_counts[reason] += 1
                continue
            exclusions[candidate.transcript.digest] = _DUPLICATE
            self.selected.append(candidate)
            if len(self.selected) == count:
                return


@dataclass(frozen=True)
class RankedSources:
    """Sources that have been read and ranked once, from which samples can be drawn under several preparations."""

    rankings: Sequence[Ranking]  # the screening sources, then the hold-out
    screening_count: int
    per_source: int
    mask: bool

    def draw_sample(self, preparation: PreprocessingConfig) -> Sample:
        """Return the `per_source` usable transcripts of lowest hash from each source, masked and prepared."""
        pools = [_CandidatePool(ranking, preparation, self.mask) for ranking in self.rankings]
        screening_pools, holdout_pools = pools[: self.screening_count], pools[self.screening_count :]
        exclusions = _select_from_pools(screening_pools, self.per_source, {})
        for pool in screening_pools:
            _validate_sample_size(pool, min(_MIN_PER_SOURCE, self.per_source))
        # Selection can extend a ranking, and new transcripts can change any group, so repeat until all have a group.
        while any(len(pool.groups) < len(pool.ranking.ranked_transcripts) for pool in pools):
            _update_groups(pools)
            transcripts = _collect_transcripts(screening_pools)
            keys = (key for transcript in transcripts for key in (transcript.digest, f"group {transcript.group}"))
            _select_from_pools(holdout_pools, self.per_source, exclusions | dict.fromkeys(keys, _SCREENED))
        return Sample(
            _collect_transcripts(screening_pools),
            _collect_transcripts(holdout_pools),
            tuple(_describe_sample(pools, preparation)),
            preparation,
        )


def rank_sources(
    screening: Sequence[Source], holdout: Sequence[Source], per_source: int, seed: int, mask: bool = True
) -> RankedSources:
    if per_source < 1:
        raise InputError(f"--per-source is {per_source}, and must be at least 1.")
    if any(source.data == STDIN for source in (*screening, *holdout) if isinstance(source.data, str)):
        raise InputError(
            "A screen may read a source twice, so it cannot take standard input. Save the input to a file."
        )
    screening = expand_sources(screening)
    sources = validate_source_paths([*screening, *holdout])
    validate_labels(sources[: len(screening)], sources[len(screening) :])
    return RankedSources(
        [rank_source(source, seed, per_source) for source in sources], len(screening), per_source, mask
    )


def draw_sample(
    screening: Sequence[Source],
    holdout: Sequence[Source],
    per_source: int,
    seed: int,
    preparation: PreprocessingConfig,
    mask: bool = True,
) -> Sample:
    return rank_sources(screening, holdout, per_source, seed, mask).draw_sample(preparation)


def rank_source(source: Source, seed: int, per_source: int) -> Ranking:
    ranking = Ranking(source, seed)
    ranking.extend(2 * per_source + 20)  # The margin usually avoids a second pass.
    if not ranking.ranked_transcripts:
        raise build_empty_source_error(source, ranking.skips.first_skips)
    return ranking


def _update_groups(pools: Sequence[_CandidatePool]) -> None:
    groups = iter(assign_groups([transcript for pool in pools for _, transcript in pool.ranking.ranked_transcripts]))
    for pool in pools:
        pool.groups = {rank: next(groups) for rank, _ in pool.ranking.ranked_transcripts}


def _select_from_pools(
    pools: Sequence[_CandidatePool], count: int, exclusions: dict[int | str, str]
) -> dict[int | str, str]:
    """Select from each pool until no selected transcript has a duplicate under the other label.

    Return the updated `exclusions`, which map a rank, digest or group to the reason for excluding it.
    """
    exclusions = exclusions | dict.fromkeys(_find_cross_label_ranks(pools), _BOTH_LABELS)
    while True:
        round_exclusions = dict(exclusions)
        for pool in pools:
            pool.select_candidates(count, round_exclusions)
        # Transcripts that differ only in a dropped system prompt, for example, are duplicates after preprocessing.
        digest_labels = {
            (candidate.transcript.digest, candidate.transcript.label)
            for pool in pools
            for candidate in pool.prepared_by_rank.values()
        }
        label_counts = Counter(digest for digest, _ in digest_labels)
        conflicts = [digest for digest, count in label_counts.items() if count > 1 and digest not in exclusions]
        if not conflicts:
            return round_exclusions
        exclusions.update(dict.fromkeys(conflicts, _BOTH_LABELS))


def _find_cross_label_ranks(pools: Sequence[_CandidatePool]) -> list[int]:
    ranks: dict[str | None, list[NDArray[np.uint64]]] = {}
    for pool in pools:
        ranks.setdefault(pool.ranking.source.label, []).append(np.frombuffer(pool.ranking.ranks, np.uint64))
    if len(ranks) < 2:
        return []
    smaller, larger = sorted((np.concatenate(arrays) for arrays in ranks.values()), key=len)
    larger.sort()
    return [int(rank) for rank in smaller[larger[np.searchsorted(larger, smaller) % len(larger)] == smaller]]


def _collect_transcripts(pools: Sequence[_CandidatePool]) -> tuple[Transcript, ...]:
    return tuple(
        replace(candidate.transcript, group=pool.groups[candidate.rank])
        for pool in pools
        for candidate in pool.selected
    )


def validate_labels(screening: Sequence[Source], holdout: Sequence[Source]) -> None:
    for source in (*screening, *holdout):
        if not source.label:
            raise InputError(f'Source "{source.name}" has no label. Specify one, as in eval=PATH or real=PATH.')
    labels = list(dict.fromkeys(source.label for source in screening))
    quoted_labels = ", ".join(f'"{label}"' for label in labels)
    if len(labels) < 2:
        real_names, eval_names = map(hub.format_dataset_names, (hub.REAL_USE_DATASETS, hub.EVALUATION_DATASETS))
        raise InputError(
            f"A screen needs two labels, and {f'the only one is {quoted_labels}' if labels else 'there is no source'}. "
            "Add --source @reference, which has both. "
            f"For real use, add --source real=@wildchat (one of {real_names}) or your own coding-agent "
            f"logs (real=~/.claude/projects, real=~/.codex/sessions); for evaluations, {eval_names}."
        )
    if len(labels) > 2:
        raise InputError(f"A screen needs exactly two labels, and there are {len(labels)}: {quoted_labels}.")
    for source in holdout:
        if source.label not in labels:
            raise InputError(
                f'Hold-out "{source.name}" has the label "{source.label}", but the labels are {quoted_labels}.'
            )


def _validate_sample_size(pool: _CandidatePool, min_count: int) -> None:
    if len(pool.selected) < min_count:
        reasons = [*_describe_removals(pool), *islice(pool.ranking.skips, 1)]
        raise InputError(
            f'Source "{pool.ranking.source.name}" has {pluralize(len(pool.selected), "usable transcript")}, and '
            f"screen requires at least {min_count} per source. "
            f"{' '.join([*reasons, 'Add transcripts or remove this source.'])}"
        )


def _describe_removals(pool: _CandidatePool) -> Iterator[str]:
    name, ranks = pool.ranking.source.name, np.sort(np.frombuffer(pool.ranking.ranks, np.uint64))
    if duplicate_count := int((ranks[1:] == ranks[:-1]).sum()):
        yield f'Removed {pluralize(duplicate_count, "exact duplicate")} within "{name}".'
    for reason, count in pool.removal_counts.items():
        yield f'Removed {pluralize(count, "transcript")} from "{name}": {reason}.'


def _describe_sample(pools: Sequence[_CandidatePool], preparation: PreprocessingConfig) -> Iterator[str]:
    for pool in pools:
        yield from pool.ranking.skips
        yield from _describe_removals(pool)
        if not pool.selected:
            yield f'Hold-out "{pool.ranking.source.name}" has no unseen transcript left.'
    selected = [candidate for pool in pools for candidate in pool.selected]
    yield from describe_masking(sum(candidate.secret_count for candidate in selected))
    yield from describe_system_prompts(sum(candidate.had_system_prompt for candidate in selected), preparation.system)
    if preparation.reasoning == "keep":
        for label in dict.fromkeys(candidate.transcript.label for candidate in selected):
            flags = [candidate.has_reasoning for candidate in selected if candidate.transcript.label == label]
            yield describe_reasoning(sum(flags), len(flags), label)
    if truncated_count := sum(candidate.transcript.share_read < 1 for candidate in selected):
        total = pluralize(len(selected), "transcript")
        yield f"Truncated {truncated_count:,} of {total} to fit {preparation.max_tokens:,} tokens."


@dataclass
class Ranking:
    """A source's usable transcripts of lowest hash (rank). Iterating beyond them reads the source again."""

    source: Source
    seed: int
    ranked_transcripts: list[tuple[int, Transcript]] = field(default_factory=list)
    ranks: array[int] = field(default_factory=lambda: array("Q"))  # of all conversations; duplicates have equal ranks
    skips: SkipLog = field(default_factory=SkipLog)
    is_exhausted: bool = False

    def __iter__(self) -> Iterator[tuple[int, Transcript]]:
        index = 0
        while index < len(self.ranked_transcripts) or not self.is_exhausted:
            if index == len(self.ranked_transcripts):
                self.extend(3 * index)
                continue
            yield self.ranked_transcripts[index]
            index += 1

    def extend(self, count: int) -> None:
        """Append the next `count` transcripts to `ranked_transcripts`. Only those of low enough rank are parsed."""
        seed = xxh3_64_intdigest(str(self.seed).encode())
        lower_bound, upper_bound = self.ranked_transcripts[-1][0] if self.ranked_transcripts else -1, _RANK_LIMIT
        ranks, skips = array("Q"), SkipLog()
        transcripts_by_rank: dict[int, Transcript] = {}
        max_heap: list[int] = []
        for raw in iter_raw_conversations(self.source):
            if not isinstance(raw, RawConversation):
                skips.add(raw)
                continue
            if not isinstance(text := raw.extract_ranking_text(), str):
                skips.add(text)
                continue
            rank = xxh3_64_intdigest(text.encode("utf-8", "replace"), seed)
            ranks.append(rank)
            if not lower_bound < rank < upper_bound or rank in transcripts_by_rank:
                continue
            if isinstance(transcript := _parse_with_reply(raw), Skipped):
                skips.add(transcript)
                continue
            transcripts_by_rank[rank] = transcript
            heapq.heappush(max_heap, -rank)
            if len(transcripts_by_rank) > count:
                upper_bound = -heapq.heappop(max_heap)
                del transcripts_by_rank[upper_bound]
        if not self.ranked_transcripts:
            self.ranks, self.skips = ranks, skips
        self.ranked_transcripts += [
            (rank, attach_source(transcripts_by_rank[rank], self.source)) for rank in sorted(transcripts_by_rank)
        ]
        self.is_exhausted = upper_bound == _RANK_LIMIT


def _parse_with_reply(raw: RawConversation) -> Transcript | Skipped:
    if isinstance(parsed := raw.parse(), Skipped):
        return parsed
    # The first few messages usually include a reply, which avoids preprocessing the rest.
    prepared = preprocess(Transcript(parsed.id, parsed.messages[:4]), PreprocessingConfig())
    if isinstance(prepared, Skipped):
        prepared = preprocess(parsed, PreprocessingConfig())
    return Skipped(raw.where, prepared.reason) if isinstance(prepared, Skipped) else parsed
