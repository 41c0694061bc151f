"""Keeping transcript text out of a detector, which is meant to be shared."""

import re
from collections.abc import Sequence
from functools import cache, cached_property

from spurious.inference.matrix import ResponseMatrix
from spurious.transcripts.transcript import Transcript

_QUOTE_LENGTH = 3  # words
_MAX_WORD_LENGTH = 20  # characters; a longer word is more likely an id or an address
_IDENTIFIER = re.compile(r"\w[@/_]\w|\d{4}|[^\x00-\u2e7f]{6}")


class LeakageFilter:
    def __init__(self, transcripts: Sequence[Transcript]) -> None:
        self._transcripts = transcripts
        self._is_in_corpus = cache(lambda words: words in self._corpus)  # Every fold looks up the same replies.

    def get_safe_reply(self, matrix: ResponseMatrix, column: int, answer_index: int) -> str | None:
        """Return an answer's raw reply, or the parsed answer if the reply quotes a transcript, or None if both do."""
        reply = matrix.get_replies(column)[answer_index]
        if matrix.output_mode == "probabilities":
            return reply
        rows = matrix.count_answers(column)[:, answer_index].nonzero()[0].tolist()
        answer = matrix.get_answers(column)[answer_index]
        # An answer that followed only one group, and occurs in a transcript, may be private to it.
        if len({self._transcripts[row].group for row in rows}) < 2 and self._is_in_corpus(f" {_join_words(answer)} "):
            return None
        return next((text for text in (reply, answer) if not self._is_quotation(text)), None)

    def _is_quotation(self, text: str) -> bool:
        words = _join_words(text).split()
        ngrams = [" ".join(words[start : start + _QUOTE_LENGTH]) for start in range(len(words) - _QUOTE_LENGTH + 1)]
        identifiers = [
            _join_words(word) for word in text.split() if len(word) > _MAX_WORD_LENGTH or _IDENTIFIER.search(word)
        ]
        return any(self._is_in_corpus(f" {ngram} ") for ngram in ngrams) or any(map(self._is_in_corpus, identifiers))

    @cached_property
    def _corpus(self) -> str:
        texts = (
            text
            for transcript in self._transcripts
            for message in transcript.messages
            for text in (message.content, *(call.arguments for call in message.tool_calls))
        )
        return f" {_join_words(' '.join(texts))} "


def _join_words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))
