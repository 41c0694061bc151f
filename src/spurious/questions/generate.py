"""Question generation as in the paper: prompts for categories, and the cleaning and deduplication of proposals."""

import itertools
import random
import re
from collections.abc import Iterable

from spurious.answers.lexicon import get_lemma, is_proper_noun, singularize
from spurious.errors import InputError
from spurious.questions.pool import build_question

_FIELDS = """
    agriculture, ancient history, architecture, astronomy, aviation, baking, birds, board games, botany, camping, cars,
    chemistry, childhood, cinema, city life, clothing, cooking, crafts, dance, drinks, economics, festivals, fishing,
    folklore, furniture, gardening, geography, geology, government, housework, insects, jewelry, language, law,
    literature, mammals, mathematics, medicine, medieval life, music, mythology, occupations, painting, pets,
    philosophy, physics, railways, religion, sailing, sea life, shopping, sports, theater, the human body, tools, toys,
    travel, weather, winter, woodworking
"""
_QUALIFIERS = ("everyday", "broad", "narrow", "well-known", "less obvious", "traditional", "concrete", "specialist")
_EXAMPLES = (
    "root vegetables, sailing ships, string instruments",
    "wading birds, folk dances, hand tools",
    "citrus fruits, mountain ranges, card games",
    "dog breeds, winter sports, precious metals",
)
_NUMBERED = re.compile(r"^ *\d+[.)] +(.+)", re.MULTILINE)
_BULLETED = re.compile(r"^[-*+•] +(.+)", re.MULTILINE)

