"""Segmentation of a reply into sentences, clauses and noun phrases."""

import re
from collections.abc import Iterator

from spurious.answers.lexicon import (
    AUXILIARIES,
    CONNECTIVES,
    DETERMINERS,
    EVALUATIVE_WORDS,
    INTERJECTIONS,
    PLACEHOLDERS,
    PRONOUNS,
    VERBS,
    get_lemma,
    singularize,
)

_SENTENCE_BOUNDARY = re.compile(
    r"""\n+
    | (?<=[.!?]) (?<!\b[A-Z]\.) (?<!\b(?:Dr|Mr|Ms|St|Mt|vs|Op)\.) (?<!Mrs\.) (?<!e\.g\.) (?!(?<=No\.)\ \d) \ +
    | (?<=[.!?]") \ +
    | ,\ (?:but|so)\ """,
    re.VERBOSE,
)
_LIST_MARKER = re.compile(
    r"^[ \t]*(?:(?:[-*+•>]|#+|\(?\d{1,2}[.)]|\(?[A-Da-d]\)\.?|[a-d]\.|A[.:](?! [A-Z]\.)|Option \w:)[ \t]+(?=\S))+",
    re.MULTILINE,
)
_DISCOURSE_MARKER = re.compile(
    rf"""^(?:
    (?: {"|".join(sorted(INTERJECTIONS))} | of\ course | sure\ thing | no\ (?:problem|worries)(?:\ at\ all)? | got\ it
      | (?:my\ )?apologies\ for\ [\w ]+ | (?:good|great|excellent)\ (?:choice|idea)
      | done | just\ kidding | good\ (?:morning|luck) | thank\ you | you're\ welcome | happy\ to(?:\ help)?
      | for\ (?:example|instance) | (?:good|great)\ question | (?:gener|typic|norm|usu|specific|basic)ally | randomly
    ) (?: [,.!:]+ | \s[-\u2013\u2014] | \u2014 | $ ) \s*
    | (?: but | so | and | maybe | perhaps | probably | definitely
      | I'd\ say(?=\ it's) | I\ (?:think|guess|believe|can\ tell\ you)(?:\ that)? ) \s
    )+""",
    re.IGNORECASE | re.VERBOSE,
)
_INTRODUCTORY_CLAUSE = re.compile(
    r"""^(?:
    (?: based\ on | if | for | in | as | since | given | when | after | to | according\ to | considering | assuming
      | while | although | from | among | due\ to | with | instead\ of | without | upon
    ) \ [^,]+ ,"?\ (?: then\ )?
    )+""",
    re.IGNORECASE | re.VERBOSE,
)

QUOTED = re.compile(r"""\*\*(.+?)\*\*|"([^"\n]+)"|(?<!\w)'([^\n]+?)'(?!\w)|(?<![\w*])\*([^*\n]+)\*|`([^`\n]+)`""")
_DELIMITERS = r",;:!?()\[\]{}<>|=\u2013\u2014\u3001\u3002\uff0c\uff01\uff1f\uff08\uff1a"
_ABBREVIATION = r"(?:\b(?:Dr|Mr|Mrs|Ms|St|Mt|Jr|Sr|vs|Op|[A-Z])\.)+(?= |$)|No\.(?= \d)"
_TOKEN = re.compile(rf"{_ABBREVIATION}|(?:[^\s.{_DELIMITERS}]|\.(?=\w)|(?<=\d)[,:](?=\d))+|\S")
_DELIMITER = re.compile(rf"[-./{_DELIMITERS}]+")
_NAME_TERMINATORS = AUXILIARIES | CONNECTIVES | PRONOUNS | VERBS | DETERMINERS - {"one"}
_TITLE_CONNECTIVES = frozenset({"of", "and", "the", "a", "in", "on"})
_ADJECTIVE = re.compile(
    r"[a-z-]+(?:ous|ful|ive|[ai]ble|[ae]nt|al|ic|ed|ing|less|ish|[^e]y)|warm|sweet|deep|rich|young|large|small|big|light"
)
_EVALUATIVE_COMPOUNDS = re.compile(r"great (?:white|horned|blue|dane)|right (?:whale|triangle|angle)|fine art")


