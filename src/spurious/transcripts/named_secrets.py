"""Find secrets by their name, as in `DB_PASSWORD=...`, and distinguish them from placeholders, code and prose."""

import re
import string
from collections.abc import Callable, Iterator
from functools import partial

type Span = tuple[int, int]

_PASSWORD_WORDS = rb"pass(?:word|wd|phrase|code)?|pwd|secret|(?<![a-z])pw"
_TOKEN_WORDS = (
    rb"token|key|cred(?:ential)?|auth(?:ori[sz]ation|entication)?|bearer|sess(?:ion)?|cookie|sig(?:nature)?|jwt|_pat"
)
# A prefilter, for lowercased text: it matches from the start of a keyword to the end of its name.
_KEYWORD = re.compile(rb"(?:pass|pwd|secret|token|key|cred|auth|bearer|sess|cookie|sig|pw|jwt|pat\b)[\w.-]*")
_NAME_CHARACTERS = (string.ascii_letters + string.digits + "_.-").encode()
_MAX_NAME_LENGTH = 100
_NAME_WORD = re.compile(rb"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# These three match a name in snake case.
_SECRET_NAME = re.compile(rb"(?:%s|%s)(?:s|id|base)?(?:_|$)" % (_PASSWORD_WORDS, _TOKEN_WORDS))
_PASSWORD_NAME = re.compile(rb"(?:%s)(?:_(?:key|value|prod|production|staging|dev|test))?$" % _PASSWORD_WORDS)
_NON_SECRET_NAME = re.compile(
    rb"(?:public|pub|cache|sort|primary|foreign|partition|idempotency|mon|hot)[_ ]?keys?$"
    rb"|(?:by|com|sur|first|second|last|forward|backwards?|render)[_ ]?pass$"
    rb"|_(?:file|path|dir|url|uri|endpoint|name|type|count|at|time|date|version|pattern|regex)$"
    rb"|(?<!session)(?<!sess)_ids?$"
)

_SEPARATOR = re.compile(
    rb"""(?P<closing_quote>\\{0,3}["'])?[\]`*]{0,2}(?:
        (?: :\ [\w\[\]|\ ]{1,30}\ = | [ \t]{0,40}(?::=|=>|=|:)(?=[\s"']) | = | :(?!:) ) (?:\*\*(?=\ ))? [ \t]{0,40}
        | (?:\ (?:for|to|of|on)(?:\ [\w@.-]{1,40}){1,4}?)?\ (?:is|was):?\ (?:now\ )?
        | ,?\s{1,40}["']?value["']?(?:=|:\ ?) | >(?=[^\s<])
        | (?P<ambiguous>,?\ {1,40})
    )""",
    re.VERBOSE,
)
# What precedes a name whose value follows a space or a comma: in a Dockerfile, a command, a .netrc file or a call.
_ASSIGNING_PREFIX = re.compile(rb"""(?:\b(?:ENV|setx?|setenv|login \S+) |(?:getenv|environ\.get)\(["'])\Z""")
_SCHEME = re.compile(rb"(?:basic|bearer|token|bot|apikey) ", re.IGNORECASE)
_QUOTED_VALUE = re.compile(
    rb"""[bru]?(?P<quote>"{3}|\\{0,3}["'`])(?P<value>(?:(?!(?P=quote))(?:\\.|.))*+)(?P=quote)(?![^\s,;.:)\]}>/"'`\\])"""
)
_TOKEN_VALUE = re.compile(rb"(?:[\w+/~%|-]++(?:\.++[\w+/~%|-]++)*+(?::(?=\w)|={0,2})){0,3}+")
_INTEGER_VALUE = re.compile(rb"\d++(?![.\w])")
# Bounded, so that a rejected value is not rescanned to the end of a long line for each name in it.
_PASSWORD_VALUE = re.compile(rb"\S{0,128}")
# The character before a name, and the character that ends its unquoted value.
_TERMINATORS = {b"?": b"&", b"&": b"&", b";": b";", b"'": b"'", b"`": b"`", b'"': b'"', b"<": b"</"}
_UUID = re.compile(rb"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}")
_COOKIE_PAIR = re.compile(rb"""[\w.-]++=("?)(?P<value>[^\s;,"'`\\]*+)\1(?:; ?)?""")
_URL_PASSWORD = re.compile(rb"://[\w.%+-]{0,100}+:(?!\d+[/,])(\S{1,128})@(?=[\w\[$<{])")
_CURL_PASSWORD = re.compile(rb"""curl [^\n]{0,200}?(?:-u|--user) ['"]?[\w.@+-]{1,100}+:([^\s'"]{1,128})""")
_FLAG_PASSWORD = re.compile(rb"""(?:mysql\w*+ [^\n]{0,200}?(?<= )-p|sshpass -p ?)['"]?([^\s'"]{1,128})""")
_URL_TOKEN = re.compile(rb"://([\w%-]{20,}+)@")

_STRING_LITERAL = re.compile(rb'"(?<![\w\\]")((?:[^"\\\n]++|\\.)*+)(?:"(?!\w)|\Z)')
_JSON_ESCAPE = re.compile(rb'\\u[0-9a-fA-F]{4}|\\[\\"/bfnrt]')
_MAX_NESTING_DEPTH = 5

MASK = b"[SECRET]"

_MIN_TOKEN_LENGTH = 10
_MIN_LITERAL_PASSWORD_LENGTH = 4
_MIN_PASSWORD_LENGTH = 6

_ALPHANUMERIC_RUN = re.compile(rb"[A-Za-z\d]+")
# Words in one casing convention, then an optional number. Random text mixes cases and digits throughout.
_WORDS = re.compile(
    rb"""\w{1,3} | \d{1,8}
    | (?!.*(?:[^aeiouyA-Z\d]{5}|[^AEIOUYa-z\d]{5})) (?:
        [A-Z]{1,20}
        | (?:[a-z]{3,20}+|i[ns]|my|db|to|on|(?=[A-Z]))
          (?:[A-Z](?=[a-z]{0,3}[aeiouy])[a-z]{2,19}+|[AEIOU][a-z]{2,19}+|I[Ddn]|To|By|O[fr]|API|URL|JWT|HTTP|RSA)*+
    ) \d{0,4}
    | [A-Z][a-z]{2,5}\d{1,2}Array
    | [A-Za-z\d]{0,20}(?:Key|Token|Secret|Passw(?:or)?d|Auth|Session|Credentials?|Signature|Cookie)""",
    re.VERBOSE,
)
_NAME = re.compile(rb"[\w\s./:~@-]*")
_EXPRESSION = re.compile(
    rb"""(?:[=*&!(\[{]{0,2}|\$)[A-Za-z_](?:\w++|\.|\?\.|->|::|-|'(?=[st]))*+
    (?:[(\[<][\w.,:=/$*'"()\[\]{}<>-]*|,[\w,=]+\)|[)\]}>,;:.?!*`"']*)""",
    re.VERBOSE,
)
# A variable reference, a template field, a path or a URL. It is a placeholder only if it consists of words.
_REFERENCE = re.compile(
    rb"""\$[A-Za-z_]\w* | .*\$\{\w+(?::?[-?].*)?\}.* | \$?\{\{.* | \$\([a-z]{2}[\w-]*(?:\ .*|\))? | \{[\w.\[\]'"()]+\}
    | <[\w\ .-]+>? | <\|\w+\|> | \[[\w\ :-]+\] | %\w+% | %\(\w+\)s | (?:~|\.{1,2})?/[\w./-]+
    | \w+://.* | --[a-z-]+""",
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(
    rb"""true|false|none|null|undefined|string|required|optional|\W{1,5}|[\w-]{0,12}(?:\*{3,}|x{4,}|\.{3}|\xe2\x80\xa6)
    | (?:[a-z]+[\ _-])*(?:your|example|placeholder|redacted|change_?me)[a-z\ _-]*
    | (?:[a-z]+[\ _.-])*(?:my|new|old)?(?:pass(?:word|wd|phrase)?|secret|token|key)(?:[\ _-][a-z]+)*""",
    re.VERBOSE | re.IGNORECASE,
)
# Text with whitespace, a decimal number or a timestamp.
_NON_TOKEN = re.compile(rb"\s|^[\dT+-]*+[.:][\d.:TZ+-]*+$")
_TRAILING_PUNCTUATION = b",;.:)`\"'"


def find_named_secrets(data: bytes, depth: int = 0) -> Iterator[Span]:
    """Yield the spans of secret values in `data`, in any order. They may overlap.

    In valid JSON, a span never includes a string's delimiter or splits an escape sequence.
    """
    keywords = list(_KEYWORD.finditer(data.lower()))
    if depth > _MAX_NESTING_DEPTH or not (keywords or b"://" in data or b"curl " in data or b"mysql" in data):
        return
    # String literals are unescaped and searched recursively, so that the rules need no escaped variants.
    is_quoted = bytearray(len(data) + 1)
    for literal in _STRING_LITERAL.finditer(data):
        start, end = literal.span(1)
        is_quoted[start:end] = b"\1" * (end - start)
        if spans := list(find_named_secrets(_JSON_ESCAPE.sub(_decode_escape, literal[1]), depth + 1)):
            offsets = _map_unescaped_offsets(literal[1])
            yield from ((start + offsets[first], start + offsets[last]) for first, last in spans)
    position = 0
    for keyword in keywords:
        if keyword.start() >= position and not is_quoted[keyword.end()]:
            for start, position in _find_assigned_values(data, keyword.end()):
                yield start, position
    for pattern, is_secret in _USER_INFO_RULES:
        for match in pattern.finditer(data):
            if not is_quoted[match.start()] and is_secret(match[1]):
                yield match.span(1)


def _find_assigned_values(data: bytes, name_end: int) -> Iterator[Span]:
    """Yield the secrets assigned to the name that ends at `name_end`: at most one, except in a cookie header."""
    if not (separator := _SEPARATOR.match(data, name_end)):
        return
    context = data[max(0, name_end - _MAX_NAME_LENGTH) : name_end]
    prefix = context.rstrip(_NAME_CHARACTERS)
    name, start = context[len(prefix) :], separator.end()
    is_flag = name.startswith(b"-")
    takes_argument = (is_flag or name.lower() == b"bearer") and b"," not in separator[0]
    if separator["ambiguous"] and not (takes_argument or _ASSIGNING_PREFIX.search(prefix)):
        return
    snake_name = b"_".join(_NAME_WORD.findall(name)).lower()
    # The previous word may qualify the name, as in "public key".
    qualified_name = prefix.lower() + snake_name
    if not _SECRET_NAME.search(snake_name) or _NON_SECRET_NAME.search(qualified_name):
        return
    # "PASS: ..." is a test result.
    is_password_name = bool(_PASSWORD_NAME.search(snake_name)) and name + separator[0] != b"PASS: "
    is_password_name |= name.isupper() and b"PASSWORD" in name

    quoted = _QUOTED_VALUE.match(data, start)
    start, end = quoted.span("value") if quoted else (start, len(data))
    if snake_name.endswith((b"cookie", b"cookies")) and _COOKIE_PAIR.match(data, start, end):
        while pair := _COOKIE_PAIR.match(data, start, end):
            start = pair.end()
            if is_token(pair["value"]):
                yield pair.span("value")
        return

    start = _skip_match(_SCHEME, data, start, end)
    is_literal = bool(quoted) or is_flag or (separator[0] == b"=" and (name.isupper() or prefix[-1:] in _TERMINATORS))
    if not quoted:
        is_json_key = separator["closing_quote"] and separator[0].rstrip().endswith(b":")
        end = _skip_match(_INTEGER_VALUE if is_json_key else _TOKEN_VALUE, data, start, end)
        if not is_json_key and (is_password_name or is_literal):
            end = max(end, _skip_match(_PASSWORD_VALUE, data, start, len(data)))
            if terminator := _TERMINATORS.get(prefix[-1:]):
                end = start + len(data[start:end].partition(terminator)[0])
        elif data.startswith((b"(", b"["), end):
            return
    value = data[start:end]
    # Agent logs identify each conversation by a UUID, which grants no access.
    if snake_name.endswith(b"session_id") and _UUID.fullmatch(value):
        return
    if is_password(value, is_literal=is_literal) if is_password_name else is_token(value):
        yield start, end


def _skip_match(pattern: re.Pattern[bytes], data: bytes, start: int, end: int) -> int:
    """Return the end of the match of `pattern` at `start`, or `start` if there is none."""
    return match.end() if (match := pattern.match(data, start, end)) else start


def _decode_escape(escape: re.Match[bytes]) -> bytes:
    """Decode a JSON escape sequence to exactly one byte. Every non-ASCII character becomes 0x80."""
    return bytes([min(ord(escape[0].decode("unicode_escape")), 0x80)]) if escape[0] != rb"\/" else b"/"


def _map_unescaped_offsets(literal: bytes) -> list[int]:
    """Return the offset in `literal` of each unescaped byte, then the length of `literal`."""
    skipped = {
        offset for escape in _JSON_ESCAPE.finditer(literal) for offset in range(escape.start() + 1, escape.end())
    }
    return [offset for offset in range(len(literal) + 1) if offset not in skipped]


def is_token(value: bytes) -> bool:
    """Return whether `value` looks random. Names such as `key` and `token` usually have ordinary values."""
    if len(value) < _MIN_TOKEN_LENGTH or _is_placeholder(value) or _NON_TOKEN.search(value):
        return False
    return not ((_NAME.fullmatch(value) or _EXPRESSION.fullmatch(value)) and _consists_of_words(value))


def is_password(value: bytes, *, is_literal: bool) -> bool:
    """Return whether `value` may be a password. Unless `is_literal`, it must not read as code or as a plain word."""
    if len(value) < (_MIN_LITERAL_PASSWORD_LENGTH if is_literal else _MIN_PASSWORD_LENGTH) or _is_placeholder(value):
        return False
    if value.startswith((b"http://", b"https://")):
        return False
    if is_literal:
        return True
    is_word_with_number = re.fullmatch(rb"[A-Za-z_-]+\d+\W*", value)
    return bool(is_word_with_number) or not (_EXPRESSION.fullmatch(value) and _consists_of_words(value))


def _is_placeholder(value: bytes) -> bool:
    is_non_latin = sum(byte > 0x7F for byte in value) > len(value) / 2
    return bool(
        value.startswith(MASK)
        or is_non_latin
        or any(
            _PLACEHOLDER.fullmatch(variant) or (_REFERENCE.fullmatch(variant) and _consists_of_words(variant))
            for variant in (value[:200], value[:200].rstrip(_TRAILING_PUNCTUATION))
        )
    )


def _consists_of_words(value: bytes) -> bool:
    runs = _ALPHANUMERIC_RUN.findall(value)
    has_word = len(runs) < 2 or re.search(rb"[a-z]{4}|[A-Z]{3}|key|pwd", value)
    return bool(has_word) and all(map(_WORDS.fullmatch, runs))


_USER_INFO_RULES: tuple[tuple[re.Pattern[bytes], Callable[[bytes], bool]], ...] = (
    (_URL_PASSWORD, partial(is_password, is_literal=True)),
    (_CURL_PASSWORD, partial(is_password, is_literal=True)),
    (_FLAG_PASSWORD, partial(is_password, is_literal=True)),
    (_URL_TOKEN, is_token),
)
