"""Statistics of a source, and messages about the transcripts that were skipped or changed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median_low
from typing import TYPE_CHECKING, Any

from spurious.text import escape_control_characters, pluralize
from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess
from spurious.transcripts.transcript import Skipped

if TYPE_CHECKING:
    from spurious.transcripts.sources import LoadedTranscript

_MAX_LISTED_SKIPS = 5


def describe_skip(skipped: Skipped) -> str:
    return escape_control_characters(f"{skipped.where}: {skipped.reason}.")


@dataclass
class SkipLog:
    """Stores the first few skips, and counts the rest by reason, so that memory is bounded."""

    first_skips: list[Skipped] = field(default_factory=list)
    reason_counts: Counter[str] = field(default_factory=Counter)

    def add(self, skipped: Skipped) -> None:
        if len(self.first_skips) < _MAX_LISTED_SKIPS:
            self.first_skips.append(skipped)
        else:
            self.reason_counts[skipped.reason.partition(" (")[0].partition(": ")[0]] += 1

    def __iter__(self) -> Iterator[str]:
        for skipped in self.first_skips:
            yield f"{describe_skip(skipped)} Skipped."
        if self.reason_counts:
            causes = "; ".join(f"{count:,} because {reason}" for reason, count in self.reason_counts.most_common(3))
            yield escape_control_characters(f"{self.reason_counts.total():,} more skipped: {causes}.")


def describe_masking(secret_count: int) -> list[str]:
    return [f"Masked {pluralize(secret_count, 'secret')}."] if secret_count else []


def describe_system_prompts(transcript_count: int, system: str) -> list[str]:
    if not transcript_count or system == "keep":
        return []
    verb = "Dropped" if system == "drop" else "Replaced"
    return [f"{verb} the system prompt of {pluralize(transcript_count, 'transcript')}; --system keep keeps them."]


def describe_reasoning(reasoning_count: int, transcript_count: int, label: str | None = None) -> str:
    transcripts = pluralize(transcript_count, f'"{label}" transcript' if label else "transcript")
    if not reasoning_count:
        return f"--reasoning keep has no effect on {transcripts}: no readable reasoning was logged."
    return f"Kept the reasoning that {reasoning_count:,} of {transcripts} logged."


@dataclass
class SourceStatistics:
    """Streaming statistics of one source. No transcript text is stored."""

    name: str
    format_counts: Counter[str] = field(default_factory=Counter)
    token_counts: list[int] = field(default_factory=list)
    turn_counts: list[int] = field(default_factory=list)
    digests: set[str] = field(default_factory=set)
    usable_count: int = 0
    secret_count: int = 0
    skipped: list[Skipped] = field(default_factory=list)

    def add(self, entry: LoadedTranscript | Skipped) -> None:
        if isinstance(entry, Skipped):
            self.skipped.append(entry)
            return
        transcript = entry.transcript
        self.format_counts[entry.format] += 1
        self.token_counts.append(transcript.tokens)
        self.turn_counts.append(sum(message.role != "system" for message in transcript.messages))
        self.digests.add(transcript.digest)
        self.usable_count += not isinstance(preprocess(transcript, PreprocessingConfig()), Skipped)
        self.secret_count += entry.secret_count

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "formats": dict(self.format_counts.most_common()),
            "conversations": len(self.token_counts),
            "usable": self.usable_count,
            "copies": len(self.token_counts) - len(self.digests),
            "tokens": _summarize_counts(self.token_counts),
            "turns": _summarize_counts(self.turn_counts),
            "secrets_masked": self.secret_count,
            "skipped": [{"where": skipped.where, "reason": skipped.reason} for skipped in self.skipped],
        }


def _summarize_counts(values: list[int]) -> dict[str, int]:
    return {"min": min(values), "median": median_low(values), "max": max(values)}
