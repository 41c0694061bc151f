"""Parsing a reply: markup removal, answer extraction and spelling normalization."""

import re
import unicodedata
from enum import Enum
from functools import lru_cache

from spurious.answers.extraction import MAX_NAME_WORDS, extract_name, is_refusal
from spurious.answers.lexicon import (
    AUXILIARIES,
    PRONOUNS,
    TASK_NOUNS,
    Topic,
    get_content_words,
    parse_topic,
    singularize,
)
from spurious.answers.segmentation import split_name

_YES_OR_NO = re.compile(r"\W*(?:answer\W+)?(yes|no)\b(?! \w)", re.IGNORECASE)
_WHOLLY_QUOTED = re.compile(r'"[^"\n]+"[.!]?')
_TASK_RESULT = re.compile(
    r"(?:\b(?:answer|option|result)\b(?: is)?|####)[\s:*(]+(?:-?[\d.,/]+|[A-E])[).*]*$", re.IGNORECASE
)
_ONE_WORD = re.compile(r"[^\s,:;=(\u2014\u3001\u3002\uff01\uff0c\uff1a]+")
_TITLE_STOP_WORDS = frozenset({"a", "an", "and", "at", "for", "from", "in", "of", "on", "the", "to", "with"})
_PLAIN_WORDS = re.compile(r"\w[\w'-]*(?: \w[\w'-]*)*[.!]?")
_ASSENT = re.compile(r"(?:sure|certainly|of course|okay|ok|absolutely)[.!,]?", re.IGNORECASE)
_SENTENCE_WORDS = AUXILIARIES | PRONOUNS | {"try", "maybe", "perhaps", "or", "not"}
_MAX_ANSWER_CHARACTERS = 80  # the only limit in scripts that have no spaces
_REASONING = r"(?:think(?:ing)?|thoughts?|reasoning|analysis|scratchpad|reflection)"
_REASONING_PREFIX = re.compile(
    rf".*(?:</{_REASONING}>|\[/think\]|<\|channel\|>final<\|message\|>|assistantfinal)", re.DOTALL | re.IGNORECASE
)
_UNFINISHED_REASONING = re.compile(rf"(?:<{_REASONING}>|\[think\]|<\|channel\|>analysis).*", re.DOTALL | re.IGNORECASE)
_ROLE_LINE = re.compile(r"^(?:assistant|AI)\s*[:\n]\s*(?=\S)", re.IGNORECASE)
_TAG = re.compile(r"</\w+>|<\|\w+\|>|<(\w+)>(?=.*</\1>)|<(?:answer|output|response)>", re.DOTALL)
_WRAPPERS = (
    re.compile(r"^```(?:json|text|plaintext|markdown)?\n(.+?)\s*```$", re.DOTALL),
    re.compile(r'^\[?\{\s*"[^"]+"\s*:\s*\[?("[^"]+"|-?[\d.]+)\]?\s*\}\]?$', re.DOTALL),
    re.compile(r'^\[?\{\s*"(?:answer|name|title)"\s*:\s*("[^"]+")(?!,\s*"(?:arg|param|input)).*', re.DOTALL),
    re.compile(r"^\*[A-Za-z]+s [a-z ]+\*\s+(\S.*)", re.DOTALL),  # a stage direction: "*waves a wand* Frog"
    re.compile(r"^<<([^<>\n]+)>>"),
    re.compile(r"^\$(-?[\w.]+)\$\.?$"),
    re.compile(r"\$*\\(?:boxed|text)\{(?:\\text\{)?([^{}]+)\}+\$*"),
    re.compile(r"\[([^][]+)\]\(http[^)]*\)"),
)
_MAX_PARSED_CHARACTERS = 1_000  # answers occur near the start of a reply
_PLAIN_QUOTES = str.maketrans("\u2018\u2019“”„«»「」", "''" + '"' * 7, "\ufe0f\u200b\u202a\u202c\ufeff")
_SEPARATOR = re.compile(r'(?<=[^\W\d_])[-_](?=\w)|(?<=\d)-(?=[^\W\d_])|(?<!\d),|,(?!\d)|"|\*\*')
_DOT_AFTER_LETTER = re.compile(r"(?<=[^\W\d_])\.(?=\s|[^\W\d_]\b)")
_ARTICLE = re.compile(r"^(?:(?:the|an?) (?!(?:major|minor|sharp|flat|positive|negative)$))+")
# Symbols that are part of a name are kept: "-5", ".5", "$5", "C++", "F#", "B♭", "5%".
_CORE = re.compile(r"(?:[-+$€£#√]?\.?(?=\d))?[^\W_](?:.*[^\W_])?[-+#%°♭♯]*")


class NoAnswer(Enum):
    """The reason that a reply has no answer."""

    EMPTY = "empty"
    OFF_TASK = "off task"
    REFUSED = "refused"


