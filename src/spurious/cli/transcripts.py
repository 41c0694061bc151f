"""`spurious transcripts`: summarize or convert logs."""

import json
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spurious.cli.options import Reasoning, parse_sources
from spurious.errors import InputError

if TYPE_CHECKING:
    from spurious.transcripts.reference.manifest import ReferenceSource


def transcripts(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...", help="Files, directories, @reference, @name or hf:OWNER/NAME.", show_default=False
        ),
    ],
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print every conversation in OpenAI chat form.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as one JSON object.")] = False,
    mask: Annotated[bool, typer.Option(help="Replace keys and tokens with a placeholder.")] = True,
    reasoning: Reasoning = "drop",
) -> None:
    """Summarize the conversations in logs, and list the skipped records."""
    from spurious.transcripts.diagnostics import SkipLog, SourceStatistics, describe_masking
    from spurious.transcripts.reasoning import drop_reasoning, separate_reasoning
    from spurious.transcripts.sources import (
        LoadedTranscript,
        convert_to_row,
        parse_reference_name,
        read_sources,
        validate_source_paths,
    )

    if jsonl and as_json:
        raise InputError("--jsonl prints the conversations and --json their summary. Choose one.")
    if reasoning == "keep" and not jsonl:
        raise InputError("--reasoning keep changes only what --jsonl prints. Add --jsonl.")
    summaries: list[dict[str, Any]] = []
    sources, secret_count = [], 0
    for source in parse_sources(paths):
        if jsonl or parse_reference_name(source.data) != "":
            sources.append(source)
        else:  # The terms can be read before anything is downloaded.
            from spurious.transcripts.reference.suite import list_sources

            summaries += map(_summarize_origin, list_sources(source.label))
    for source in validate_source_paths(sources):
        summary, skips = SourceStatistics(source.name or ""), SkipLog()
        for entry in read_sources([source], mask):
            if not jsonl:
                summary.add(entry)
            if not isinstance(entry, LoadedTranscript):
                skips.add(entry)
                continue
            secret_count += entry.secret_count
            if jsonl:
                # ASCII JSON holds no control code, and no U+2028 at which another reader might split the line.
                messages = separate_reasoning(entry.transcript.messages)
                shown = tuple(messages if reasoning == "keep" else map(drop_reasoning, messages))
                print(json.dumps(convert_to_row(replace(entry.transcript, messages=shown))))
        for note in skips:
            print(note, file=sys.stderr)
        if not jsonl:
            summaries.append(summary.to_json())
    for note in describe_masking(secret_count):
        print(note, file=sys.stderr)
    if as_json:
        print(json.dumps({"conversations": sum(row["conversations"] for row in summaries), "sources": summaries}))
    elif not jsonl:
        print("\n\n".join((_format_origin if "licence" in row else _format_summary)(row) for row in summaries))


def _summarize_origin(source: ReferenceSource) -> dict[str, Any]:
    repository_url = f"https://github.com/{source.repository}"
    return source.model_dump(
        include={"name", "label", "family", "shape", "kind", "description", "credit", "licence"}
    ) | {
        "conversations": sum(len(file.rows) for file in source.files),
        "bytes": sum(file.size for file in source.required_files),
        "origin": f"{repository_url}/tree/{source.commit}",
        "terms": f"{repository_url}/blob/{source.licence_commit or source.commit}/{source.licence_path}",
    }


def _format_origin(summary: dict[str, Any]) -> str:
    return (
        "{name} ({label}, {shape}, family {family})\n"
        "  content  {description}\n"
        "  rows     {conversations}, from {bytes:,} bytes\n"
        "  credit   {credit}\n"
        "  origin   {origin}\n"
        "  licence  {licence}, {terms}"
    ).format(**summary)


def _format_summary(summary: dict[str, Any]) -> str:
    formats, range_template = summary["formats"], "median {median:,}, from {min:,} to {max:,}"
    return "\n".join(
        [
            summary["name"],
            f"  format      {', '.join(f'{name} ({count:,})' for name, count in formats.items())}",
            f"  total       {summary['conversations']:,}",
            f"  usable      {summary['usable']:,} with a reply to a user message",
            f"  duplicates  {summary['copies']:,}",
            f"  skipped     {len(summary['skipped']):,}",
            f"  tokens      {range_template.format(**summary['tokens'])}",
            f"  turns       {range_template.format(**summary['turns'])}",
        ]
    )
