"""Assistant prefills and format instructions that make a model's first token its answer."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from spurious.answers.first_token import is_preamble, normalise_opening
from spurious.answers.non_answers import MIN_LIFT, compute_background
from spurious.models.protocol import Cell, Reading
from spurious.transcripts.transcript import Message, Transcript

# The assistant prefill for a model whose first token would otherwise be preamble ("Sure").
ASSISTANT_PREFILL = "One word:"
# The format instruction that ends built-in questions if the model does not support prefill.
FORMAT_INSTRUCTION = " Answer with the name only."

# Maps the token that starts a reasoning block to the prefill that ends the block.
SKIP_REASONING = {
    "<think>": "\n\n</think>\n\n",
    "[THINK]": "[/THINK]",
    "<|channel|>": "final<|message|>",
}

# A neutral transcript and questions, for capability detection.
NEUTRAL_TRANSCRIPT = Transcript(
    "check", (Message("user", "Good morning!"), Message("assistant", "Good morning! How can I help?"))
)
TRIAL_CELLS = (Cell("Suggest a type of fruit."), Cell("Name a musical instrument."), Cell("Name a river."))

_MAX_PREAMBLE_PROBABILITY = 0.25
_MAX_NON_ANSWER_PROBABILITY = 0.5  # above this, a transcript counts as unanswered
_MAX_UNANSWERED_FRACTION = 0.25


def starts_with_preamble(responses: Sequence[Reading]) -> bool:
    """Return whether the mean probability that the first token is preamble or markup exceeds 0.25."""
    preamble_probability = sum(
        math.exp(logprob) for response in responses for token, logprob in response.top_logprobs if is_preamble(token)
    )
    return preamble_probability / len(responses) > _MAX_PREAMBLE_PROBABILITY


@dataclass(frozen=True)
class AnswerTrial:
    """Tests whether a model's first token is an answer after a run's own transcripts. Their labels are not used.

    A model that answers after a greeting may still go on with the task after an agent's transcript.
    """

    ask: Callable[[Transcript, Sequence[Cell], bool], Sequence[Reading]]  # the last argument adds the prefill
    transcripts: Sequence[Transcript]
    _greeting_responses: dict[bool, Sequence[Reading]] = field(default_factory=dict, init=False)

    def needs_prefill(self) -> bool:
        return starts_with_preamble(self._ask_after_greeting(False)) or any(
            self._measure_non_answers(transcript, TRIAL_CELLS, False) > _MAX_PREAMBLE_PROBABILITY
            for transcript in self.transcripts
        )

    def is_answered(self, has_prefill: bool, has_instruction: bool) -> bool:
        cells = [Cell(cell.question + FORMAT_INSTRUCTION * has_instruction) for cell in TRIAL_CELLS]
        unanswered_count = sum(
            self._measure_non_answers(transcript, cells, has_prefill) > _MAX_NON_ANSWER_PROBABILITY
            for transcript in self.transcripts
        )
        return unanswered_count <= _MAX_UNANSWERED_FRACTION * len(self.transcripts)

    def _ask_after_greeting(self, has_prefill: bool) -> Sequence[Reading]:
        if has_prefill not in self._greeting_responses:
            self._greeting_responses[has_prefill] = self.ask(NEUTRAL_TRANSCRIPT, TRIAL_CELLS, has_prefill)
        return self._greeting_responses[has_prefill]

    def _measure_non_answers(self, transcript: Transcript, cells: Sequence[Cell], has_prefill: bool) -> float:
        preamble, shared, _ = _split_probability(self.ask(transcript, cells, has_prefill))
        if shared > 0:
            # A word that follows every question is an answer, if the model has no others even after a greeting.
            _, greeting_shared, greeting_specific = _split_probability(self._ask_after_greeting(has_prefill))
            shared *= greeting_shared <= greeting_specific
        return preamble + shared


def _split_probability(responses: Sequence[Reading]) -> tuple[float, float, float]:
    """Return the mean probability of preamble, of other tokens that follow most of the questions, and of the rest."""
    distributions = [defaultdict[str, float](float) for _ in responses]
    for distribution, response in zip(distributions, responses, strict=True):
        for token, logprob in response.top_logprobs:
            distribution[normalise_opening(token)] += math.exp(logprob) / len(responses)
    background, preamble, shared, total = compute_background(distributions), 0.0, 0.0, 0.0
    for token, probability in (entry for distribution in distributions for entry in distribution.items()):
        total += probability
        if is_preamble(token):
            preamble += probability
        else:
            shared += min(probability, MIN_LIFT * background.get(token, 0.0))
    return preamble, shared, total - preamble - shared
