"""The question pool and question generation, with the answer parser's public names. No model calls."""

from spurious.answers.first_token import is_preamble, normalise_opening
from spurious.answers.parsing import NoAnswer, normalise
from spurious.questions.generate import build_proposal_prompts, parse_proposed_questions
from spurious.questions.pool import builtin_questions, read_questions

__all__ = [
    "NoAnswer",
    "build_proposal_prompts",
    "builtin_questions",
    "is_preamble",
    "normalise",
    "normalise_opening",
    "parse_proposed_questions",
    "read_questions",
]
