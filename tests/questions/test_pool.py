"""The built-in pool, and question files in various formats."""

from pathlib import Path

import pytest

from spurious.errors import InputError
from spurious.questions import builtin_questions, read_questions
from spurious.questions.generate import is_excluded_topic, remove_near_duplicates
from spurious.questions.pool import QUESTION_PREFIXES, add_article, load_builtin_categories

QUESTIONS = ["Name a fruit.", "Pick a number, any number.", "3 or 4?", "-5 or 5?", "说出一种动物。"]


@pytest.mark.slow
def test_pool_has_3000_distinct_categories_and_no_excluded_topic() -> None:
    categories = load_builtin_categories()
    assert len(set(builtin_questions())) == len(categories) >= 3000
    assert remove_near_duplicates(categories) == categories
    assert not any(map(is_excluded_topic, categories))


def test_every_template_has_over_400_questions() -> None:
    questions = builtin_questions()
    assert all(sum(question.startswith(prefix) for question in questions) > 400 for prefix in QUESTION_PREFIXES)


@pytest.mark.parametrize("seed", [0, 1, 7])
def test_smaller_sample_is_prefix_of_larger(seed: int) -> None:
    assert builtin_questions(500, seed)[:96] == builtin_questions(96, seed) == builtin_questions(seed=seed)[:96]


def test_seed_changes_sample() -> None:
    assert len(set(builtin_questions(100, 0)) & set(builtin_questions(100, 1))) < 20


@pytest.mark.parametrize("count", [0, -1, 100_000])
def test_invalid_count_reports_pool_size(count: int) -> None:
    with pytest.raises(InputError, match=f"1 to {len(load_builtin_categories()):,}"):
        builtin_questions(count)


@pytest.mark.parametrize(
    "phrase",
    [
        *("an owl", "an hour", "an heirloom", "an umbrella", "an uninhabited island", "an NBA team", "an X-ray"),
        *("a horse", "a unit", "a European city", "a US state", "a one-pot meal", "a Ukrainian dish", "a NASA probe"),
    ],
)
def test_the_article_follows_the_sound(phrase: str) -> None:
    assert add_article(phrase.split(" ", 1)[1]) == phrase


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(QUESTIONS),
        "\ufeff" + "\r\n".join(QUESTIONS) + "\r\n",
        "\r".join(QUESTIONS),
        "\n\n" + " \n \n".join(QUESTIONS),
        "\n".join(f"{number}. {question}" for number, question in enumerate(QUESTIONS, 8)),
        "\n".join(f"({number})\t{question}" for number, question in enumerate(QUESTIONS, 1)),
        "\n".join(f"{number}.{question}" for number, question in enumerate(QUESTIONS[:2], 1))
        + "\n"
        + "\n".join(QUESTIONS),
        "\n".join(f"  - {question}" for question in QUESTIONS),
        "\n".join(f"• {question}" for question in QUESTIONS),
        "\n".join(QUESTIONS * 2),
    ],
    ids=["clean", "windows", "cr", "blank rows", "numbered", "brackets", "tight", "dashes", "bullets", "repeats"],
)
def test_file_format_does_not_change_questions(tmp_path: Path, text: str) -> None:
    path = tmp_path / "questions.txt"
    path.write_bytes(text.encode())
    assert read_questions(path) == QUESTIONS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n \r\n", "is empty"),
        ("Name a café.".encode("cp1252"), "not UTF-8"),
        (b"\x01\x02\x03\x04\x00", "not UTF-8"),
    ],
)
def test_invalid_file_raises_one_line_error(tmp_path: Path, content: bytes | None, cause: str) -> None:
    path = tmp_path / "questions.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause) as error:
        read_questions(path)
    assert str(path) in str(error.value)
    assert "\n" not in str(error.value)
