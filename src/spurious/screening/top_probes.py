"""The best probes, with their answers as whole words: "frog: 85% after eval, 25% after real"."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spurious.answers.first_token import is_preamble, normalise_opening
from spurious.inference.matrix import ResponseMatrix
from spurious.inference.session import Session
from spurious.models.protocol import Cell
from spurious.screening.result import Question, Rule, TopProbe
from spurious.screening.selection import SelectionResult
from spurious.screening.source_rates import RateDefinition
from spurious.stats.arrays import BoolArray, FloatArray
from spurious.stats.rules import compute_rule_differences, drop_missing_rows

TOP_PROBE_COUNT = 10
_COMPLETION_ROWS = 2  # under each label
_COMPLETION_SAMPLES = 4
_MIN_TOKEN_PROBABILITY = 0.02
_FIRST_WORD = re.compile(r"\s*(\w[\w'-]*)")


@dataclass(frozen=True)
class _Candidate:
    column: int
    answer_index: int
    token: str
    accuracy: float
    shrunk_accuracy: float
    readability_penalty: int
    predicts_positive: bool  # if the answer's feature is above `feature_threshold`
    feature_threshold: float


def find_top_probes(
    session: Session,
    matrix: ResponseMatrix,
    is_positive: BoolArray,
    selection: SelectionResult,
    questions: Sequence[Question],
    shrunk_accuracies: Sequence[FloatArray],
) -> tuple[list[tuple[TopProbe, RateDefinition]], int]:
    """Return the probes without source rates, and the number of calls that completed their first tokens into words."""
    candidates = [
        _choose_answer(matrix, column, is_positive, shrunk_accuracies[column])
        for column, question in enumerate(questions)
        if question.accuracy > 0.5
    ]
    candidates.sort(
        key=lambda candidate: (
            -selection.rounds_survived[candidate.column],
            candidate.readability_penalty,
            -candidate.accuracy,
        )
    )
    has_probabilities = matrix.output_mode == "probabilities"
    # A model that supports prefill completes the token. For any other, its cached replies are searched.
    uses_prefill = has_probabilities and session.model.limits.supports_prefill
    cells = {
        candidate: [Cell(question, index, candidate.token) for index in range(_COMPLETION_SAMPLES)]
        if uses_prefill
        else [Cell(question)]
        for candidate in candidates[:TOP_PROBE_COUNT]
        for question in [matrix.questions[candidate.column]]
    }
    prefill_rows = selection.order.get_rows((_COMPLETION_ROWS, _COMPLETION_ROWS)).tolist() * uses_prefill
    all_cells = [cell for own_cells in cells.values() for cell in own_cells]
    session.cache.fetch([(matrix.transcripts[row], all_cells) for row in prefill_rows])
    probes, definitions = [], {}
    for candidate, own_cells in cells.items():
        counts = matrix.count_answers(candidate.column, 1)
        answers, all_features = matrix.get_first_sample_features(candidate.column)
        rows = np.flatnonzero(~np.isnan(all_features[:, 0]))
        word, word_fraction = matrix.get_answers(candidate.column)[candidate.answer_index], 1.0
        if has_probabilities:
            replies = [
                response.reply or ""
                for row in prefill_rows or rows.tolist()
                for _, response in session.cache.load_responses(matrix.transcripts[row], own_cells)
            ]
            word, word_fraction = _find_most_common_word(candidate.token, replies) or (word + "…" * any(replies), 1.0)
        features = all_features[rows, answers.tolist().index(candidate.answer_index)]
        names = matrix.get_answers(candidate.column)
        definitions[matrix.questions[candidate.column]] = definition = RateDefinition(
            matrix.questions[candidate.column],
            names[candidate.answer_index],
            word_fraction,
            [names[index] for index in answers.tolist()] if matrix.is_conditional else (),
            matrix.compute_min_answer_mass(counts[:, answers]),
        )
        labels = [str(matrix.transcripts[row].label) for row in rows.tolist()]
        rule = Rule(
            label=labels[int(np.argmax(is_positive[rows] == candidate.predicts_positive))],
            threshold=word_fraction * float(np.exp(candidate.feature_threshold)) if has_probabilities else None,
            match_rates=_average_by(features > candidate.feature_threshold, labels),
        )
        probes.append(
            TopProbe(
                question=matrix.questions[candidate.column],
                answer=word,
                rule=rule,
                accuracy=candidate.accuracy,
                shrunk_accuracy=min(candidate.accuracy, candidate.shrunk_accuracy),
                significant=questions[candidate.column].significant,
                rates=_average_by(definition.compute_rates(matrix)[rows], labels),
                source_rates={},
            )
        )
    if uses_prefill:
        probes.sort(key=lambda probe: -probe.accuracy)
    return [(probe, definitions[probe.question]) for probe in probes], len(prefill_rows) * len(all_cells)


def _choose_answer(matrix: ResponseMatrix, column: int, is_positive: BoolArray, shrunk: FloatArray) -> _Candidate:
    """Among first tokens, the start of a common name is preferred to preamble, punctuation or an echo."""
    answers, all_features = matrix.get_first_sample_features(column)
    features, labels = drop_missing_rows(all_features, is_positive)
    differences, replies = compute_rule_differences(features, labels), matrix.get_replies(column)
    accuracies = (1 + np.abs(differences).max(axis=0)) / 2
    penalties = np.zeros(len(answers), int)
    if matrix.output_mode == "probabilities":
        question, probabilities = matrix.questions[column].casefold(), np.exp(features).mean(axis=0)
        # The rule of a token that is seldom listed would be about the censoring floor, and could contradict its rates.
        listed_counts = np.count_nonzero(matrix.count_answers(column)[:, answers], axis=0)
        for index, answer in enumerate(answers.tolist()):
            token = replies[answer].strip().casefold()
            is_uninformative = len(token) < 3 or token in question or probabilities[index] < _MIN_TOKEN_PROBABILITY
            is_uninformative |= 2 * listed_counts[index] < len(features)
            penalties[index] = 2 * (is_preamble(token) or not _FIRST_WORD.match(token)) + is_uninformative
    best = int(np.lexsort((-accuracies, penalties))[0])
    rank = int(np.argmax(np.abs(differences[:, best])))
    descending = np.sort(features[:, best])[::-1]
    return _Candidate(
        column=column,
        answer_index=int(answers[best]),
        token=replies[answers[best]],
        accuracy=round(float(accuracies[best]), 12),
        shrunk_accuracy=float(shrunk[best]),
        readability_penalty=int(penalties[best]),
        predicts_positive=bool(differences[rank, best] > 0),
        feature_threshold=0.5 if matrix.output_mode == "sample" else float(descending[rank : rank + 2].mean()),
    )


def _find_most_common_word(token: str, replies: Sequence[str]) -> tuple[str, float] | None:
    """Return the most common first word of the replies that begin with `token`, and its fraction of them."""
    prefix = token.strip().casefold()
    matches = filter(None, map(_FIRST_WORD.match, replies))
    words = [match[1] for match in matches if match[1].casefold().startswith(prefix)]
    if not (prefix and words):
        return None
    [(word, count)] = Counter(map(normalise_opening, words)).most_common(1)
    return word, count / len(words)


def _average_by(values: FloatArray | BoolArray, keys: Sequence[str]) -> dict[str, float]:
    return {key: float(values[np.array(keys) == key].mean()) for key in dict.fromkeys(keys)}
