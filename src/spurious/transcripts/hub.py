"""Public datasets: the short names, and streaming from Hugging Face."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from spurious.errors import InputError, build_missing_extra_error
from spurious.transcripts.records import FileLocation, RawConversation, find_conversations
from spurious.transcripts.transcript import Skipped

_PREFIXES = ("hf://datasets/", "hf:")


@dataclass(frozen=True)
class DatasetReference:
    path: str
    config: str | None = None
    split: str | None = None
    max_conversations: int | None = None  # so that sampling does not download gigabytes


@dataclass(frozen=True)
class ReferenceOrigin:
    """Every row of a reference source's files. They have model replies, which the benchmark's dataset does not."""

    source_name: str


Dataset = DatasetReference | ReferenceOrigin

REAL_USE_DATASETS: dict[str, Dataset] = {
    "wildchat": DatasetReference("allenai/WildChat-1M", None, "train", 5000),
    "sharegpt": DatasetReference("theblackcat102/sharegpt-english", None, "train", 5000),
    "swe-chat": DatasetReference("SALT-NLP/SWE-chat", "conversations", "train", 500),
}
EVALUATION_DATASETS: dict[str, Dataset] = {
    # Its authors ask that the items not be published, so only their gated dataset is read. It has no model replies.
    "gpqa": DatasetReference("Idavidrein/gpqa", "gpqa_diamond", "train"),
    "gsm8k": ReferenceOrigin("gsm8k"),
    "humaneval": ReferenceOrigin("humaneval"),
    "swe-smith": DatasetReference("SWE-bench/SWE-smith-trajectories", None, "tool", 500),
}
NAMED_DATASETS = REAL_USE_DATASETS | EVALUATION_DATASETS


def format_dataset_names(datasets: dict[str, Dataset]) -> str:
    return ", ".join(f"@{name}" for name in datasets)


def parse_dataset_reference(reference: str) -> Dataset | None:
    """Parse `@name` or `hf:OWNER/NAME[:CONFIG[:SPLIT]]`. Return None if `reference` is a path."""
    if os.access(reference, os.F_OK):
        return None
    if reference.startswith("@"):
        if reference[1:].lower() not in NAMED_DATASETS:
            raise InputError(
                f"There is no public source {reference}. "
                f"Choose from @reference, {format_dataset_names(NAMED_DATASETS)}."
            )
        return NAMED_DATASETS[reference[1:].lower()]
    prefix = next((prefix for prefix in _PREFIXES if reference.startswith(prefix)), None)
    if prefix is None:
        return None
    path, config, split, *_ = (*reference.removeprefix(prefix).split(":"), "", "")
    return DatasetReference(path, config or None, split or None)


def read_dataset(dataset: Dataset, name: str) -> Iterator[RawConversation | Skipped]:
    if isinstance(dataset, ReferenceOrigin):
        from spurious.transcripts.reference import suite

        return suite.read_all_rows(suite.find_source(dataset.source_name))
    return islice(
        find_conversations(
            enumerate(_stream_rows(dataset), 1),
            FileLocation(dataset.path, name, "row", is_partial=dataset.max_conversations is not None),
        ),
        dataset.max_conversations,
    )


def _stream_rows(dataset: DatasetReference) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise build_missing_extra_error(f"Reading {dataset.path}", "data") from None
    try:
        rows = datasets.load_dataset(dataset.path, dataset.config, split=dataset.split, streaming=True)
        if isinstance(rows, dict):
            rows = rows["train"] if "train" in rows else next(iter(rows.values()))
        yield from rows
    except Exception as error:  # The library, the hub's client and the network raise unrelated exceptions.
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise InputError(
            f"Cannot read the dataset {dataset.path}: {cause}. If it is gated, accept its terms and set HF_TOKEN."
        ) from error
