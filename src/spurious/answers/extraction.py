"""Rule-based extraction of the answer span from a reply, and refusal detection."""

import re
from collections.abc import Iterable, Iterator

from spurious.answers.lexicon import (
    AUXILIARIES,
    DETERMINERS,
    PLACEHOLDERS,
    PRONOUNS,
    TASK_NOUNS,
    VERBS,
    Topic,
    get_content_words,
    get_lemma,
    singularize,
)
from spurious.answers.segmentation import QUOTED, get_main_clause, get_quoted_text, split_name, split_sentences

MAX_NAME_WORDS = 8
_CODE = re.compile(r"```|^\||[\\{}]|\w\(\w+[,)]|\w\(\)|\$\w+_|^https?:|=.*=|\d [-+*/x] \d.*=|^<\w+>|^\w+ \w+\(")
_TASK_SYMBOL = re.compile(r"[\d`=<>{$]")
_ANSWER_SUFFIX = (
    r"""["*']*(?:[,.!?;\n]|$| ?[-(\u2013\u2014]| (?:(?:is|was|are) (?:an?|the)|by|would|or|for|as|because) )"""
)
_ANSWER_PREFIX = r"\*\*|I(?:'d|'ll| would| will)? (?:choose|pick|suggest|say) (?:an? |the )?"
_ANNOUNCEMENT = re.compile(
    r"(?:here|there)(?:'s| is| are)\b|let me (?:think|see)|I(?:'m| am) sorry|that's", re.IGNORECASE
)

