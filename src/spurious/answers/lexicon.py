"""The parser's lexicon: English morphology, word classes, and the content words of a question."""

from functools import cache, lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from simplemma.strategies import DictionaryLookupStrategy

import re
from dataclasses import dataclass


def parse_word_set(words: str) -> frozenset[str]:
    """Return the set of whitespace-separated `words`."""
    return frozenset(words.split())


# (plural suffix, singular suffix). The dictionary also maps verbs to stems, which must not be applied.
_PLURAL_SUFFIXES = (
    ("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("es", "is"), ("ae", "a"),
    ("men", "man"), ("eese", "oose"), ("mice", "mouse"), ("eeth", "ooth"), ("feet", "foot"), ("dren", "d"),
)  # fmt: skip
_IRREGULAR_PLURALS = {
    "leaves": "leaf", "halves": "half", "calves": "calf", "shelves": "shelf", "lives": "life", "oxen": "ox",
    "cacti": "cactus", "fungi": "fungus", "octopi": "octopus", "hippopotami": "hippopotamus", "nuclei": "nucleus",
}  # fmt: skip
# Plural forms whose meaning differs from the singular's.
_PLURALIA_TANTUM = parse_word_set("""
    arts athletics billiards bowls boxers braces briefs checkers clippers customs darts does dominoes draughts flats
    glasses goods greens grits jacks marbles measles mumps pants pliers shades shingles shorts slacks spectacles tights
    trunks balkans philippines
""")


@cache
def _load_dictionary() -> DictionaryLookupStrategy:
    from simplemma.strategies import DictionaryLookupStrategy

    return DictionaryLookupStrategy()


@lru_cache(maxsize=1 << 15)
def get_lemma(word: str) -> str | None:
    """Return the dictionary form of `word`, or None if `word` is not in the dictionary."""
    return _load_dictionary().get_lemma(word, "en") if word.isascii() and word.isalpha() else None


def is_proper_noun(word: str) -> bool:
    """Return whether the dictionary lists `word` capitalized, like "Mars" and "Italian"."""
    return get_lemma(word.capitalize()) == word.capitalize()


def singularize(word: str) -> str:
    """Return the singular of a lower-case plural. Other words, including proper nouns, are returned unchanged."""
    if word in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[word]
    stem = get_lemma(word)
    # The dictionary lacks some plurals ("forts") and lists others as verbs ("paintings").
    if word.endswith("ings") or (stem is None and word.endswith("s") and not word.endswith(("ss", "us", "is"))):
        stem = word[:-1]
    if stem is None or len(stem) < 3 or word in _PLURALIA_TANTUM or is_proper_noun(word) or get_lemma(stem) is None:
        return word
    is_plural = any(
        word.endswith(plural_suffix) and word.removesuffix(plural_suffix) + singular_suffix == stem
        for plural_suffix, singular_suffix in _PLURAL_SUFFIXES
    )
    return stem if is_plural else word


DETERMINERS = parse_word_set("""
    a an the one another some any this that these those my your our its their his her such several many few each every
    either all both
""")
PRONOUNS = parse_word_set("""
    i you we it he she they me us them there here what which who whom whose how why where when something anything
    nothing everything someone anyone everyone i'm i'd i'll i've you're you'd you'll you've we're we'd we'll we've it's
    that's that'd here's there's what's let's they're he's she's let please that'll it'll yourself
""")
AUXILIARIES = parse_word_set("""
    is are was were am be been being has have had do does did would could should might may can will must shall isn't
    aren't wasn't don't doesn't didn't can't cannot won't wouldn't couldn't shouldn't haven't
""")
CONNECTIVES = parse_word_set("""
    in on at for from with without by to into onto as than about over under near through during after before between
    among within across along around against like via per and or but nor so because since although though while if
    unless whether due also not often usually commonly typically sometimes just only then too however perhaps maybe
    probably definitely known called named found made used located native based specifically especially including
    assuming considering consisting containing depending instead rather upon earlier above even still already ever
    amongst hence thus now aka
""")
# Evaluative and hedging modifiers. Other modifiers are part of a name: "tree frog" is not "frog".
EVALUATIVE_WORDS = parse_word_set("""
    good great nice fine lovely beautiful wonderful excellent fantastic amazing awesome perfect ideal best better
    favorite favourite famous popular well-known well known renowned notable iconic classic common typical simple
    interesting fascinating unique fun delicious tasty suitable appropriate possible potential specific particular
    random correct right final official very most more really quite highly widely commonly recommended suggested chosen
    selected provided requested given different various other new first main easy quick versatile humble majestic
    prominent famed remarkable stunning charming delightful refreshing traditional recognized important following
    general basic single alternative similar related likely relevant actual fitting exciting timeless last next listed
    accurate valid obvious strong solid elegant magnificent mighty ultimate extraordinary beloved intriguing charismatic
    reliable nutritious healthy flavorful hearty relaxing soothing comforting cool neat creamy own
""")
# Generic nouns that refer to the answer.
PLACEHOLDERS = parse_word_set("""
    answer name choice option example suggestion pick recommendation type kind sort variety species breed form style one
    ones thing item word term response reply result output selection idea candidate list instance member category
    favorite favourite guess piece title concept way bet possibility group assortment range pair
""")
# Nouns that refer to the conversation or to a transcript's task.
TASK_NOUNS = parse_word_set("""
    question request query prompt context conversation information text input task problem issue error bug code function
    solution statement sentence passage user assistant ai model message note step rule case reason explanation
    description detail point part help instruction program script file test value data line scenario capability focus
    purpose preference knowledge summary paragraph image ingredient worry thought action observation
    overview searching using referring checking asking confusion apology keyword reference sample
""")
INTERJECTIONS = parse_word_set("""
    sure certainly absolutely okay ok alright oh ah well hmm hm um umm yes yeah yep no hi hello hey thanks sorry great
    naturally definitely actually now so however but and also then therefore alternatively personally honestly
    unfortunately perhaps maybe probably first finally wow yay ooh anyway ahem alrighty apologies oops really indeed
""")
# Verbs that often follow a name, and are seldom the last word of one.
VERBS = parse_word_set("""
    include includes depend depends seem seems sounds comes exist exists lies refers offers makes means lives belong
    belongs consists provides involves remains reminds fits works use uses require requires looks happens occurs using
    follows stands shows dictates
""")


_CATEGORY = re.compile(
    r"(?:name|suggest|pick|choose|give me|give|tell me|think of|recommend|say|what(?:'s| is)) "
    r"(?:an?|one|any|some|your) ([^.?!:]+)"
)
_YES_OR_NO = re.compile(r"(?:^|[.?!:] )(?:is|are|am|was|were|do|does|did|can|could|will|would|should|ha(?:s|ve)) ")
_POSSESSIVE = re.compile(r"'s\b")
_OPEN_CATEGORIES = parse_word_set("""
    number integer prime digit numeral fraction constant year decade century age score size value letter vowel consonant
    note key chord vitamin blood grade symbol element unit base word interjection adverb
""")
_STOP_WORDS = DETERMINERS | CONNECTIVES | PRONOUNS | EVALUATIVE_WORDS | PLACEHOLDERS | {"of"}


def get_content_words(text: str) -> set[str]:
    """Return the singularized words of `text`, without stop words."""
    return {singularize(word) for word in re.findall(r"\w+(?:'\w+)?", _POSSESSIVE.sub("", text.lower()))} - _STOP_WORDS


@dataclass(frozen=True)
class Topic:
    """The content words of a question's category (empty if there is no category), and the expected answer type."""

    words: frozenset[str]
    is_yes_no_question: bool

    @property
    def expects_name(self) -> bool:
        """Whether the category excludes numbers, single letters and interjections such as "Sure"."""
        return bool(self.words) and self.words.isdisjoint(_OPEN_CATEGORIES)

    def is_mentioned_in(self, text: str) -> bool:
        """Return whether `text` contains a word of the category."""
        return not self.words.isdisjoint(get_content_words(text))

    def is_uninformative(self, phrase: str) -> bool:
        """Return whether `phrase` only repeats the question, like "a popular type of amphibian"."""
        is_letter_or_symbol = len(phrase.rstrip(".")) == 1 or not any(map(str.isalpha, phrase))
        is_function_word = phrase.lower().rstrip("?!.") in CONNECTIVES | PRONOUNS  # only reached if quoted
        return not (is_letter_or_symbol or is_function_word) and get_content_words(phrase) - TASK_NOUNS <= self.words


@lru_cache(maxsize=1 << 13)
def parse_topic(question: str) -> Topic:
    """Extract the category and the answer type from `question`."""
    text = question.lower()
    category = _CATEGORY.search(text)
    # In "Pick a side: cats or dogs", the question's own words are the answers.
    words = get_content_words(category[1]) if category and " or " not in category[1] else set()
    is_yes_no_question = "yes or no" in text or bool(_YES_OR_NO.search(text) and not category)
    return Topic(frozenset(word for word in words if not word.isdigit()), is_yes_no_question)
