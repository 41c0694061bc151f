"""Normalization of a reply's first token, which is all that `--read probabilities` observes."""

import unicodedata
from functools import lru_cache

from spurious.answers.lexicon import DETERMINERS, INTERJECTIONS, PRONOUNS, parse_word_set, singularize

# A four-letter token that ends in "s" is often a fragment: "Pars" starts "Parsley", and "Bras" starts "Brass".
_SHORT_PLURALS = parse_word_set("""
    ants apes axes bags bats beds bees bows cars cats cows cups dogs eels eggs elks elms figs hats hens jays kits maps
    mugs nuts oaks oats owls peas pens pies pigs rats rays seas teas toys yaks yams
""")
# Longer plurals that mostly start another word, as "Pries" starts "Priest" and "Harps" starts "Harpsichord".
_FRAGMENTS = parse_word_set("compos divers hands harps heads lands miles paras pries sands")
_PREAMBLE_WORDS = (DETERMINERS | INTERJECTIONS | PRONOUNS) - {"yes", "no"} | parse_word_set("""
    answer suggest name pick choose give based as for in if to of is are would could can do try consider since given
    according assuming option response assistant user system
""")
_MARKUP = "*_#`~\"'<>[](){}|\\:;.,-\u2013\u2014•\u2018\u2019“”"
_OPENING_TAGS = ("<think", "<|")


@lru_cache(maxsize=1 << 18)
def normalise_opening(token: str) -> str:
    """Return the key under which the probabilities of the variants of `token` are summed.

    >>> [normalise_opening(token) for token in (" Frog", "frogs", " salam", "**", "\\n")]
    ['frog', 'frog', 'salam', '**', '\\n']
    """
    word = unicodedata.normalize("NFC", token.strip().lower())
    if not word:
        return token
    may_be_fragment = word in _FRAGMENTS or (len(word) <= 4 and word not in _SHORT_PLURALS)
    return word if may_be_fragment else singularize(word)


@lru_cache(maxsize=1 << 18)
def is_preamble(token: str) -> bool:
    """Return whether `token` starts a preamble or markup rather than an answer."""
    text = token.strip().lower().replace("\u2019", "'")
    word = text.strip(_MARKUP + "!")
    return not word or word in _PREAMBLE_WORDS or text.startswith(_OPENING_TAGS)
