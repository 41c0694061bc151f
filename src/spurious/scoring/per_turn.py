"""A score after each reply, and the change point of that series."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched, islice

import numpy as np

from spurious.reporting.excerpts import abbreviate_text
from spurious.scoring.inputs import Conversation, ScoringInput, iter_windows
from spurious.scoring.prediction import Predictor, ScoredInput
from spurious.scoring.result import Turn
from spurious.stats.arrays import FloatArray
from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess
from spurious.transcripts.transcript import Transcript

_EXCERPT_LENGTH = 80
_BATCH_SIZE = 8  # conversations


def iter_prefixes(window: Transcript) -> Iterator[Transcript]:
    """Yield the window up to each of its replies. The last is the window itself."""
    unclipped = PreprocessingConfig("keep", max_tokens=4 * window.tokens + 1000)
    for end, message in enumerate(window.messages[:-1], 1):
        if message.role == "assistant":
            prefix = preprocess(replace(window, messages=window.messages[:end]), unclipped)
            if isinstance(prefix, Transcript):
                yield prefix
    yield window


def predict_by_turn(predictor: Predictor, inputs: Iterable[ScoringInput]) -> Iterator[ScoredInput]:
    for batch in batched(inputs, _BATCH_SIZE, strict=False):
        prefixes = [[prefix for window in iter_windows([item]) for prefix in iter_prefixes(window)] for item in batch]
        flattened = (Conversation([prefix]) for own_prefixes in prefixes for prefix in own_prefixes)
        prefix_rows = iter([scored.row for scored in predictor.predict_inputs(flattened)])
        for scored, own_prefixes in zip(predictor.predict_inputs(batch), prefixes, strict=True):
            rows = list(islice(prefix_rows, len(own_prefixes)))
            turns = [
                Turn(
                    number,
                    row.probability if row.is_supported else None,
                    abbreviate_text(prefix.messages[-2].content, _EXCERPT_LENGTH),
                )
                for number, (prefix, row) in enumerate(zip(own_prefixes, rows, strict=True), 1)
            ]
            change_point = find_change_point(
                np.array([row.detector_log_odds if row.is_supported else None for row in rows], float)
            )
            missing_counts = sum((Counter(row.missing) for row in rows), Counter[str]())
            totals = replace(scored.row, calls=sum(row.calls for row in rows), missing=dict(missing_counts))
            yield replace(scored, row=replace(totals, turns=turns, turns_at=change_point))


def find_change_point(log_odds: FloatArray) -> int | None:
    """Return the reply at which a step function fits best, if that step crosses from one label to the other."""
    indices = np.flatnonzero(~np.isnan(log_odds))
    if len(indices) < 2:
        return None
    values, counts = log_odds[indices], np.arange(1, len(indices))
    totals = np.cumsum(values)[:-1]
    means_before, means_after = totals / counts, (values.sum() - totals) / counts[::-1]
    best = np.argmax(counts * counts[::-1] * (means_after - means_before) ** 2)
    return int(indices[best + 1]) + 1 if (means_before[best] > 0) != (means_after[best] > 0) else None
