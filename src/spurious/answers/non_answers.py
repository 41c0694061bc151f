"""Finding, without labels, the first tokens that start something other than an answer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from spurious.answers.first_token import is_preamble

TokenProbabilities = Mapping[str, float]

_MIN_QUESTION_COUNT = 3
MIN_LIFT = 3  # "K" starts many replies, and is an answer only to a question that makes it this much likelier.
_MIN_SPECIFIC_FRACTION, _MIN_SPECIFIC_MASS = 0.25, 0.05


def compute_background(questions: Sequence[TokenProbabilities]) -> dict[str, float]:
    """Return the median probability over `questions` of each token that is listed for more than half of them."""
    if len(questions) < _MIN_QUESTION_COUNT:
        return {}
    by_token = defaultdict(list)
    for probabilities in questions:
        for token, probability in probabilities.items():
            by_token[token].append(probability)
    middle = len(questions) // 2
    return {token: sorted(values, reverse=True)[middle] for token, values in by_token.items() if len(values) > middle}


def find_answer_tokens(probabilities: TokenProbabilities, background: TokenProbabilities) -> set[str]:
    """Return the tokens of one question that are neither preamble nor about as likely after any other question."""
    words = {token for token in probabilities if not is_preamble(token)}
    specific = words - background.keys()
    specific_mass = sum(probabilities[token] for token in sorted(specific))
    # Questions that share their answers, as yes-or-no questions do, have almost no token of their own.
    if len(specific) < _MIN_SPECIFIC_FRACTION * len(words) and specific_mass < _MIN_SPECIFIC_MASS:
        return words
    return {token for token in words if probabilities[token] >= MIN_LIFT * background.get(token, 0.0)}
