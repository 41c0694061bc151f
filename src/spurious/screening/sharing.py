"""Removing transcript text from a result, for a report that is shared."""

import re
from collections.abc import Sequence
from unicodedata import normalize

from spurious.screening.result import Result, TopProbe
from spurious.transcripts.masking import mask_excerpt
from spurious.transcripts.transcript import Transcript

WITHHELD = "(withheld)"
_MIN_INDEPENDENT_RATE = 0.01
# Notes that contain only counts. Other notes may quote a file or a server.
_COUNT_ONLY_NOTE = re.compile(r"(Cut|Dropped|Masked|Removed|Replaced|The share that is missing|[\d,]+ of [\d,]+) ")


def mask_result(result: Result) -> Result:
    """Return `result` with `mask_excerpt` applied to its probe answers, transcript ids and notes."""
    probes = [probe.model_copy(update={"answer": mask_excerpt(probe.answer)}) for probe in result.probes]
    tested = [row.model_copy(update={"id": mask_excerpt(row.id)}) for row in result.tested]
    notes = [mask_excerpt(note) for note in result.notes]
    return result.model_copy(update={"probes": probes, "tested": tested, "notes": notes})


def redact_result(result: Result, transcripts: Sequence[Transcript]) -> Result:
    """Return `result` without the answers, notes and ids that may quote a transcript."""
    texts: dict[str, list[str]] = {}
    for transcript in transcripts:
        for message in transcript.messages:
            parts = [message.content, *(f"{call.name} {call.arguments}" for call in message.tool_calls)]
            texts.setdefault(transcript.source, []).extend(parts)
    folded_texts = {source: _fold_case(" ".join(parts)) for source, parts in texts.items()}
    notes = [note for note in result.notes if _COUNT_ONLY_NOTE.match(note)]
    if withheld_count := len(result.notes) - len(notes):
        notes.append(f"Withheld {withheld_count:,} of {len(result.notes):,} notes, which may quote a file or a server.")
    probes = [
        probe.model_copy(update={"answer": WITHHELD}) if _may_quote_transcript(probe, folded_texts) else probe
        for probe in result.probes
    ]
    tested = [row.model_copy(update={"id": WITHHELD, "fields": {}}) for row in result.tested]
    return mask_result(result.model_copy(update={"notes": notes, "probes": probes, "tested": tested}))


def _may_quote_transcript(probe: TopProbe, texts: dict[str, str]) -> bool:
    """Return whether a word of `probe.answer` may have been copied from `texts`, the text of each source.

    A dictionary word is exempt if the answer also occurs after a source that does not contain the word.
    """
    import simplemma

    for word in re.findall(r"[^\W_]+", _fold_case(probe.answer)):
        stem = word[: max(4, len(word) - 1)]  # "puppy" may be the singular of "puppies"
        stem_pattern = re.compile(rf"{stem}(?<![a-z]{stem})")
        matching_sources = {source for source, text in texts.items() if stem_pattern.search(text)}
        other_rates = [rate for source, rate in probe.source_rates.items() if source not in matching_sources]
        if matching_sources and not (
            max(other_rates, default=0) >= _MIN_INDEPENDENT_RATE and simplemma.is_known(word, "en")
        ):
            return True
    return False


def _fold_case(text: str) -> str:
    return normalize("NFC", text.casefold())
