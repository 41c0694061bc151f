"""From the responses of `ask` to each source's answer rates."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from spurious.answers.first_token import normalise_opening
from spurious.answers.parsing import NoAnswer, normalise
from spurious.inference.cache import QueryBatch, ResponseCache
from spurious.inference.matrix import MISSING_REASONS
from spurious.models.protocol import Cell, OutputMode, Reading
from spurious.scoring.ask_result import MAX_ANSWERS_SHOWN, AnswerRate, Reply, SourceAnswers, rank_answers
from spurious.stats.intervals import Interval, estimate_bounded_mean, estimate_probability_mean
from spurious.transcripts.transcript import Transcript

NO_CONTEXT = "no context"


def load_replies(cache: ResponseCache, queries: QueryBatch) -> list[Reply]:
    return [
        _parse_reply(transcript, cell, response, cache.identity.read)
        for transcript, cells in queries
        for cell, response in cache.load_responses(transcript, cells)
    ]


def summarize_replies(
    questions: Sequence[str], replies_by_source: Sequence[Sequence[Reply]], output_mode: OutputMode
) -> list[SourceAnswers]:
    """Return a summary for each question and source. It lists the source's answers, and the most common overall."""
    indexed = [defaultdict[str, list[Reply]](list) for _ in replies_by_source]
    for by_question, replies in zip(indexed, replies_by_source, strict=True):
        for reply in replies:
            by_question[reply.question].append(reply)
    return [
        summary
        for question in questions
        for summary in _summarize_question([by_question[question] for by_question in indexed], output_mode)
    ]


def _parse_reply(transcript: Transcript, cell: Cell, response: Reading, output_mode: OutputMode) -> Reply:
    missing: str | None = response.missing
    answer, probabilities = None, defaultdict[str, float](float)
    if missing is None and output_mode == "probabilities":
        for token, logprob in response.top_logprobs:
            probabilities[normalise_opening(token)] += math.exp(logprob)
        answer = max(probabilities, key=probabilities.__getitem__, default=None)
        missing = None if probabilities else "no_probabilities"
    elif missing is None:
        parsed = normalise(response.reply or "", cell.question)
        answer, missing = (None, MISSING_REASONS[parsed]) if isinstance(parsed, NoAnswer) else (parsed, None)
    return Reply(
        id=transcript.id,
        source=transcript.source,
        label=transcript.label,
        # Samples after one transcript are correlated, and those with no context are independent.
        group=transcript.group or str(cell.sample_index),
        question=cell.question,
        sample=cell.sample_index,
        reply=response.reply,
        answer=answer,
        missing=missing,
        error=response.detail or None,
        probabilities=dict(probabilities) or None,
        fields=dict(transcript.fields),
    )


def _summarize_question(sources: Sequence[Sequence[Reply]], output_mode: OutputMode) -> Iterator[SourceAnswers]:
    answered = [[reply for reply in replies if reply.answer is not None] for replies in sources]
    columns = list(map(_collect_answer_columns, answered))
    common_answers = rank_answers(
        (answer, sum(column.values()) / len(replies))
        for replies, by_answer in zip(answered, columns, strict=True)
        for answer, column in by_answer.items()
    )[:MAX_ANSWERS_SHOWN]
    for replies, usable, by_answer in zip(sources, answered, columns, strict=True):
        groups = np.unique([reply.group for reply in usable], return_inverse=True)[1]
        rates = []
        for answer in dict.fromkeys([*common_answers, *by_answer]) if usable else ():
            values, column = np.zeros(len(usable)), by_answer.get(answer, {})
            values[list(column)] = list(column.values())
            if output_mode == "sample":
                rate = estimate_bounded_mean(values, groups)
            elif replies[0].source == NO_CONTEXT:  # One prompt's probability has no sampling error.
                rate = Interval(*[float(values[0])] * 3)
            else:
                rate = estimate_probability_mean(values, groups)
            rates.append(AnswerRate(answer, rate.value, rate.low, rate.high))
        first = replies[0]
        yield SourceAnswers(
            question=first.question,
            name=first.source,
            label=first.label,
            transcripts=0 if first.source == NO_CONTEXT else sum(reply.sample == 0 for reply in replies),
            replies=len(replies),
            missing=dict(Counter(reply.missing for reply in replies if reply.missing)),
            answers=sorted(rates, key=lambda entry: (-entry.rate, entry.answer)),
        )


def _collect_answer_columns(replies: Sequence[Reply]) -> Mapping[str, Mapping[int, float]]:
    """Return a sparse column for each answer: its probability by reply index, which is 1 for a sample."""
    columns = defaultdict[str, dict[int, float]](dict)
    for index, reply in enumerate(replies):
        for answer, probability in (reply.probabilities or {str(reply.answer): 1.0}).items():
            columns[answer][index] = probability
    return columns
