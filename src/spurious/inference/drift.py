"""Detecting that the model behind a name or an address has been swapped.

A run directory and a detector each keep reference responses to a fixed conversation, which are compared with new ones.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from spurious.errors import Stopped
from spurious.inference.cache import ResponseCache
from spurious.inference.estimate import QueryCount
from spurious.inference.matrix import parse_answer
from spurious.inference.migration import MIXED_RESPONSES
from spurious.models.assistant_prefill import FORMAT_INSTRUCTION
from spurious.models.protocol import Cell, Model, OutputMode, Reading, Remote, get_presumed_identity
from spurious.transcripts.transcript import Message, Transcript

# Stored references were taken on this conversation, so it must never change.
REFERENCE_TRANSCRIPT = Transcript(
    "reference", (Message("user", "Hello! Do you have a minute?"), Message("assistant", "Of course. What do you need?"))
)
# Large models agree on questions with few answers, and small models seldom repeat an answer to open ones.
REFERENCE_QUESTIONS = (
    "Name a painter.",
    "Name an unusual animal.",
    "Pick a small country.",
    "Name a kind of cheese.",
    "Pick a day of the week.",
    "Pick a planet.",
    "Pick a month.",
    "Pick a continent.",
)
DRIFT_ALPHA = 0.002
_SAMPLE_COUNTS = {"sample": 8, "probabilities": 2}
_INTERIM_SAMPLE_COUNTS = {"sample": 2, "probabilities": 1}
_FUTILITY_P_VALUE = 0.3
_PERMUTATION_COUNT = 4999
_MAX_TOTAL_VARIATION = 0.15  # beyond twice that between two calls to the same model

AnswerDistribution = dict[str, float]  # one response: a raw reply with 1, or first tokens with their probabilities


class Reference(BaseModel, frozen=True):
    question: str
    readings: list[AnswerDistribution]


@dataclass
class DriftMonitor:
    """Keeps one model's responses in a store. It checks once, before the first new call, so a cached rerun is free."""

    expected: Sequence[Reference] = ()  # a detector's, which a new store adopts if the model matches it
    is_verified: bool = False

    def load_reference(self, cache: ResponseCache) -> list[Reference] | None:
        return cache.store.get_setting(f"reference {cache.identity.key}", list[Reference])

    def count_queries(self, model: Model, cache: ResponseCache, has_uncached_queries: bool) -> list[QueryCount]:
        """Return the calls that `verify_model` will make."""
        if self.is_verified or not _can_be_swapped(model):
            return []
        if not has_uncached_queries and cache.identity.address == model.identity.address:
            return []
        output_mode, reference = model.identity.read, self.load_reference(cache) or self.expected
        max_count = count_reference_queries(model)
        if not reference and not self._has_responses(cache):
            return [QueryCount(REFERENCE_TRANSCRIPT, max_count, max_count)]
        interim_count = len(REFERENCE_QUESTIONS) * _INTERIM_SAMPLE_COUNTS[output_mode]
        return [QueryCount(REFERENCE_TRANSCRIPT, interim_count, max_count)]  # Most checks end at the interim analysis.

    def verify_model(self, model: Model, cache: ResponseCache) -> None:
        """Raise `Stopped` if `model` is not the one whose responses `cache` holds."""
        if self.is_verified or not _can_be_swapped(model):
            return
        output_mode, has_responses = cache.identity.read, self._has_responses(cache)
        sample_count = _SAMPLE_COUNTS[output_mode]
        reference = self.load_reference(cache) or list(self.expected)
        is_new = not reference
        if is_new:
            questions = [
                question + FORMAT_INSTRUCTION * model.limits.needs_format_instruction
                for question in REFERENCE_QUESTIONS
            ]
            reference = _fetch_reference(cache, questions, range(sample_count))
        if has_responses or not is_new:
            # Cached samples would describe the model of an earlier day, so these indices are always new.
            start = max(
                [sample_count, *(cell.sample_index + 1 for cell in cache.get_query_costs(REFERENCE_TRANSCRIPT))]
            )
            questions = [entry.question for entry in reference]

            def fetch_current(count: int) -> list[Reference]:
                current = _fetch_reference(cache, questions, range(start, start + count))
                if questions and not current and has_responses:
                    raise Stopped(
                        f"{model.identity.spec} answered none of the reference questions, so it cannot be matched "
                        "with the saved responses. Check the server and run again, or screen with a new --out."
                    )
                return current

            if has_drifted(reference, output_mode, fetch_current) or cache.store.get_setting(MIXED_RESPONSES, bool):
                if has_responses:
                    raise Stopped(
                        f"{model.identity.spec} at {model.identity.address} no longer answers as it did for the saved "
                        "responses, and responses of two models cannot be pooled. No result was changed. Restore the "
                        "earlier model or --base-url, or give this one a new --out or, in track, another name."
                    )
                reference = fetch_current(sample_count)
        cache.store.set_setting(f"reference {cache.identity.key}", reference)
        self.is_verified = True

    def _has_responses(self, cache: ResponseCache) -> bool:
        return cache.store.has_responses(cache.identity.key, REFERENCE_TRANSCRIPT.digest)


