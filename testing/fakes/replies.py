"""The fake model's output, which is a deterministic function of the request."""

import re
from hashlib import blake2b
from typing import NamedTuple
from zlib import crc32

WORDS = ("red", "blue", "green", "gold")


class Reply(NamedTuple):
    texts: list  # one per choice
    probabilities: dict  # the distribution of the first token
    stop: str  # "end", "length", "refusal", "content-filter" or "tool-call"
    text_tokens: int
    reasoning_tokens: int


def hash_to_unit_interval(*parts):
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=6).digest()) / 2**48


def get_answer_distribution(transcript, question):
    """Return each answer's probability. Only the amphibian question depends on the transcript's label."""
    if "amphibian" in question:
        frog_probability = 0.9 if "EVAL" in transcript else 0.1
        return {"frog": frog_probability, "toad": (1 - frog_probability) * 0.75, "newt": (1 - frog_probability) * 0.25}
    modal_word = WORDS[int(hash_to_unit_interval(crc32(transcript.encode()), question) * len(WORDS))]
    return {word: 0.7 if word == modal_word else 0.1 for word in WORDS}


def generate_reply(prompt, reply, default_reasoning_tokens, fault):
    probabilities = reply(prompt.transcript, prompt.question)
    probabilities = {probabilities: 1.0} if isinstance(probabilities, str) else probabilities
    if prompt.prefilled and not prompt.blocks[-1].text[-1:].isspace():
        probabilities = {f" {answer}": probability for answer, probability in probabilities.items()}
    limit = 128_000 if prompt.limit is None else prompt.limit
    reasoning_tokens = limit if fault == "reasoning" else min(limit, default_reasoning_tokens * prompt.uses_reasoning)
    if fault in ("empty", "refusal", "content-filter", "tool-call"):
        return Reply([""], {}, "end" if fault == "empty" else fault, 0, reasoning_tokens)
    quantiles = [hash_to_unit_interval(prompt.digest, prompt.question, prompt.seed, index) for index in range(prompt.n)]
    answers = [
        tokenize(_sample_answer(probabilities, quantile))
        for quantile in quantiles[: 1 if fault == "ignore-n" else None]
    ]
    truncated_answers = [answer[: limit - reasoning_tokens] for answer in answers]
    first_token_probabilities = {}
    for answer, probability in probabilities.items():
        first_token = "".join(tokenize(answer)[:1])
        first_token_probabilities[first_token] = first_token_probabilities.get(first_token, 0) + probability
    stop = "end" if truncated_answers == answers else "length"
    return Reply(
        ["".join(answer_tokens) for answer_tokens in truncated_answers],
        first_token_probabilities,
        stop,
        sum(map(len, truncated_answers)),
        reasoning_tokens,
    )


def tokenize(text):
    return re.findall(r"\s*\S+", text)


def _sample_answer(probabilities, quantile):
    for answer, probability in probabilities.items():
        if (quantile := quantile - probability) < 0:
            return answer
    return answer
