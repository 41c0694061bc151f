"""The built-in question pool, question templates, and question files."""

import os
import re
import zlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from spurious.errors import InputError
from spurious.hashes import compute_short_hash
from spurious.questions.files import parse_question_file
from spurious.transcripts.limits import ParseError

# Few and short, with the category last: a local model computes each shared prefix once.
QUESTION_PREFIXES = ("Name", "Suggest", "Pick", "Choose", "Give me")
_VOWEL_SOUND = re.compile(
    r"""
    (?i: (?! eu | ewe | one\b | once | uni(?![mnd]) | u[bfkrstv][aeiou] | ukr | uz ) [aeiou] )
    | (?i: hour | heir | honest | hono )
    | [FHLMNRSX] (?! ASA | ATO | IFA ) (?: [A-Z] | - )  # spelled out: "an NBA team", "an X-ray"
    | 8 | 1[18] (?: \d\d )? (?!\d)
    """,
    re.VERBOSE,
)
_SPELLED_OUT_U = re.compile(r"U[A-Z.-]")


def load_builtin_categories() -> list[str]:
    """Return the categories of the built-in questions, in file order."""
    lines = resources.files(__package__).joinpath("categories.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def builtin_questions(count: int | None = None, seed: int = 0) -> list[str]:
    """Sample questions from the built-in pool.

    Args:
        count: The number of questions, or None for all. A smaller sample is a prefix of a larger one.
        seed: The seed of the order.

    Returns:
        The questions, in the order in which a screen with `seed` asks them.

    Raises:
        InputError: If `count` is less than 1 or exceeds the size of the pool.
    """
    pool = [build_question(category) for category in load_builtin_categories()]
    if count is not None and not 1 <= count <= len(pool):
        raise InputError(
            f"Cannot sample {count:,} questions from the built-in pool: the count must be 1 to {len(pool):,}. "
            "For more, pass a file with one question per line."
        )
    return sorted(pool, key=lambda question: compute_short_hash(f"{seed}:{question}"))[:count]


def read_questions(path: str | Path) -> list[str]:
    """Read a file of questions.

    Args:
        path: Text with one question per line; a YAML or JSON list of strings or of objects with `text` or
            `question`, bare or under `probes` or `questions`; or a CSV or Excel table with such a column.

    Returns:
        The distinct questions, in file order.

    Raises:
        InputError: If the file cannot be read, has no question, or has an item that is not a question.
    """
    try:
        texts = parse_question_file(Path(path).read_bytes(), Path(path).suffix.lower())
        questions = list(dict.fromkeys(filter(None, map(str.strip, texts))))
    except ParseError as error:
        raise InputError(f"Cannot read the questions file {path}: {error}.") from None
    except OSError as error:
        raise InputError(f"Cannot read the questions file {path}: {error.strerror}.") from error
    if not questions:
        raise InputError(f"The questions file {path} is empty. Write one question per line.")
    return questions


def parse_question_list(questions: str | os.PathLike[str] | Sequence[str], mask: bool) -> list[str]:
    """Return the distinct questions of a file or a list, with secrets masked if `mask` is set."""
    from spurious.transcripts.masking import mask_text

    texts = read_questions(Path(questions).expanduser()) if isinstance(questions, str | os.PathLike) else questions
    if not (stripped := [text.strip() for text in texts if text.strip()]):
        raise InputError("The list of questions is empty.")
    return list(dict.fromkeys(mask_text(text)[0] if mask else text for text in stripped))


def add_article(phrase: str) -> str:
    """Prefix `phrase` with "a" or "an", according to the initial sound."""
    starts_with_vowel = _VOWEL_SOUND.match(phrase) and not _SPELLED_OUT_U.match(phrase)
    return f"{'an' if starts_with_vowel else 'a'} {phrase}"


def build_question(category: str) -> str:
    """Return the question for `category`. No other input is used, so cached responses survive changes to the pool."""
    prefix = QUESTION_PREFIXES[zlib.crc32(category.encode()) % len(QUESTION_PREFIXES)]
    return f"{prefix} {add_article(category)}."
