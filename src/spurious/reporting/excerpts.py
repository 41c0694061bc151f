"""Masked transcript excerpts, and the removal of blocks that contain transcript text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from spurious.reporting.blocks import Block, Paragraph, Section, Table
from spurious.transcripts.masking import mask_excerpt
from spurious.transcripts.transcript import Transcript, get_first_prompt

_MAX_EXCERPT_CHARACTERS = 160
# Enough to include the end of a private key that starts in the excerpt.
_MAX_SCANNED_CHARACTERS = 16_000


def format_excerpt(transcript: Transcript) -> str:
    """Return the masked start of the first request and of the last reply of `transcript`."""
    prompt, reply = get_first_prompt(transcript.messages), transcript.messages[-1].content
    return f"User: {_mask_and_truncate(prompt)} Assistant: {_mask_and_truncate(reply)}"


def _mask_and_truncate(text: str) -> str:
    words = mask_excerpt(text[:_MAX_SCANNED_CHARACTERS]).split()
    is_partial = len(text) > _MAX_SCANNED_CHARACTERS
    # The last word of a partial scan may be the start of a secret that no longer matches its rule.
    if is_partial and words and len(words[-1]) < _MAX_SCANNED_CHARACTERS // 2:
        words.pop()
    line = " ".join(words)
    return line[:_MAX_EXCERPT_CHARACTERS].rstrip() + "…" if is_partial or len(line) > _MAX_EXCERPT_CHARACTERS else line


def abbreviate_text(text: str, length: int) -> str:
    """Return `text` masked and on one line, with the middle elided if the length exceeds `length`."""
    line = " ".join(mask_excerpt(text).split())
    return line if len(line) <= length else f"{line[: 2 * length // 3]} [...] {line[7 - length // 3 :]}"


def remove_quoted_blocks(section: Section) -> Section:
    return replace(section, blocks=list(_filter_quoted_blocks(section.blocks)))


def _filter_quoted_blocks(blocks: Sequence[Block]) -> Iterator[Block]:
    for block in blocks:
        if isinstance(block, Table) and block.transcript_columns:
            kept_indices = [
                index for index, heading in enumerate(block.headings) if heading not in block.transcript_columns
            ]
            headings, *rows = ([row[index] for index in kept_indices] for row in (block.headings, *block.rows))
            if kept_indices:
                yield replace(block, headings=headings, rows=rows, transcript_columns=())
        elif not (isinstance(block, Paragraph) and block.has_transcript_text):
            yield block
