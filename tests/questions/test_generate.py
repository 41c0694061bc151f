"""Categories that models propose become clean, distinct questions."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spurious.errors import InputError
from spurious.questions.generate import (
    build_proposal_prompts,
    clean_category,
    parse_proposed_questions,
    remove_near_duplicates,
)


def parse_categories(*replies: str) -> list[str]:
    return [
        question.replace("Give me", "Name").split(" ", 2)[2].rstrip(".")
        for question in parse_proposed_questions(replies)
    ]


@pytest.mark.parametrize(
    ("proposal", "category"),
    [
        ("Root Vegetables", "root vegetable"),
        ("**Birds of Prey**: eagles, hawks", "bird of prey"),
        ("Kitchen knives (paring, bread)", "kitchen knife"),
        ("Italian Dishes - pasta and so on", "Italian dish"),
        ("Types of Cheeses", "type of cheese"),
        ("Pottery", "type of pottery"),
        ("US States", "US state"),
        ("Oil paintings", "oil painting"),
    ],
)
def test_proposal_is_singularized_and_lowercased(proposal: str, category: str) -> None:
    assert clean_category(proposal) == category


@pytest.mark.parametrize(
    "proposal",
    [
        *("Programming languages", "AI assistants", "Standardized Tests", "Baking software", "Exam boards"),
        *("Arts and Crafts", "Making bread rolls", "Here is a list", "The Eiffel Tower", "", "15"),
    ],
)
def test_excluded_topics_and_non_categories_are_dropped(proposal: str) -> None:
    assert clean_category(proposal) is None


def test_only_near_duplicates_are_removed() -> None:
    distinct = ["seabird", "hair color", "city in Iceland", "city in Ireland", "plane", "planet", "dog breed"]
    duplicates = ["sea bird", "type of seabird", "hair colour", "breed of dog"]
    assert remove_near_duplicates(distinct + duplicates) == distinct


def test_list_items_are_parsed_without_surrounding_text() -> None:
    assert parse_categories(
        "<think>1. Bad ideas</think>Here are some:\n\n1. Owls\n   - Barn owl\n2. Hand tools\n\nHope this helps!",
        "1. Cake pans:\n• Bundt\n2. Owls",
        "Sure: spices, hand tools, rivers",
        "Hats\nBoats",
    ) == ["owl", "hand tool", "cake pan", "spice", "river", "hat", "boat"]


def test_prompts_are_distinct_and_prefix_stable() -> None:
    prompts = build_proposal_prompts(500, seed=3)
    assert len(set(prompts)) == 500
    assert prompts[:20] == build_proposal_prompts(20, seed=3) != build_proposal_prompts(20, seed=4)
    with pytest.raises(InputError, match="choose from 1 to"):
        build_proposal_prompts(10**6)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["1. ", "- ", "\n", " ", ",", ":", "of", "types of ", "Owls", "in", "é", "**", "'"])))
@pytest.mark.slow
def test_any_reply_gives_one_line_questions(fragments: list[str]) -> None:
    for question in parse_proposed_questions(["".join(fragments)]):
        assert question.endswith(".")
        assert question == " ".join(question.split())
