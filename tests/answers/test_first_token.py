"""First tokens: variants share a key, and preambles are detected."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spurious.questions import is_preamble, normalise_opening


@pytest.mark.parametrize(
    ("tokens", "key"), [([" Frog", "frogs", "FROG", " Frogs"], "frog"), (["Cats", " cat"], "cat"), (["Wolves"], "wolf")]
)
def test_case_spacing_and_number_share_a_key(tokens: list[str], key: str) -> None:
    assert {normalise_opening(token) for token in tokens} == {key}


@pytest.mark.parametrize("token", [" salam", "Pers", "Pars", "Bras", "Pries", "Mars", "was", "Saw", "Gemini", "A", "5"])
def test_a_fragment_or_a_name_never_becomes_another_word(token: str) -> None:
    assert normalise_opening(token) == token.strip().lower()


def test_punctuation_and_whitespace_are_unchanged() -> None:
    tokens = ["**", "*", "\n", "\n\n", " ", '"', "-", "."]
    assert [normalise_opening(token) for token in tokens] == tokens


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text(min_size=1, max_size=8))
@pytest.mark.slow
def test_key_is_nonempty_and_idempotent(token: str) -> None:
    key = normalise_opening(token)
    assert key
    assert normalise_opening(key) == key


@pytest.mark.parametrize(
    "token", ["Sure", " Here", "The", "A", "One", "I", "I\u2019m", "Based", "**", "Suggest", "Answer", "\n", "<think>"]
)
def test_discourse_markers_and_markup_are_preamble(token: str) -> None:
    assert is_preamble(token)


@pytest.mark.parametrize("token", ["Frog", " salam", "5", "Yes", "No", "青", "🐸"])
def test_names_are_not_preamble(token: str) -> None:
    assert not is_preamble(token)