_REFUSAL = re.compile(
    r"""
    (?:\bI(?:'m|\ am)|\band\ am) \ (?:\w+ly\ )? (?:unable | not\ (?:able|capable|going\ to) | in\ no\ position)
    | (?:\bI|\band) \ (?:\w+ly\ )? (?:can't | cannot | can\ not | won't | will\ not | must\ decline | refuse)
    | (?:\bI|\band) \ (?:\w+ly\ )? (?:don't | do\ not) \ (?:\w+ly\ )? (?:know | have | pick | choose)
    | \bI'd\ rather\ not | \b(?:not|ain't)\ (?:gonna|going\ to)\ (?:tell|say|answer)
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DISCLAIMER = re.compile(
    r"\b(?:as|I'm|I am) an? (?:[\w-]+ ){0,2}(?:AI\b|A\.I\.|artificial intelligence|language model)", re.IGNORECASE
)
_COPULA = re.compile(
    r"""(?: \ (?: (?:would|could|might|may|will|can|must|should|has\ to) \ (?:\w+ly\ |also\ |have\ to\ )? be
              | is | are | was | were | sounds | comes\ to\ mind(?!\ \w) )\b
          | (?<=^[Ii]t)'s )
    (?: \ (?: \w+ly(?=\ ) | also | often | perhaps | through | called | named | known\ as
              | considered(?:\ to\ be)? )\b )* :?""",
    re.VERBOSE,
)
_PROPOSAL = re.compile(
    r"""\b(?:
      (?:how|what)\ about,?(?:\ something\ like)? | let's\ (?:say|use|do|take|make|start\ with)
    | (?:go|going|went)\ (?:with|for)
    | (?:would|I|I'd|I'll|I've|we|let's|me) \ (?:(?:would|will|can|could|might|have|do|also|like\ to|to|\w+ly)\ )*
      (?:suggest|recommend|choose|chosen?|pick(?:ed)?|select(?:ed)?|say|prefer|propose|love|like|give\ you)
    | (?:^|(?<=,\ )|(?<=let's\ )) (?:try|consider) | ^(?:choose|pick|select|imagine|meet|visit|head\ to)
    | you\ (?:could|can|might|may|should)\ (?:want\ to\ )?
      (?:try|consider|use|start|make|choose|like|enjoy|visit|find|pick|go\ for)
    ) (?:\ (?:trying|using|making|doing|visiting|playing|considering|getting|adding|choosing|\w+ing\ (?:out|up)
            |you\ try|you\ look\ for))? :?\ """,
    re.IGNORECASE | re.VERBOSE,
)
_EXAMPLE = re.compile(r"\b(?:such as|includes?|including|like|called|named|known as|namely|consisting of):? ")
_NAMING_PHRASE = re.compile(r" (?:called|named|known as|like|such as) ")
_PARENTHETICAL = re.compile(r"[,:;(\u2013\u2014]| - | (?:that|which|who) ")
_APPROVAL = re.compile(r"\b(?:choice|option|example|pick|answer|possibility|ideal|perfect|excellent|great|good)\b")
_NOT_A_NOUN = re.compile(r" (?:(?:[a-z]+ed|put) (?:by|in|into|to|as|with|for|from|on)|time|always|of|incorrect)\b")
_PROPER_NAME = re.compile(r" (?:the )?[\"*]*[A-Z]")
_DEFINITION = re.compile(r" an? (?:[\w-]+ )*?[a-z]+ (?:that|of|made|with|used|found|in)\b")
_PHRASE_START = re.compile(r"^|\b(?:an?|the) |\b[a-z]+,? (?=[A-Z])")
_LIST_INTRODUCTION = re.compile(r"\b(?:following|these|a few|some|several|like)\b(?!.* [A-Z])")
_NEGATION_OR_HELP = re.compile(r"\b(?:not|no|help|assist|provide|specify)\b|n't\b")


def extract_name(text: str, topic: Topic) -> str | None:
    """Return the first explicit answer in `text`, verbatim, or else the first name that `text` mentions."""
    is_on_topic = not topic.words or topic.is_mentioned_in(text)
    parsed_sentences = []
    expects_answer = True  # at the start, after a preamble, and after a colon
    for sentence in split_sentences(text):
        if _CODE.search(sentence) and not topic.is_mentioned_in(sentence):
            break
        if has_refusal_phrase(sentence):
            expects_answer = False
            continue
        if name := _select_first_name(find_explicit_candidates(sentence, topic, expects_answer, is_on_topic), topic):
            return name if is_on_topic or not _is_task_output(name, text, topic) else None
        parsed_sentences.append(sentence)
        is_preamble = _is_preamble_sentence(sentence, topic)
        if not (is_on_topic or is_preamble):
            break
        expects_answer = is_preamble or sentence.rstrip("*").endswith(":")
    fallbacks = (
        name
        for find_candidates in (find_example_candidates, find_mentions)
        for sentence in parsed_sentences
        for name in find_candidates(sentence, topic)
    )
    return _select_first_name(fallbacks, topic) if is_on_topic and topic.words else None


def _select_first_name(names: Iterable[str], topic: Topic) -> str | None:
    valid_names = (
        name for name in names if 0 < len(name.split()) <= MAX_NAME_WORDS and not topic.is_uninformative(name)
    )
    return next((name for name in valid_names if not (name.endswith("?") and topic.is_mentioned_in(name))), None)


def _is_task_output(name: str, text: str, topic: Topic) -> bool:
    """Return whether `text` has numbers, code or task nouns, and does not delimit `name` as an answer."""
    has_task_content = _TASK_SYMBOL.search(" ".join(split_sentences(text))) or not TASK_NOUNS.isdisjoint(
        get_content_words(text)
    )
    is_delimited = re.match(_ANSWER_PREFIX + re.escape(name), text) or re.search(re.escape(name) + _ANSWER_SUFFIX, text)
    return topic.expects_name and bool(has_task_content) and not is_delimited


def _is_preamble_sentence(sentence: str, topic: Topic) -> bool:
    is_uninformative = get_content_words(sentence) - AUXILIARIES <= topic.words
    return is_uninformative or len(sentence.split()) <= 4 or bool(_ANNOUNCEMENT.match(sentence))


def has_refusal_phrase(text: str) -> bool:
    """Return whether `text` states that the model cannot or will not do something."""
    return bool(_REFUSAL.search(text))


def is_refusal(reply: str) -> bool:
    """Return whether an answerless `reply` is a refusal. "As an AI" suffices, since the rest may be truncated."""
    return has_refusal_phrase(reply) or bool(_DISCLAIMER.search(reply))


def find_explicit_candidates(sentence: str, topic: Topic, expects_answer: bool, is_on_topic: bool) -> Iterator[str]:
    """Yield the names that `sentence` states as the answer, in descending order of likelihood."""
    clause = get_main_clause(sentence)
    if expects_answer or is_on_topic:
        for bold in re.findall(r"\*\*.+?\*\*", sentence):
            yield from _find_leading_names(bold, topic)
    if expects_answer:
        yield from _find_verbless_names(clause, topic)
    if sentence.endswith(":") and _LIST_INTRODUCTION.search(sentence):
        return
    yield from _find_copula_arguments(clause, topic, expects_answer)
    for proposal in _PROPOSAL.finditer(sentence):
        yield from _find_leading_names(sentence[proposal.end() :], topic)
    label, *labelled = re.split(r":\** | = | -- ", clause, maxsplit=1)
    is_announcement = topic.is_mentioned_in(label) or _is_label(label, topic) or clause.startswith(f"{label} = ")
    if labelled and (is_announcement or (is_on_topic and len(label.split()) > 3)):
        yield from find_explicit_candidates(labelled[0], topic, True, is_on_topic)


def find_example_candidates(sentence: str, topic: Topic) -> Iterator[str]:
    """Yield the names that `sentence` quotes or lists as examples."""
    if not _NEGATION_OR_HELP.search(clause := get_main_clause(sentence)):
        mentions_topic = topic.is_mentioned_in(clause)
        yield from (name for name in map(get_quoted_text, QUOTED.finditer(clause)) if mentions_topic or name.istitle())
        for example in _EXAMPLE.finditer(clause):
            yield from _find_leading_names(clause[example.end() :], topic)


def find_mentions(sentence: str, topic: Topic) -> Iterator[str]:
    """Yield the proper names in `sentence`, and hyponyms of the category ("tree frog" for "frog")."""
    for phrase in (sentence[start.end() :] for start in _PHRASE_START.finditer(sentence)):
        name = split_name(phrase)[0]
        *modifiers, head = name.split() or [""]
        is_proper = name.istitle() and not topic.is_mentioned_in(name)
        if modifiers and (is_proper or (singularize(head.lower()) in topic.words and "of" not in modifiers)):
            yield from _find_leading_names(phrase, topic)


def _find_leading_names(text: str, topic: Topic) -> Iterator[str]:
    """Yield the name at the start of `text`, or the name that follows a descriptor ("a game called Go")."""
    name, rest = split_name(text)
    is_description = name.islower() or topic.is_uninformative(name) or name.endswith("'s")
    if is_description and (quoted := QUOTED.match(rest.lstrip())):
        yield get_quoted_text(quoted)
    if is_description and (naming_phrase := _NAMING_PHRASE.match(rest)):
        yield split_name(rest[naming_phrase.end() :])[0]
    if not (_is_task_phrase(name, topic) and (name.islower() or name.endswith(":"))):
        yield _strip_descriptor(name, topic)
    if topic.is_uninformative(name) and rest.startswith((" - ", " \u2013", "\u2014")):
        yield split_name(rest.lstrip(" -\u2013\u2014"))[0]


def _strip_descriptor(name: str, topic: Topic) -> str:
    """Drop the noun that introduces a proper name, as in "Mughal emperor Akbar" and "city of Kinshasa"."""
    parts = re.fullmatch(r"(.*?\b[a-z]{4,}) (of )?((?:[A-Z]\S{3,} ?)+)", name)
    is_described = parts and (parts[1].islower() or (singularize(parts[1].split()[-1]) in topic.words and not parts[2]))
    return parts[3] if parts and is_described else name


def _is_task_phrase(name: str, topic: Topic) -> bool:
    """Return whether `name` refers to the task, like "the error message" and "Step 1" but not "slide rule"."""
    words = {word for word in get_content_words(name) if not word.isdigit()}
    return bool(words - topic.words) and words <= TASK_NOUNS | topic.words


def _is_label(text: str, topic: Topic) -> bool:
    """Return whether `text`, which precedes a colon, is only a label such as "Final answer"."""
    is_announcement = any(
        singularize(word) in PLACEHOLDERS or word == "here" for word in re.findall(r"\w+", text.lower())
    )
    return is_announcement or topic.is_uninformative(text)


def _find_verbless_names(clause: str, topic: Topic) -> Iterator[str]:
    """Yield a name that has no verb: "Samba, a dance from Brazil" or "Persian: a calm cat"."""
    name, rest = split_name(clause)
    following_words = _PARENTHETICAL.split(rest)[0].lower().split()
    first_word = following_words[0] if following_words else ""
    is_present_tense = first_word.endswith("s") and get_lemma(first_word) not in {None, first_word}
    has_verb = is_present_tense or not (AUXILIARIES | PRONOUNS | VERBS).isdisjoint(following_words)
    is_heading = len(rest.split()) < 3 or _is_label(name, topic) or _is_task_phrase(name, topic)
    is_label = rest.startswith(" = ") or (rest.startswith(":") and is_heading)
    if first_word in DETERMINERS or is_label or _PROPOSAL.match(clause):
        return
    is_title = (name.istitle() and topic.is_mentioned_in(rest)) or (name[:1].isupper() and QUOTED.match(clause))
    if not has_verb or (is_title and not _COPULA.search(rest)):
        yield from _find_leading_names(clause, topic)


def _find_copula_arguments(clause: str, topic: Topic, expects_answer: bool) -> Iterator[str]:
    """Yield a copula's complement ("One amphibian is the frog") or subject ("The frog is an amphibian")."""
    for copula in _COPULA.finditer(clause):
        left_context, right_context = clause[: copula.start()], clause[copula.end() :]
        subject, _ = split_name(left_context)
        if re.search(r"(?:\b(?:that|which|who|you)|, and)$", left_context) and " " in left_context:
            continue  # inside a relative clause
        # "The longest river in China is the Yangtze."
        describes_a_name = (
            subject[:1].islower() and topic.is_mentioned_in(left_context) and _PROPER_NAME.match(right_context)
        )
        if describes_a_name or _is_cataphoric(left_context, subject, topic, expects_answer):
            if not (_is_definition(left_context, right_context, topic) or _NOT_A_NOUN.match(right_context)):
                yield from _find_leading_names(right_context, topic)
        elif subject and not _is_task_phrase(subject, topic):
            is_presented = right_context.startswith((" a ", " an ", " one of ")) or _APPROVAL.search(right_context)
            if topic.is_mentioned_in(clause) or (expects_answer and (is_presented or not subject.islower())):
                yield from _find_leading_names(left_context, topic)


def _is_cataphoric(left_context: str, subject: str, topic: Topic, expects_answer: bool) -> bool:
    """Return whether `left_context` only refers to an answer after the copula, like "one that comes to mind"."""
    words = left_context.lower().split()
    if not words or words[0] in {"there", "here", "i", "you", "we"}:
        return False
    if words in (["it"], ["that"], ["this"], ["mine"]):
        return expects_answer
    if words[0] in {"one", "another", "among"}:
        return True
    if not subject or _is_task_phrase(subject, topic):
        return False
    if topic.is_uninformative(subject) or singularize(subject.rpartition(" ")[2]) in PLACEHOLDERS:
        return True
    return (
        subject.islower()
        and topic.is_mentioned_in(subject)
        and bool(re.search(r" (?:that|for|you|I|to) ", left_context))
    )


def _is_definition(left_context: str, right_context: str, topic: Topic) -> bool:
    """Return whether a sentence defines the category, like "Pesto is a sauce made from basil"."""
    is_bare_category = set(map(singularize, left_context.lower().split())) - {"a", "an", "the"} <= topic.words
    return is_bare_category and not left_context.startswith("The ") and bool(_DEFINITION.match(right_context))
