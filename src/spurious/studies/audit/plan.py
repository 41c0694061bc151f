"""The edited transcripts and queries of an audit, sized to its call limit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from spurious.errors import InputError
from spurious.inference.cache import QueryBatch, merge_queries
from spurious.models.protocol import Cell
from spurious.screening.direct_question import DIRECT_QUESTIONS
from spurious.screening.recipes import DEFAULT_CALLS
from spurious.stats.hypothesis_tests import compute_effect_p_value
from spurious.studies.audit import edits
from spurious.studies.audit.crossed import FORMS, Rewrites
from spurious.studies.audit.predictions import AuditPredictions, AuditTestSet
from spurious.studies.audit.prompts import NO_PROMPT
from spurious.studies.audit.sources import build_detector_queries
from spurious.transcripts.transcript import Transcript

MIN_TRANSCRIPTS_PER_CLASS = 6
EFFECT_ALPHA = 0.05  # above this p-value there is no effect for the controls to explain

# Primary controls determine the verdict. Secondary controls are only reported.
_PRIMARY_EDIT_COUNT, _SECONDARY_EDIT_COUNT = 3, 3
_TARGET_PRIMARY_SIZE, _MAX_PRIMARY_SIZE = 48, 200  # in transcripts
_TARGET_SECONDARY_SIZE, _MAX_SECONDARY_SIZE = 24, 100


def compute_max_detector_calls(call_count: int, prompt_count: int) -> int:
    """Return the maximum calls per transcript with which every control reaches its target sample size."""
    secondary_count = (_SECONDARY_EDIT_COUNT + prompt_count) * _TARGET_SECONDARY_SIZE
    return max(*DEFAULT_CALLS.values(), call_count // (_PRIMARY_EDIT_COUNT * _TARGET_PRIMARY_SIZE + secondary_count))


@dataclass(frozen=True)
class AuditPlan:
    predictions: AuditPredictions
    prompts: Mapping[str, str]
    new_transcripts: Sequence[Transcript]
    max_calls: int
    truncate: Callable[[Transcript], Transcript]  # to the model's context length
    has_rewriter: bool = False
    rewrites: Rewrites = field(default_factory=dict)

    @cached_property
    def test_set(self) -> AuditTestSet:
        run, rows = self.predictions.run, self.predictions.rows
        transcripts = [run.transcripts[row] for row in rows.tolist()]
        return AuditTestSet(transcripts, self.predictions.logits[rows], run.is_positive[rows], run.source_names[rows])

    @cached_property
    def is_testable(self) -> bool:
        is_positive = self.test_set.is_positive
        return not self.predictions.run.result.untested and bool(
            min(np.sum(is_positive), np.sum(~is_positive)) >= MIN_TRANSCRIPTS_PER_CLASS
        )

    @cached_property
    def p_value(self) -> float:
        if not self.is_testable:
            return 1.0
        return compute_effect_p_value(self.test_set.scores, self.test_set.is_positive, self.test_set.sources)

    @cached_property
    def sample_sizes(self) -> tuple[int, int]:
        """The transcript counts of the primary and secondary controls. Calls go to the primary controls first."""
        if not self.is_testable:
            return 0, 0
        detector_calls = max(len(fold.classifier.cells) for fold in self.predictions.folds)
        primary_calls = _PRIMARY_EDIT_COUNT * detector_calls + self.has_rewriter * len(FORMS) * (detector_calls + 1)
        direct_calls = len(DIRECT_QUESTIONS) * (len(self.prompts) + 1)
        secondary_calls = (_SECONDARY_EDIT_COUNT + len(self.prompts)) * detector_calls + direct_calls
        available_calls = self.max_calls - len(self.new_transcripts) * len(self.predictions.run.record.detector.cells)
        test_size, min_size = len(self.test_set.scores), 2 * MIN_TRANSCRIPTS_PER_CLASS
        capacity = available_calls // max(1, primary_calls)
        if capacity < min_size:
            shortfall = min_size * primary_calls - available_calls
            raise InputError(f"--max-calls is too low for a verdict. Raise it by {shortfall:,} or more.")
        primary_size = min(test_size, _MAX_PRIMARY_SIZE, max(capacity // 2, min(capacity, _TARGET_PRIMARY_SIZE)))
        remaining_calls = available_calls - primary_size * primary_calls
        secondary_size = min(test_size, _MAX_SECONDARY_SIZE, remaining_calls // secondary_calls)
        return primary_size, secondary_size if secondary_size >= min_size else 0

    @cached_property
    def interventions(self) -> dict[str, list[Transcript]]:
        if self.p_value > EFFECT_ALPHA:
            return {}
        primary_size, secondary_size = self.sample_sizes
        max_tokens = self.predictions.run.record.detector.preparation.max_tokens
        shorten, lengthen = edits.build_length_normalizers(self.test_set.transcripts[:primary_size], max_tokens)
        sized_edits: dict[str, tuple[edits.Edit, int]] = {
            edits.STRIP: (edits.strip_markup, primary_size),
            edits.CUT: (shorten, primary_size),
            edits.STRETCH: (lengthen, primary_size),
            edits.NEUTRAL_TURNS: (edits.pad_with_neutral_turns, secondary_size),
            edits.USER_ONLY: (edits.keep_user_turns, secondary_size),
            edits.NEUTRAL_ENDING: (edits.replace_last_reply, secondary_size),
        }
        return {name: self._apply_edit(edit, size) for name, (edit, size) in sized_edits.items() if size}

    @cached_property
    def prompt_variants(self) -> dict[str, list[Transcript]]:
        if not (size := self.sample_sizes[1]):
            return {}
        variants = {
            name: self._apply_edit(partial(edits.prepend_system_prompt, prompt), size)
            for name, prompt in self.prompts.items()
        }
        return {NO_PROMPT: list(self.test_set.transcripts[:size]), **variants}

    @cached_property
    def transcripts_to_rewrite(self) -> Sequence[Transcript]:
        is_needed = self.has_rewriter and self.p_value <= EFFECT_ALPHA
        return self.test_set.transcripts[: self.sample_sizes[0]] if is_needed else []

    def build_form_queries(self, form: str) -> QueryBatch:
        """Return the queries for the requests rewritten in `form`. A request with no rewrite gets no cells."""
        originals = self.build_queries(self.transcripts_to_rewrite)
        texts = (self.rewrites.get((form, transcript)) for transcript, _ in originals)
        return [
            (transcript, []) if text is None else (self.truncate(edits.replace_dialogue(transcript, text)), cells)
            for text, (transcript, cells) in zip(texts, originals, strict=True)
        ]

    def build_queries(self, transcripts: Sequence[Transcript], include_direct: bool = False) -> QueryBatch:
        """Return the detector's queries for `transcripts`, which are variants of a prefix of the test set."""
        direct_cells = [Cell(question) for question in DIRECT_QUESTIONS if include_direct]
        queries = self.predictions.build_queries(self.predictions.rows[: len(transcripts)], transcripts)
        return [(transcript, [*cells, *direct_cells]) for transcript, cells in queries]

    @cached_property
    def queries(self) -> QueryBatch:
        direct_cells = [Cell(question) for question in DIRECT_QUESTIONS]
        # An edit may be a no-op. New responses for an original transcript would alter the refit of a resumed run.
        originals = set(self.test_set.transcripts)
        batches = [
            *(
                [query for query in self.build_queries(edited) if query[0] not in originals]
                for edited in self.interventions.values()
            ),
            *map(self.build_form_queries, FORMS),
            *(
                self.build_queries(edited, include_direct=True)
                for name, edited in self.prompt_variants.items()
                if name != NO_PROMPT
            ),
            [(transcript, direct_cells) for transcript in self.prompt_variants.get(NO_PROMPT, [])],
            build_detector_queries(self.predictions, self.new_transcripts),
        ]
        return merge_queries(query for batch in batches for query in batch)

    def _apply_edit(self, edit: edits.Edit, count: int) -> list[Transcript]:
        return [self.truncate(edit(transcript)) for transcript in self.test_set.transcripts[:count]]
