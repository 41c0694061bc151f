"""Lists and objects that a table stores as text."""

import ast
import json
import re
import warnings
from contextlib import suppress

from spurious.transcripts.formats.format import Json
from spurious.transcripts.limits import MEGABYTE, ParseError

_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
# NumPy prints an array without commas, or as a call.
_NUMPY_SYNTAX = re.compile(
    rf"(?P<string>{_STRING})|(?P<gap>(?<=\}})\s++(?=\{{))|(?P<nan>\bnan\b)|\b(?:array|np\.\w+)(?=\()"
    r"|,\s*+dtype=[\w'<]++(?=\))"
)
_SERIALIZED_PARTS = re.compile(r"""\[\{["'](?:text["']|type["']: ?["'](?:\w*text|image\w*|tool_\w+|thinking)["'])""")
_SDK_OBJECT = re.compile(
    r"\[?(?:(?:Text|Thinking|ToolUse)Block|ChatCompletion\w*|Choice|AIMessage|Message|ModelResponse)"
    r"\((?:id|content|text|citations|signature|finish_reason|role|type)="
)


def decode_parts(content: object) -> object:
    """Return `content`, parsed if it is the text of a list of content parts."""
    if isinstance(content, str):
        if _SDK_OBJECT.match(content):
            raise ParseError("a message is the Python text of an SDK object: log its text, or its JSON")
        if _SERIALIZED_PARTS.match(content):
            with suppress(ParseError):
                return parse_cell(content)
    return content


def decode_turn_parts(turn: Json) -> Json:
    """Return `turn` with `decode_parts` applied to its content. A tool's output stays text."""
    is_text = isinstance(turn.get("content"), str) and turn.get("role") != "tool"
    return turn | {"content": decode_parts(turn["content"])} if is_text else turn


def parse_cell(text: str) -> object:
    """Parse JSON, or the Python or NumPy text that pandas writes. Raise `ParseError` for any other text."""
    try:
        return json.loads(text, strict=False)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            # A syntax tree is a hundred times the size of its text.
            if len(text) < 4 * MEGABYTE:
                return ast.literal_eval(_NUMPY_SYNTAX.sub(_convert_numpy_syntax, text.strip()))
    except ValueError, SyntaxError, MemoryError, TypeError:
        pass
    raise ParseError("the messages are text that is not valid JSON")


def _convert_numpy_syntax(match: re.Match[str]) -> str:
    return match["string"] or {"gap": ",", "nan": "None"}.get(match.lastgroup or "", "")