def split_sentences(text: str) -> Iterator[str]:
    """Yield each sentence, line or list item, without discourse markers. ", but" also ends a sentence."""
    for part in _SENTENCE_BOUNDARY.split(_LIST_MARKER.sub("", text)):
        if sentence := _DISCOURSE_MARKER.sub("", part.strip()):
            yield sentence


def get_main_clause(sentence: str) -> str:
    """Return `sentence` without an introductory clause such as "If you like jumping,"."""
    return _INTRODUCTORY_CLAUSE.sub("", sentence)


def get_quoted_text(match: re.Match[str]) -> str:
    """Return the text that a match of `QUOTED` encloses."""
    return next(filter(None, match.groups())).strip()


def split_name(text: str) -> tuple[str, str]:
    """Split `text` into the leading name, which may be empty, and the remainder.

    >>> split_name("a lovely tree frog, which lives in Peru")
    ('tree frog', ', which lives in Peru')
    """
    tokens = list(_TOKEN.finditer(text))
    words = [token[0] for token in tokens]
    start = next((index for index in range(len(words)) if not _is_name_prefix(words, index)), None)
    if start is None:
        return "", ""
    if quoted := QUOTED.match(text, tokens[start].start()):
        return get_quoted_text(quoted), text[quoted.end() :]
    end = start
    while end < len(words) and _continues_name(words, start, end):
        end += 1
    while end > start and words[end - 1] in _TITLE_CONNECTIVES:
        end -= 1
    if end == start:
        return "", text[tokens[start].start() :]
    return text[tokens[start].start() : tokens[end - 1].end()], text[tokens[end - 1].end() :]


def _get_word(words: list[str], index: int) -> str:
    return words[index] if 0 <= index < len(words) else ""


def _is_name_prefix(words: list[str], index: int) -> bool:
    """Return whether `words[index]` precedes the name, like each word of "one very popular kind of"."""
    word, next_word = words[index], _get_word(words, index + 1)
    lower = word.lower()
    is_last = not next_word or (next_word != "," and bool(_DELIMITER.fullmatch(next_word))) or next_word in AUXILIARIES
    if lower in DETERMINERS:
        is_plain = index == 0 or word.islower() or word in {"The", "A", "An"}
        return is_plain and not is_last and next_word != ","
    if lower in EVALUATIVE_WORDS:
        is_plain = word.islower() or (index == 0 and (next_word.islower() or next_word.startswith('"')))
        return is_plain and not is_last and not _EVALUATIVE_COMPOUNDS.match(f"{lower} {next_word}")
    if word in {",", "and", "yet", "but", "of"}:
        return index > 0
    if index > 0 and next_word in {",", "and", "yet", "but"} and _ADJECTIVE.fullmatch(word):
        # "a spacious, modern oven", but not "a canary, which"
        return _get_word(words, index + 2) not in _NAME_TERMINATORS - {"and"}
    return word in "([<" or (
        singularize(lower) in PLACEHOLDERS
        and next_word == "of"
        and not (word.istitle() and _get_word(words, index + 2).istitle())
    )


def _continues_name(words: list[str], start: int, index: int) -> bool:
    word = words[index]
    if _DELIMITER.fullmatch(word) or word == "I" or word.startswith(('"', "`", "I'")):
        return False
    if index == start:
        return word.lower() not in _NAME_TERMINATORS or word in {"A", "May", "Will", "US"}
    if word in _TITLE_CONNECTIVES:
        following = next((other for other in words[index + 1 :] if other not in _TITLE_CONNECTIVES), "")
        joins_names = (
            not words[index - 1].islower() and following[:1].isupper() and _get_word(words, index + 1) != "the"
        )
        return word == "of" or words[index - 1] in _TITLE_CONNECTIVES or (joins_names and word in {"and", "the"})
    return word not in _NAME_TERMINATORS and not _is_verb(words, index)


def _is_verb(words: list[str], index: int) -> bool:
    """Return whether `words[index]` is inflected and takes an object or preposition, as in "frog eats the"."""
    word, next_word = words[index], _get_word(words, index + 1)
    if not word.islower() or get_lemma(word) in {None, word} or words[index - 1] == "of":
        return False
    return next_word in DETERMINERS - {"that"} or (
        word.endswith("ed") and (next_word in CONNECTIVES or not next_word.islower())
    )
