"""The matrix of transcripts by questions, with normalized answers in its cells."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import numpy as np

from spurious.answers.first_token import normalise_opening
from spurious.answers.non_answers import compute_background, find_answer_tokens
from spurious.answers.parsing import NoAnswer, normalise
from spurious.inference.cache import QueryBatch, ResponseCache
from spurious.models.protocol import Cell, OutputMode, Reading
from spurious.stats.arrays import BoolArray, FloatArray, IntArray
from spurious.transcripts.transcript import Transcript

# "conditional" divides first-token probabilities by the total of the question's answers. Samples are always "raw".
FeatureDefinition = Literal["raw", "conditional"]

MAX_FIRST_TOKENS = 16
_ROUNDING_TOLERANCE = 1e-3  # of a log-probability
_BACKGROUND_QUESTION_COUNT = 64
_MIN_RELATIVE_MASS, _TYPICAL_MASS_QUANTILE = 0.15, 0.9
MISSING_REASONS = {NoAnswer.EMPTY: "empty", NoAnswer.OFF_TASK: "off_task", NoAnswer.REFUSED: "refusal"}


def parse_answer(reply: str, question: str, output_mode: OutputMode) -> str | NoAnswer:
    return normalise(reply, question) if output_mode == "sample" else normalise_opening(reply)


def is_constant(features: FloatArray) -> BoolArray:
    """Return whether each column of `features` is constant up to rounding, ignoring NaN."""
    return np.asarray(np.fmax.reduce(features) - np.fmin.reduce(features) < _ROUNDING_TOLERANCE)


class ResponseMatrix:
    """Holds only the cells that were requested through it, so that a resumed run decides as an uninterrupted one does.

    A row is a transcript and a column is a question.
    """

    def __init__(
        self,
        transcripts: Sequence[Transcript],
        questions: Sequence[str],
        output_mode: OutputMode,
        feature_definition: FeatureDefinition = "conditional",  # for selection and fitting; a probe has its own
    ) -> None:
        self.transcripts, self.questions, self.output_mode = transcripts, questions, output_mode
        self.is_conditional = output_mode == "probabilities" and feature_definition == "conditional"
        self.columns = {question: column for column, question in enumerate(questions)}
        self.sample_counts = np.zeros((len(questions), len(transcripts)), np.int16)
        self._missing_counts: dict[int, Counter[str]] = defaultdict(Counter)  # by row, then reason
        self.error_messages: dict[str, str] = {}  # the server's first message for each reason
        self._answer_codes: list[dict[str, int]] = [{} for _ in questions]
        self._token_codes: list[dict[str, int]] = [{} for _ in questions]
        self._replies: list[list[str]] = [[] for _ in questions]
        # Code 0 is no answer. The last axis is the sample index, or the rank of a first token.
        self._codes = np.zeros((*self.sample_counts.shape, 1), np.int32 if len(transcripts) > 1000 else np.int16)
        self._logprobs = np.zeros(self._codes.shape if output_mode == "probabilities" else (0, 0, 1), np.float32)
        self._feature_cache: dict[int, tuple[IntArray, FloatArray]] = {}
        self._answer_masks: dict[int, BoolArray] = {}
        self._background: dict[str, float] | None = None

    @classmethod
    def load_queries(cls, cache: ResponseCache, queries: QueryBatch) -> Self:
        """Return a matrix with a row for each query, holding those of its cells that are cached."""
        questions = list(dict.fromkeys(cell.question for _, cells in queries for cell in cells))
        matrix = cls([transcript for transcript, _ in queries], questions, cache.identity.read)
        for row, (_, cells) in enumerate(queries):
            matrix.load_row(cache, row, cells)
        return matrix

    def fetch_responses(
        self, cache: ResponseCache, rows: Iterable[int], columns: Iterable[int], sample_counts: int | Sequence[int] = 1
    ) -> None:
        """Fetch `columns` for `rows`, until each column has its number of samples."""
        indices = np.fromiter(columns, np.intp)
        questions = [self.questions[column] for column in indices.tolist()]
        target_counts = np.broadcast_to(sample_counts, indices.shape).tolist()
        cells_by_state: dict[bytes, list[Cell]] = {}  # Most rows lack the same cells.
        cells_by_row = {}
        for row in rows:
            current_counts = self.sample_counts[indices, row]
            if (state := current_counts.tobytes()) not in cells_by_state:
                spans = zip(questions, current_counts.tolist(), target_counts, strict=True)
                cells_by_state[state] = [Cell(text, index) for text, start, end in spans for index in range(start, end)]
            if cells_by_state[state]:
                cells_by_row[row] = cells_by_state[state]
        cache.fetch([(self.transcripts[row], cells) for row, cells in cells_by_row.items()])
        for row, cells in cells_by_row.items():
            self.load_row(cache, row, cells)

    def load_row(self, cache: ResponseCache, row: int, cells: Iterable[Cell]) -> None:
        for cell, response in cache.load_responses(self.transcripts[row], cells):
            self.add_response(row, self.columns[cell.question], cell.sample_index, response)

    def add_response(self, row: int, column: int, sample_index: int, response: Reading) -> None:
        self.sample_counts[column, row] = max(sample_index + 1, self.sample_counts.item(column, row))
        self._feature_cache.pop(column, None)
        self._answer_masks.pop(column, None)
        self._background = None
        reason: str | None = response.missing
        if reason is None and self.output_mode == "probabilities":
            top_logprobs = response.top_logprobs
            reason = None if top_logprobs else "no_probabilities"
            self._ensure_depth(len(top_logprobs))
            token_codes = self._token_codes[column]
            self._codes[column, row, : len(top_logprobs)] = [
                token_codes.get(token) or self._encode_token(column, token) for token, _ in top_logprobs
            ]
            self._logprobs[column, row, : len(top_logprobs)] = [logprob for _, logprob in top_logprobs]
        elif reason is None:
            answer = normalise(response.reply or "", self.questions[column])
            if isinstance(answer, NoAnswer):
                reason = MISSING_REASONS[answer]
            else:
                self._ensure_depth(sample_index + 1)
                self._codes[column, row, sample_index] = self._encode_answer(column, answer, response.reply or "")
        if reason is not None:
            self._missing_counts[row][reason] += 1
            if response.detail:
                self.error_messages.setdefault(reason, response.detail)

    def count_missing(self, rows: Iterable[int] | None = None) -> Counter[str]:
        """Return the missing responses of `rows`, or of all rows, by reason."""
        counts = Counter[str]()
        for row in self._missing_counts if rows is None else rows:
            counts.update(self._missing_counts.get(row))
        return counts

    def get_answers(self, column: int) -> list[str]:
        return list(self._answer_codes[column])

    def get_replies(self, column: int) -> list[str]:
        """Return the shortest raw reply for each answer."""
        return self._replies[column]

    def count_answers(self, column: int, sample_count: int | None = None) -> FloatArray:
        """Return [transcripts, answers]: counts in the first `sample_count` samples, or probabilities.

        A row of zeros was not requested, or has no answer.
        """
        is_sampled = self.output_mode == "sample"
        codes = self._codes[column, :, : sample_count if is_sampled else None]
        width = len(self._answer_codes[column]) + 1
        flat_indices = codes + width * np.arange(len(codes))[:, None]
        weights = None if is_sampled else np.exp(self._logprobs[column], dtype=float).ravel()
        totals = np.bincount(flat_indices.ravel(), weights, len(codes) * width)
        return totals.reshape(-1, width)[:, 1:].astype(float)

    def select_answers(self, column: int, counts: FloatArray, max_count: int) -> IntArray:
        """Return the most common answers in `counts`, which are rows of `count_answers`."""
        totals = counts.sum(axis=0) * (self._get_answer_mask(column) if self.is_conditional else 1)
        return np.argsort(-totals, kind="stable")[: min(max_count, np.count_nonzero(totals))]

    def compute_min_answer_mass(self, counts: FloatArray) -> float | None:
        """Return the `min_answer_mass` of features whose probabilities are `counts`, or None if they are raw."""
        if not (self.is_conditional and counts.size):
            return None
        masses = counts.sum(axis=1)
        return _MIN_RELATIVE_MASS * float(np.quantile(masses[masses > 0], _TYPICAL_MASS_QUANTILE))

    def compute_answer_masses(self) -> FloatArray:
        """Return each row's mean probability of starting with an answer. It is 1 for samples."""
        totals, counts = np.zeros((2, len(self.transcripts)))
        for column in self._list_background_columns() if self.output_mode == "probabilities" else ():
            probabilities = self.count_answers(column)
            totals += probabilities @ ~self._get_answer_mask(column)
            counts += probabilities.any(axis=1)
        return np.asarray(1 - totals / np.maximum(counts, 1))

    def get_features(
        self, column: int, answers: IntArray, sample_count: int | None = None, min_answer_mass: float | None = None
    ) -> FloatArray:
        """Return [transcripts, `answers`]: fractions of the samples, or log-probabilities. NaN is a missing response.

        The index -1 stands for an answer that this matrix has not seen. With `min_answer_mass`, probabilities are
        conditional on one of `answers` being given, and a response in which they total less than that is missing.
        """
        counts = self.count_answers(column, sample_count)
        totals = counts.sum(axis=1, keepdims=True)
        selected = np.concatenate([counts, np.zeros_like(totals)], axis=1)[:, answers]
        if self.output_mode == "sample":
            return np.asarray(selected / np.where(totals, totals, np.nan))
        # An unlisted token is censored, and is imputed as half of the lowest listed probability.
        min_logprobs = np.min(self._logprobs[column], axis=1, keepdims=True, initial=0.0).astype(float)
        logprobs: FloatArray = np.log(np.maximum(selected, np.exp(min_logprobs - math.log(2))))
        if min_answer_mass is None:
            return np.where(totals > 0, logprobs, np.nan)
        masses = selected.sum(axis=1, keepdims=True)
        return np.minimum(logprobs - np.log(np.where(masses >= min_answer_mass, masses, np.nan)), 0)

    def get_first_sample_features(self, column: int) -> tuple[IntArray, FloatArray]:
        """Return the answers that a rule may use, and their features in the first sample."""
        if self.output_mode == "sample":
            answers = np.arange(len(self._answer_codes[column]))
            return answers, self.get_features(column, answers, 1)
        if column not in self._feature_cache:
            counts = self.count_answers(column)
            answers = self.select_answers(column, counts, MAX_FIRST_TOKENS)
            features = self.get_features(column, answers, None, self.compute_min_answer_mass(counts[:, answers]))
            # Rounding error follows the answer mass, and a threshold would find it.
            features = np.where(is_constant(features) & ~np.isnan(features), np.fmax.reduce(features), features)
            self._feature_cache[column] = answers, features
        return self._feature_cache[column]

    def _get_answer_mask(self, column: int) -> BoolArray:
        if column not in self._answer_masks:
            if self._background is None:
                columns = self._list_background_columns()
                self._background = compute_background([self._compute_mean_probabilities(index) for index in columns])
            tokens = find_answer_tokens(self._compute_mean_probabilities(column), self._background)
            self._answer_masks[column] = np.array([answer in tokens for answer in self._answer_codes[column]], bool)
        return self._answer_masks[column]

    def _list_background_columns(self) -> list[int]:
        row_counts = np.count_nonzero(self.sample_counts, axis=1)
        columns = np.argsort(-row_counts, kind="stable")[:_BACKGROUND_QUESTION_COUNT]
        return [column for column in columns.tolist() if self._answer_codes[column]]

    def _compute_mean_probabilities(self, column: int) -> dict[str, float]:
        counts = self.count_answers(column)
        means = counts.sum(axis=0) / max(1, int(counts.any(axis=1).sum()))
        return dict(zip(self._answer_codes[column], means.tolist(), strict=True))

    def _encode_token(self, column: int, token: str) -> int:
        code = self._token_codes[column][token] = self._encode_answer(column, normalise_opening(token), token)
        return code

    def _encode_answer(self, column: int, answer: str, reply: str) -> int:
        codes, replies = self._answer_codes[column], self._replies[column]
        code = codes.setdefault(answer, len(codes) + 1)
        if code > len(replies):
            replies.append(reply)
        elif len(reply) < len(replies[code - 1]):
            replies[code - 1] = reply
        return code

    def _ensure_depth(self, depth: int) -> None:
        if depth > self._codes.shape[2]:
            padding = (0, 0), (0, 0), (0, depth - self._codes.shape[2])
            self._codes = np.pad(self._codes, padding)
            self._logprobs = np.pad(self._logprobs, padding)
