"""Converting the finished screen of a format 1 run into a `ScreenRecord`."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from spurious.detector.detector import Detector, migrate_detector
from spurious.hashes import compute_short_hash
from spurious.inference.cache import ResponseCache
from spurious.inference.matrix import ResponseMatrix
from spurious.inference.migration import FORMAT_1_SCREEN
from spurious.inference.store import DamagedRowError, Store
from spurious.screening.config import ScreenConfig
from spurious.screening.cross_validation import CrossValidator, Split, make_splits
from spurious.screening.pipeline import encode_folds, encode_logits
from spurious.screening.recipes import choose_recipe
from spurious.screening.record import ScreenRecord, TranscriptFacts, hash_inputs
from spurious.screening.result import Result
from spurious.screening.selection import SelectionResult, shuffle_rows
from spurious.transcripts.transcript import Transcript

FORMAT_1_DEFAULT_CALLS = 20
_GOAL_FIELDS = ("recipe", "target", "full", "calls", "sized", "wide", "cheap", "room")


class _Format1Screen(BaseModel, frozen=True):
    seed: int
    per_source: int
    goal: dict[str, Any]
    transcripts: list[str]
    result: Result
    detector: dict[str, Any]


def convert_finished_screen(store: Store) -> tuple[ScreenRecord, dict[str, Any]] | None:
    """Return the record and the settings that go with it, or None if there is no such screen. Nothing is written.

    The result, the detector and the studies are kept. The folds were never stored, and are recomputed from the cache.
    """
    if (finished := store.get_setting(FORMAT_1_SCREEN, _Format1Screen)) is None:
        return None
    try:
        detector, config = Detector.model_validate(migrate_detector(finished.detector)), _convert_config(finished)
    except KeyError, TypeError, ValidationError:
        raise DamagedRowError(f'the setting "{FORMAT_1_SCREEN}"') from None
    result, transcripts = finished.result, _restore_transcripts(store, finished)
    screening = transcripts[: sum(source.transcripts for source in result.sources if not source.held_out)]
    is_positive = np.array([transcript.label == result.labels[0] for transcript in screening])
    questions = sorted(result.questions, key=lambda question: question.text)
    texts, order = [question.text for question in questions], shuffle_rows(screening, is_positive, config.seed)
    recipe = choose_recipe(config, order.sizes, len(questions), detector.model.read)
    rounds = recipe.stopping.rounds
    last_rounds = np.searchsorted(np.sum(rounds, axis=1), [question.transcripts for question in questions])
    is_kept = [question.status == "kept" for question in questions]
    selection = SelectionResult(rounds, order, np.where(is_kept, len(rounds), last_rounds))
    cache = ResponseCache(store, detector.model)
    matrix = selection.load_matrix(cache, screening, texts, "raw")
    validator = CrossValidator(matrix, cache, is_positive, selection, recipe)
    # Without a cross-validated figure, the screen never fetched the cells of the folds.
    _, folds = validator.fit_splits(_make_format_1_folds(validator) if result.cross_validated else [])
    holdout_queries = [(transcript, detector.cells) for transcript in transcripts[len(screening) :]]
    holdout_logits = detector.compute_logits(ResponseMatrix.load_queries(cache, holdout_queries))
    record = ScreenRecord(
        input_hash=hash_inputs(config, transcripts, len(screening), texts),
        program_hash=None,
        config=config,
        transcripts=[TranscriptFacts.from_transcript(transcript) for transcript in transcripts],
        questions=texts,
        row_order=(order.positives.tolist(), order.negatives.tolist()),
        rounds_survived=selection.rounds_survived.tolist(),
        folds=encode_folds(folds),
        logits=encode_logits(np.concatenate([validator.predict_out_of_fold(folds), holdout_logits])),
        left_out_logits=None,
        result=result,
        detector=detector,
    )
    return record, _convert_settings(store, finished, record)


def migrate_finished_screen(store: Store) -> None:
    """Commit the record of a format 1 screen, unless the store already has a current record."""
    if not ScreenRecord.has_current(store) and (converted := convert_finished_screen(store)):
        record, settings = converted
        for name, value in settings.items():
            store.set_setting(name, value)
        record.commit(store)


def _make_format_1_folds(validator: CrossValidator) -> list[Split]:
    """Format 1 assigned groups to five folds round-robin, source by source."""
    transcripts, is_positive = validator.matrix.transcripts, validator.is_positive
    order = np.lexsort((np.array([transcript.source for transcript in transcripts]), is_positive))
    ranks = {group: rank for rank, group in enumerate(dict.fromkeys(transcripts[row].group for row in order.tolist()))}
    folds = np.array([ranks[transcript.group] % 5 for transcript in transcripts])
    left_out = (np.flatnonzero(folds == fold) for fold in range(5))
    return make_splits(transcripts, is_positive, left_out, validator.testable_rows)


def _convert_config(finished: _Format1Screen) -> ScreenConfig:
    goal = finished.goal
    return ScreenConfig(
        labels=finished.result.labels,
        seed=finished.seed,
        per_source=finished.per_source,
        recipe=goal["recipe"],
        target=goal["target"],
        full=goal["full"],
        detector_calls=goal["calls"] or (128 if goal["cheap"] else FORMAT_1_DEFAULT_CALLS),
        budget_limited=goal["sized"],
        rate_limited=goal["wide"],
        zero_marginal_cost=goal["cheap"],
        max_survivors=goal["room"],
    )


def _restore_transcripts(store: Store, finished: _Format1Screen) -> list[Transcript]:
    """A later screen may have overwritten the shared rows, so sources and labels are taken from the result."""
    sources = [source for source in finished.result.sources for _ in range(source.transcripts)]
    return [
        replace(store.load_transcript(digest), source=source.name, label=source.label)
        for digest, source in zip(finished.transcripts, sources, strict=True)
    ]


def _convert_settings(store: Store, finished: _Format1Screen, record: ScreenRecord) -> dict[str, Any]:
    # Format 1 hashed the repr of a list that held its class Goal.
    goal = ", ".join(f"{name}={finished.goal[name]!a}" for name in _GOAL_FIELDS)
    questions = [question.text for question in finished.result.questions]
    suffix = " " + compute_short_hash(f"[{finished.transcripts!a}, Goal({goal}), {questions!a}]")
    new_names = {
        name: record.study_prefix + name.removeprefix("study ").removesuffix(suffix)
        for name in store.list_settings("study ")
        if name.endswith(suffix)
    }
    for name in store.list_settings("audit refit "):
        new_names[name] = f"{record.study_prefix}audit refit {name.rpartition(' ')[2]}"
    settings: dict[str, Any] = {new: store.get_setting(old, object) for old, new in new_names.items()}
    return settings | {f"reference {record.detector.model.key}": record.detector.reference}
