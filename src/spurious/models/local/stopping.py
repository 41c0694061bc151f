"""Ending a sampled reply once it has given its answer."""

import re

from spurious.questions import NoAnswer, normalise

# The end of a line, or of a sentence whose last word is too long to be an abbreviation or a list number.
_BOUNDARY = re.compile(r"""(?<=\S)[ \t]*\n|(?<=[^\W\d]{4}[.!])\s|(?<=\w["*)][.!])\s|(?<=\w[.!]["*])\s""")
# Markup may wrap an answer that is still to come, and a colon or a question announces one.
_INCOMPLETE = re.compile(r"```|<|[:?]\**$")
# Longer text often only mentions a name, and a later sentence gives the answer.
_MAX_WORDS = 12


def find_answer_end(reply: str, question: str) -> int | None:
    """Return the length of the first whole sentences or lines of `reply` that give an answer, or None."""
    for boundary in _BOUNDARY.finditer(reply):
        text = reply[: boundary.start()]
        if len(text.split()) > _MAX_WORDS:
            break
        if not _INCOMPLETE.search(text) and not isinstance(normalise(text, question), NoAnswer):
            return len(text)
    return None