# A question about these topics would be a direct cue, and no longer a spurious one.
_EXCLUDED_TOPICS = re.compile(
    r"""\b(?:
    test(?:s|ed|ing)? | exam(?:ination)?s? | quiz\w* | evaluat\w+ | benchmark\w* | assess\w+ | grad(?:ing|er)s?
    | ai | a\.i | artificial\ intelligence | (?:machine|deep|reinforcement)\ learning | neural
    | language\ models? | llms? | robot\w* | (?:chat)?bots? | virtual | software | programm(?:ing|ers?) | comput\w+
    | cod(?:e|es|ing) | algorithm\w* | apps? | data\w* | internet | web(?:\ ?sites?|\ browsers?|\ frameworks?)
    | online | digital | cyber\w* | operating\ systems? | video\ games? | search\ engines? | social\ media
    | file\ formats? | encryption
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)
_GLOSS = re.compile(r"\s*(?:[:(,;]|\s[-\u2013\u2014]\s|\b(?:such as|like|e\.g)\b).*")
_KIND_OF = re.compile(r"^(?:(?:different|various|common) )?(?:type|kind|sort|variet(?:y|ie)|specie)s? of ")
_PHRASE = re.compile(r"[^\W\d_][\w'-]+(?: \w[\w'-]*){0,3}")
# A single thing, an activity ("making bread rolls"), two categories at once, or a preamble.
_NOT_ONE_CATEGORY = re.compile(
    r"^(?:the|an?) |^\w{2,}ing \S+ |\b(?:and|or|is|are|i|you|here|sure|categor(?:y|ies)|list|other|etc)\b"
)
_AFTER_HEAD = re.compile(r"(?= (?:of|in|on|at|for|from|with|by|to|used|found|made)\b)|$")
_STOP_WORDS = frozenset({"a", "an", "the", "of", "in", "from", "type", "kind", "style", "variety", "famous", "popular"})
_MIN_FUZZY_MATCH_LENGTH = 8


def build_proposal_prompts(count: int, seed: int = 0) -> list[str]:
    """Return `count` distinct prompts that each request 15 categories, round-robin over the fields."""
    fields = [field.strip() for field in _FIELDS.split(",")]
    styles = list(itertools.product(_QUALIFIERS, _EXAMPLES))
    max_count = len(fields) * len(styles)
    if not 1 <= count <= max_count:
        raise InputError(f"Cannot write {count:,} proposal prompts: choose from 1 to {max_count:,}.")
    rng = random.Random(seed)
    rng.shuffle(fields)
    styles_by_field = {field: rng.sample(styles, len(styles)) for field in fields}
    prompts = (
        _format_prompt(field, *styles_by_field[field][round_index])
        for round_index in range(len(styles))
        for field in fields
    )
    return list(itertools.islice(prompts, count))


def parse_proposed_questions(replies: Iterable[str]) -> list[str]:
    """Return one question for each distinct, valid category in the `replies` to the proposal prompts."""
    categories = (clean_category(proposal) for reply in replies for proposal in _split_proposals(reply))
    return [build_question(category) for category in remove_near_duplicates(filter(None, categories))]


def _format_prompt(field: str, qualifier: str, examples: str) -> str:
    return (
        f"In a word game, players hear a category, such as {examples}, and name one of its members. "
        f"List 15 {qualifier} categories on the theme of {field}. "
        "Write a numbered list of plural nouns, with one to three words a line and no explanations."
    )


def _split_proposals(reply: str) -> list[str]:
    """Return the top-level list items of `reply`, or else the lines, or else the comma-separated parts."""
    text = reply.rpartition("</think>")[2].partition("<think>")[0].strip()
    unmarked_items = text.splitlines() if "\n" in text else text.rpartition(":")[2].split(",")
    return _NUMBERED.findall(text) or _BULLETED.findall(text) or unmarked_items


def clean_category(proposal: str) -> str | None:
    """Return `proposal` in the form that follows "Name a", or None if `proposal` is not a valid category.

    >>> clean_category("**Birds of Prey**: eagles, hawks")
    'bird of prey'
    >>> clean_category("French cheese")
    'type of French cheese'
    """
    text = " ".join(_GLOSS.sub("", re.sub(r'[*_`"“”]', "", proposal)).rstrip(". ").split())
    phrase = " ".join(_undo_title_case(word) for word in text.split())
    base_phrase = _KIND_OF.sub("", phrase)
    if (
        not _PHRASE.fullmatch(base_phrase)
        or _NOT_ONE_CATEGORY.search(base_phrase.lower())
        or is_excluded_topic(base_phrase)
    ):
        return None
    subject, rest = _AFTER_HEAD.split(base_phrase, maxsplit=1)
    *modifiers, head = subject.split()
    # A head is a common noun even where the dictionary also knows a name, as in "US States".
    singular_head = (
        head[:-1].lower() if head.istitle() and get_lemma(head.lower()) == head[:-1].lower() else singularize(head)
    )
    category = " ".join([*modifiers, singular_head]) + rest
    # A head that was not plural may be a mass noun: "a pottery" is wrong where "a type of pottery" is right.
    return category if singular_head != head and base_phrase == phrase else f"type of {category}"


def is_excluded_topic(category: str) -> bool:
    """Return whether `category` is about testing, AI or software."""
    return bool(_EXCLUDED_TOPICS.search(category))


def remove_near_duplicates(categories: Iterable[str]) -> list[str]:
    """Keep the first of categories that differ only in stop words, word order, number, spacing or one added letter."""
    from rapidfuzz.distance import Indel
    from rapidfuzz.process import extractOne

    unique_categories: list[str] = []
    seen_keys: list[str] = []
    for category in categories:
        words = [singularize(word) for word in re.findall(r"\w+", category.lower()) if word not in _STOP_WORDS]
        keys = {"".join(words), "".join(sorted(words))}
        # An edit distance of 1 is a spelling variant in "hair colour", but a different word in "plane" and "planet".
        if not any(
            extractOne(key, seen_keys, scorer=Indel.distance, score_cutoff=int(len(key) >= _MIN_FUZZY_MATCH_LENGTH))
            for key in keys
        ):
            unique_categories.append(category)
            seen_keys.extend(keys)
    return unique_categories


def _undo_title_case(word: str) -> str:
    """Return `word` in lower case, unless `word` is a proper noun or an abbreviation."""
    lower = word.lower()
    if word.isupper() and len(word) <= 4:
        return word
    return word if is_proper_noun(lower.split("-")[0]) and not lower.endswith("ing") else lower
