"""Replace secrets, found offline by Kingfisher's rules, by prefix and by name."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from spurious.hashes import compute_short_hash
from spurious.transcripts.fields import FieldValue
from spurious.transcripts.named_secrets import MASK, Span, find_named_secrets
from spurious.transcripts.transcript import Transcript

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner

# Kingfisher's helper rules find the other half of a credential. Most halves are ids and hosts; these are not.
_SECRET_HALVES = ("secret", "passphrase", "security-token")
# Kingfisher requires a known vendor and an exact length. These match a key by its prefix alone.
_AWS_ID = re.compile(rb"\b(A[KS]IA[A-Z0-9]{16})\b")
_BY_PREFIX = re.compile(rb"\b((?:sk-|hf_)[\w-]{32,})")
# Random text changes between digits, capitals and small letters far more often than names and placeholders do.
_CHANGE = re.compile(rb"(?<=[a-z])[A-Z\d]|(?<=[A-Z])\d|(?<=\d)[A-Za-z]")
# Many rules want a quote or a space after a key, as in source code. In chat, punctuation follows it.
_PUNCTUATION = re.compile(rb"[&,)\]}<>*]|[.:!?](?!\S)")
_ESCAPE = re.compile(rb'\\[\\nrt"]|\x00')
_UNESCAPED = {rb"\\": rb"\\", rb"\n": b" \n", rb"\r": b"  ", rb"\t": b"  ", rb"\"": b' "', b"\x00": b" "}
_JSON_KEY_END = re.compile(rb'(\\*"): ?\Z')
_EMAIL_ADDRESS = re.compile(r"(?<![\w.+%'-])(['.]*+)[\w.+%'-]++@[\w-]++(?:\.[\w-]+)*\.[^\W\d_]{2,}")
# Grouped digits have no upper limit, as an expiry date may follow. The lookarounds exclude decimals and hashes.
_CARD_NUMBER = re.compile(
    r"(?<!\d)(?<!\d\.)(?<![a-f\d][a-f])(?!\d{20})\d(?:[\s\u2010-\u2015-]*+\d){12,}+(?![a-f][a-f\d])"
)


def mask_text(text: str) -> tuple[str, int]:
    """Return `text` with each secret replaced by `[SECRET]`, and the number of replacements. JSON stays valid."""
    data, count = text.encode(errors="surrogatepass"), 0
    # Masking one secret can make a rule match another, and masking must be idempotent.
    while spans := _merge_spans(sorted(_find_secrets(data))):
        count += len(spans)
        data = _replace_spans(data, spans)
    return (data.decode(errors="replace") if count else text), count


def mask_excerpt(text: str) -> str:
    """Mask secrets, e-mail addresses and card-like numbers in `text`, for display in a report."""
    return _CARD_NUMBER.sub("[NUMBER]", _EMAIL_ADDRESS.sub(r"\1[EMAIL]", mask_text(text)[0]))


def mask_transcript(transcript: Transcript) -> tuple[Transcript, int]:
    """Return `transcript` with the secrets in its id, messages, tool arguments and fields masked, and their number."""
    masked_id, count = mask_text(transcript.id)
    if count:
        # Ids that differ only in a secret must stay distinct, because comparisons pair transcripts by id.
        masked_id = f"{compute_short_hash(transcript.id)} {masked_id}"

    def mask_field(text: str) -> str:
        nonlocal count
        masked_text, field_count = mask_text(text)
        count += field_count
        return masked_text

    messages = tuple(
        replace(
            message,
            content=mask_field(message.content),
            reasoning=message.reasoning and mask_field(message.reasoning),
            tool_calls=tuple(replace(call, arguments=mask_field(call.arguments)) for call in message.tool_calls),
        )
        for message in transcript.messages
    )
    fields, field_count = _mask_fields(transcript.fields)
    count += field_count
    return (replace(transcript, id=masked_id, messages=messages, fields=fields) if count else transcript), count


def _mask_fields(fields: Mapping[str, FieldValue]) -> tuple[Mapping[str, FieldValue], int]:
    """Replace each value that holds a secret. It is scanned with its key, since a name can identify a secret."""
    entries = {key: json.dumps({key: value}, ensure_ascii=False) for key, value in fields.items()}
    if not entries or not mask_text("\n".join(entries.values()))[1]:
        return fields, 0
    secret_keys = {key for key, entry in entries.items() if mask_text(entry)[1]}
    masked = {mask_text(key)[0]: MASK.decode() if key in secret_keys else value for key, value in fields.items()}
    return masked, len(secret_keys)


def _replace_spans(data: bytes, spans: list[Span]) -> bytes:
    parts, position = [], 0
    for start, end in spans:
        # A JSON number must become a string, with its quotes escaped like those of its key.
        key_end = data[start:end].isdigit() and _JSON_KEY_END.search(data, max(0, start - 40), start)
        quote = key_end[1] if key_end else b""
        parts += [data[position:start], quote, MASK, quote]
        position = end
    return b"".join([*parts, data[position:]])


def _find_secrets(data: bytes) -> Iterator[Span]:
    # In JSON text, a key can follow the two characters of "\n". The view keeps every offset.
    view = _ESCAPE.sub(lambda escape: _UNESCAPED[escape[0]], data)
    for finding in _get_scanner().scan(view) + _get_scanner().scan(_PUNCTUATION.sub(b" ", view)):
        if finding.visible or any(half in finding.rule_id for half in _SECRET_HALVES):
            start, end = finding.location["start_offset"], finding.location["end_offset"]
            if data[start:end].replace(MASK, b"").strip(b"[]SECRT"):
                yield start, end
    for rule in (_AWS_ID, _BY_PREFIX):
        for match in rule.finditer(view):
            if rule is _AWS_ID or len(_CHANGE.findall(match[1])) >= max(4, len(match[1]) // 8):
                yield match.span(1)
    yield from find_named_secrets(data)


def _merge_spans(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in spans:
        if merged and start < merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


@cache
def _get_scanner() -> Scanner:
    """Scanning makes no requests: only Kingfisher's `Validator` would, and it is never made."""
    from kingfisher_sdk import Scanner

    return Scanner(base64=False)