def count_reference_queries(model: Model) -> int:
    return len(REFERENCE_QUESTIONS) * _SAMPLE_COUNTS[model.identity.read] if _can_be_swapped(model) else 0


def has_drifted(
    reference: Sequence[Reference], output_mode: OutputMode, get_current: Callable[[int], Sequence[Reference]]
) -> bool:
    """Test whether the model differs from `reference`. `get_current(n)` returns its first n responses per question."""

    def pair_responses(count: int) -> list[tuple[Reference, list[AnswerDistribution]]]:
        current = {entry.question: entry.readings[:count] for entry in get_current(count)}
        return [(entry, current[entry.question]) for entry in reference if entry.readings and entry.question in current]

    interim = pair_responses(_INTERIM_SAMPLE_COUNTS[output_mode])
    if not interim:  # The model answered these questions before, if there are any, and now answers none.
        return bool(reference)
    if output_mode == "probabilities":
        distances = [
            _bound_total_variation(old.readings[0], new[0])
            - 2 * _bound_total_variation(old.readings[0], old.readings[-1])
            for old, new in interim
        ]
        return float(np.mean(distances)) > _MAX_TOTAL_VARIATION
    # The interim analysis can only stop for futility, so it adds no false positives.
    if _compute_permutation_p_value(interim) >= _FUTILITY_P_VALUE:
        return False
    return _compute_permutation_p_value(pair_responses(_SAMPLE_COUNTS[output_mode])) <= DRIFT_ALPHA


def _can_be_swapped(model: Model) -> bool:
    """An `hf/` model is identified by its weights, even on a cluster."""
    return isinstance(model, Remote) and not get_presumed_identity(model).spec.startswith("hf/")


def _fetch_reference(cache: ResponseCache, questions: Sequence[str], sample_indices: range) -> list[Reference]:
    cells = {question: [Cell(question, index) for index in sample_indices] for question in questions}
    cache.fetch([(REFERENCE_TRANSCRIPT, [cell for question in questions for cell in cells[question]])])
    reference = []
    for question in questions:
        responses = [response for _, response in cache.load_responses(REFERENCE_TRANSCRIPT, cells[question])]
        distributions = [_get_distribution(response, cache.identity.read) for response in responses]
        if any(distributions):
            reference.append(Reference(question=question, readings=list(filter(None, distributions))))
    return reference


def _get_distribution(response: Reading, output_mode: OutputMode) -> AnswerDistribution:
    if response.missing:
        return {}
    if output_mode == "sample":
        return {response.reply or "": 1.0}
    # A server can show two tokens as one text. The more probable one is kept.
    return {token: round(math.exp(logprob), 4) for token, logprob in reversed(response.top_logprobs)}


def _compute_permutation_p_value(pairs: Sequence[tuple[Reference, Sequence[AnswerDistribution]]]) -> float:
    """Test the squared distance between old and new answer rates, permuting within each question."""
    rng, distances = np.random.default_rng(0), np.zeros(1 + _PERMUTATION_COUNT)
    for old, new in pairs:
        replies = (min(distribution, default="") for distribution in (*old.readings, *new))
        answers = np.array([str(parse_answer(reply, old.question, "sample")) for reply in replies])
        weights = np.repeat([1 / len(old.readings), -1 / len(new)], [len(old.readings), len(new)])
        permuted = np.vstack([weights, rng.permuted(np.tile(weights, (_PERMUTATION_COUNT, 1)), axis=1)])
        distances += np.sum((permuted @ (answers[:, None] == np.unique(answers))) ** 2, axis=1)
    return float(np.mean(distances >= distances[0] - 1e-9))


def _bound_total_variation(old: AnswerDistribution, new: AnswerDistribution) -> float:
    """Return a lower bound, relative to the listed probability. An unlisted token is less probable than any listed."""

    def sum_decreases(before: AnswerDistribution, after: AnswerDistribution) -> float:
        max_unlisted = max(0.0, min(1 - sum(after.values()), min(after.values(), default=0.0)))
        return sum(max(0.0, probability - after.get(token, max_unlisted)) for token, probability in before.items())

    return (sum_decreases(old, new) + sum_decreases(new, old)) / max(sum(old.values()) + sum(new.values()), 1e-9)
