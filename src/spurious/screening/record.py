"""The immutable record of a completed screen. Responses are shared between screens; everything here is not."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from typing import Self

import numpy as np
from pydantic import BaseModel

from spurious.detector.classifier import Classifier
from spurious.detector.detector import Detector
from spurious.hashes import compute_short_hash
from spurious.inference.store import DamagedRowError, Store
from spurious.screening.config import ScreenConfig
from spurious.screening.result import Result
from spurious.transcripts.transcript import Transcript

_CURRENT_SETTING = "current screen"
_RECORD_PREFIX = "screen record "


class TranscriptFacts(BaseModel, frozen=True):
    """A transcript without its messages, which the store holds under `digest`."""

    digest: str
    id: str
    source: str
    label: str | None
    group: str
    share_read: float
    family: str = ""  # empty in a record of format 2, where each source was its own

    @classmethod
    def from_transcript(cls, transcript: Transcript) -> Self:
        return cls.model_validate(transcript, from_attributes=True)

    def load_transcript(self, store: Store) -> Transcript:
        return replace(store.load_transcript(self.digest), **self.model_dump(exclude={"digest"}))


class FoldRecord(BaseModel, frozen=True):
    train: list[int]
    test: list[int]
    classifier: Classifier


class ScreenRecord(BaseModel, frozen=True):
    input_hash: str  # from `hash_inputs`
    program_hash: str | None  # None if it was migrated from format 1
    config: ScreenConfig
    transcripts: list[TranscriptFacts]  # the screening transcripts, then the hold-out
    questions: list[str]  # in an order that does not depend on any response
    row_order: tuple[list[int], list[int]]  # in which selection read the positive and the negative rows
    rounds_survived: list[int]  # by each question
    folds: list[FoldRecord]
    logits: list[float | None]  # of each transcript: out-of-fold, or the detector's on the hold-out
    left_out_logits: list[float | None] | None  # of each screening transcript, with its source left out of selection
    answer_masses: list[float] | None = None  # of each transcript; None in a record of format 2
    result: Result
    detector: Detector
    version: str | None = None  # of the package that made it; None in a record of format 2

    @property
    def study_prefix(self) -> str:
        """The start of the names of its studies. Screens with the same inputs and the same weights share them."""
        weights = [(probe.question, np.round(probe.weights, 4).tolist()) for probe in self.detector.probes]
        return f"study of {compute_short_hash(ascii([self.input_hash, weights]))} "

    @staticmethod
    def has_current(store: Store) -> bool:
        return bool(store.list_settings(_CURRENT_SETTING))

    @classmethod
    def load_current(cls, store: Store) -> Self | None:
        name = store.get_setting(_CURRENT_SETTING, str)
        return cls._load(store, name) if name else None

    @classmethod
    def find_latest(cls, store: Store, input_hash: str) -> Self | None:
        """Return the latest record of `input_hash`. A damaged one is skipped, since the screen can be recomputed."""
        for name in reversed(store.list_settings(f"{_RECORD_PREFIX}{input_hash} ")):
            with suppress(DamagedRowError):
                return cls._load(store, name)
        return None

    @classmethod
    def _load(cls, store: Store, name: str) -> Self:
        with suppress(DamagedRowError):
            if record := store.get_setting(name, cls):
                return record
        raise DamagedRowError("the record of its screen", "Run the same screen command again to recompute it")

    def commit(self, store: Store) -> None:
        """Store this record under the hash of its content, and make it the current one."""
        name = f"{_RECORD_PREFIX}{self.input_hash} {compute_short_hash(self.model_dump_json())}"
        store.set_setting(name, self)
        store.set_setting(_CURRENT_SETTING, name)


def hash_inputs(
    config: ScreenConfig,
    transcripts: Sequence[Transcript | TranscriptFacts],
    screening_count: int,
    questions: Sequence[str],
) -> str:
    """Hash what a screen computes from. Groups count as a partition, whatever their ids."""
    group_indices: dict[str, int] = {}
    rows = [
        (row.digest, row.id, row.source, row.label, group_indices.setdefault(row.group, len(group_indices)))
        for row in transcripts
    ]
    settings = astuple(replace(config, max_survivors=None))
    families = sorted({(row.source, row.family) for row in transcripts if row.family not in ("", row.source)})
    return compute_short_hash(json.dumps([settings, rows, screening_count, sorted(questions), *families]))