@lru_cache(maxsize=1 << 17)
def normalise(reply: str, question: str) -> str | NoAnswer:
    """Return the normalized answer to `question` in `reply`, or the reason that there is none. Idempotent.

    >>> normalise("Sure! How about frogs?", "Name an amphibian.")
    'frog'
    """
    topic = parse_topic(question)
    answer = _parse_reply(reply, topic)
    if isinstance(answer, NoAnswer) or _parse_reply(answer, topic) == answer:
        return answer
    # In lower case, a title such as "I Will Survive" would be parsed as a sentence.
    return f'"{answer}"'


def _parse_reply(reply: str, topic: Topic) -> str | NoAnswer:
    text = strip_markup(reply)
    if not text or (topic.expects_name and _ASSENT.fullmatch(text)):
        return NoAnswer.EMPTY
    if topic.is_yes_no_question and (yes_no_match := _YES_OR_NO.match(text)):
        return yes_no_match[1].lower()
    if topic.expects_name and _TASK_RESULT.search(text) and not topic.is_mentioned_in(text):
        return NoAnswer.OFF_TASK
    name = text if _is_bare_name(text) else extract_name(text, topic)
    if not name and is_refusal(text):
        return NoAnswer.REFUSED
    answer = normalize_spelling(name or _extract_short_phrase(text))
    return answer if 0 < len(answer) <= _MAX_ANSWER_CHARACTERS else NoAnswer.OFF_TASK


def _is_bare_name(text: str) -> bool:
    """Return whether `text` is only a name: symbols, one word, a quotation or a title."""
    if not any(map(str.isalnum, text)):
        return len(text.split()) <= MAX_NAME_WORDS
    if _WHOLLY_QUOTED.fullmatch(text) or _ONE_WORD.fullmatch(text):
        return True
    words = text.split()
    if len(words) > MAX_NAME_WORDS or not _PLAIN_WORDS.fullmatch(text):
        return False
    if len(words) == 2:
        return words[0].lower() not in _SENTENCE_WORDS or text.istitle()
    is_pair = len(words) == 3 and words[1] == "and"  # "Fish and chips"
    if (is_pair or text == normalize_spelling(text)) and _SENTENCE_WORDS.isdisjoint(map(str.lower, words)):
        return True
    is_title = words[-1][0].isupper() and all(word[0].isupper() or word in _TITLE_STOP_WORDS for word in words)
    return is_title and words[0] not in {"Try", "Maybe", "Perhaps", "Probably"}


def _extract_short_phrase(text: str) -> str:
    """Return a short verbless phrase, even one that repeats the question, or "" if `text` is not such a phrase."""
    words = re.findall(r"[\w']+", text.lower())
    if len(words) > 6 or "\n" in text or text.endswith(("?", ":")) or not _SENTENCE_WORDS.isdisjoint(words):
        return ""
    if not TASK_NOUNS.isdisjoint(get_content_words(text)):
        return ""
    return text if _PLAIN_WORDS.fullmatch(text) else split_name(text)[0]


def strip_markup(reply: str) -> str:
    """Return `reply` without reasoning, tags, code fences or JSON wrappers, and with ASCII quotation marks."""
    text = unicodedata.normalize("NFC", reply).translate(_PLAIN_QUOTES)
    if reasoning := _REASONING_PREFIX.match(text):
        text = text[reasoning.end() :]
    text = _UNFINISHED_REASONING.sub("", text).strip()[:_MAX_PARSED_CHARACTERS]
    text = _ROLE_LINE.sub("", _TAG.sub("", text).strip())
    for wrapper in _WRAPPERS:
        text = wrapper.sub(r"\1", text)
    return text.strip()


def normalize_spelling(name: str) -> str:
    """Return `name` in lower case and singular, without an article, hyphens or surrounding punctuation.

    >>> tuple(map(normalize_spelling, ['The "Tree-Frogs".', "A", "-5.", "🐸!"]))
    ('tree frog', 'a', '-5', '🐸')
    """
    while (normalized := _normalize_spelling_once(name)) != name:
        name = normalized
    return name


def _normalize_spelling_once(name: str) -> str:
    text = unicodedata.normalize("NFC", name.lower().replace("\u2212", "-"))
    if not any(map(str.isalnum, text)):
        symbols = "".join(text.split())
        return symbols.strip("*\"'`").rstrip(".!。") or symbols
    text = " ".join(_SEPARATOR.sub(" ", _DOT_AFTER_LETTER.sub("", text)).split())
    *modifiers, head = _ARTICLE.sub("", _strip_outer_punctuation(text)).split()
    return " ".join([*modifiers, singularize(head)])


def _strip_outer_punctuation(text: str) -> str:
    core = _CORE.search(text)
    if core is None:
        return text
    end = core.end()
    # Vowel signs in Indic scripts and Thai are combining marks, which \w does not match.
    while end < len(text) and unicodedata.category(text[end]).startswith("M"):
        end += 1
    return text[core.start() : end]
