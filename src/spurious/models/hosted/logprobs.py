"""Parsing first-token log-probabilities, whichever way a server spells its tokens."""

import re
from typing import Any

from spurious.text import replace_surrogates

_MIN_LOGPROB = -80  # OpenAI reports -9999 for a token with negligible probability.

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as U+0100 onwards: a space is "Ġ".
_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES_BY_CHARACTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))
}
_ESCAPED_BYTES = re.compile(r"<0x([0-9A-F]{2})>|(?:bytes:)? ?(?:\\x[0-9a-f]{2})+")


def parse_top_logprobs(positions: list[Any] | None) -> tuple[tuple[str, float], ...]:
    """Return the first position's tokens and log-probabilities, the most probable first."""
    if not positions or not positions[0].get("top_logprobs"):
        return ()
    entries = [*positions[0]["top_logprobs"], positions[0]]
    tokens = _decode_tokens([str(entry.get("token", "")) for entry in entries])
    *pairs, chosen = zip(tokens, (entry.get("logprob") for entry in entries), strict=True)
    if chosen[0] not in tokens[:-1]:  # Some servers list only the alternatives to the chosen token.
        pairs.append(chosen)
    finite = [(token, min(0.0, float(value))) for token, value in pairs if value is not None and value > _MIN_LOGPROB]
    return tuple(sorted(finite, key=lambda pair: -pair[1]))


def _decode_tokens(tokens: list[str]) -> list[str]:
    characters = set("".join(tokens))
    # "Ġ" is also a Maltese letter, but decoded tokens would include characters outside the alphabet, such as a space.
    is_byte_level = not characters.isdisjoint("ĠĊ") and " " not in characters
    return [_decode_token(token, is_byte_level) for token in tokens]


def _decode_token(token: str, is_byte_level: bool) -> str:
    if match := _ESCAPED_BYTES.fullmatch(token):  # SentencePiece's byte fallback, or part of a character
        return bytes.fromhex(match[1]).decode(errors="replace") if match[1] else "\ufffd"
    if is_byte_level and _BYTES_BY_CHARACTER.keys() >= set(token):
        return bytes(_BYTES_BY_CHARACTER[character] for character in token).decode(errors="replace")
    return replace_surrogates(token.replace("\u2581", " "))
