"""`spurious.score`."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, TextIO, Unpack

from pydantic_core import to_json, to_jsonable_python

from spurious.arguments import PathLike, parse_source_list, require_choice, require_range
from spurious.detector.detector import Detector
from spurious.files import write_atomically
from spurious.inference.cache import Query, ResponseCache
from spurious.inference.estimate import Estimate, estimate_cost
from spurious.inference.job import Job, run_job
from spurious.inference.options import InferenceOptions, parse_budget
from spurious.inference.session import Session
from spurious.models.protocol import Model, get_presumed_identity
from spurious.reporting.html import render_page
from spurious.scoring.ablation import Ablation
from spurious.scoring.grouping import GroupAccumulator, require_key
from spurious.scoring.inputs import (
    ConversationReader,
    ScoringInput,
    hash_sources,
    iter_windows,
    read_until_scorable,
    reads_stdin,
    validate_sources,
)
from spurious.scoring.paired_comparison import Observation, compare_sides
from spurious.scoring.per_turn import iter_prefixes, predict_by_turn
from spurious.scoring.prediction import MAX_BATCH_SIZE, Predictor, has_stored_score
from spurious.scoring.report import build_sections
from spurious.scoring.result import Scores
from spurious.scoring.setup import (
    make_drift_monitor,
    open_output_directory,
    open_scoring_model,
    require_same_output_mode,
    set_batch_budget,
)
from spurious.scoring.streaming import Spool, iter_ready_batches, open_spool
from spurious.scoring.summary import ScoreSummary
from spurious.screening.result import describe_missing
from spurious.transcripts.preprocessing import Window
from spurious.transcripts.transcript import Skipped

SystemChoice = Literal["auto", "drop", "keep"]


def score(
    detector: Detector | PathLike,
    transcripts: Any,
    *,
    model: str | Model | None = None,
    out: PathLike | None = None,
    window: Window = "all",
    system: SystemChoice = "auto",
    reasoning: Literal["auto", "drop", "keep"] = "auto",
    stop_early: bool = False,
    by_turn: bool = False,
    explain: bool = False,
    explain_most: int = 50,
    against: Any = None,
    group_by: str | None = None,
    jsonl: TextIO | None = None,
    mask: bool = True,
    **options: Unpack[InferenceOptions],
) -> Scores | Estimate:
    """Give every transcript its probability of the detector's first label.

    Args:
        detector: A `Detector`, a `detector.json`, or a run directory.
        transcripts: A path, a `Source`, a list of those, or a list of conversations.
        model: A model other than the detector's own, or your own `Model`.
        out: The directory for responses and `scores.json`. By default it is in the user's cache.
        window: The part of a long transcript to read.
        system: Whether to show system prompts. "auto" shows them unless the screen was told not to.
        reasoning: Whether to show the reasoning that a log holds. "auto" does what the screen did.
        stop_early: Stop asking about a transcript once its label is settled. Its probability is then less extreme.
        by_turn: Also score each conversation up to each reply.
        explain: Find the passages that give transcripts away.
        explain_most: The maximum number of transcripts to explain.
        against: Transcripts from before a change, to compare with.
        group_by: A field of the transcripts, or "source". The result has the mean probability for each value.
        jsonl: A stream to which each row is written when it is ready. The rows are then not kept.
        mask: Replace secrets with a placeholder.
        **options: The connection and budget flags, such as `base_url`, `budget` and `dry_run`.

    Returns:
        The `Scores`, or an `Estimate` for a dry run.

    Raises:
        InputError: An argument or a file cannot be used.
        Stopped: The run ended early with its work saved. The same call again resumes.
    """
    require_choice("--window", window, Window)
    require_choice("--system", system, SystemChoice)
    require_choice("--reasoning", reasoning, Literal["auto", "drop", "keep"])
    require_range("--explain-most", explain_most, 1, 1000)
    policy = parse_budget(options)
    detector = detector if isinstance(detector, Detector) else Detector.load(detector)
    sides = list(map(parse_source_list, [transcripts] if against is None else [against, transcripts]))
    validate_sources(list(chain(*sides)), detector)
    opened_model, notes = open_scoring_model(detector, model, options), list[str]()
    preparation = detector.scoring_preparation if system == "auto" else replace(detector.preparation, system=system)
    preparation = preparation if reasoning == "auto" else replace(preparation, reasoning=reasoning)
    reader = ConversationReader(detector, opened_model, preparation, window, mask, is_comparing=len(sides) > 1)
    # Every other mode needs the whole input first, and so has a whole estimate too.
    is_streaming = bool(jsonl) and reads_stdin(sides[-1]) and not (explain or len(sides) > 1 or options.get("dry_run"))
    with ExitStack() as stack:
        spools = []
        for sources in sides:
            stream = reader.read_conversations(sources, notes.append)
            head = read_until_scorable(stream)
            spools.append(stack.enter_context(open_spool(head if is_streaming else chain(head, stream))))
        if group_by is not None and not is_streaming:
            require_key(group_by, spools[-1])
        is_named, input_key = model is None or isinstance(model, str), hash_sources(sides[0], spools[0])
        opened_model, directory = open_output_directory(detector, opened_model, is_named, out, input_key, options)
        ablation = Ablation.sample_windows(detector, iter_windows(spools[-1]), explain_most) if explain else None
        before = spools[0] if len(spools) > 1 else None
        task = _ScoringTask(detector, spools[-1], before, ablation, by_turn, stop_early, group_by, jsonl, notes)

        def iter_streamed(session: Session) -> Iterator[list[ScoringInput]]:
            for batch in iter_ready_batches(stream, MAX_BATCH_SIZE) if is_streaming else ():
                batch_job = replace(job, estimate_queries=replace(task, inputs=batch).estimate_queries)
                set_batch_budget(session, policy, batch_job.estimate_total(session.model, session.store))
                yield batch

        def execute_task(session: Session) -> Scores:
            scores = task.compute_scores(session, iter_streamed(session))
            if group_by is not None:
                scores = replace(scores, page=directory / "groups.html")
                write_atomically(
                    directory / "groups.html", render_page(f"Scores by {group_by}", build_sections(scores, 0)[::-1])
                )
            write_atomically(directory / "scores.json", to_json(scores, indent=1).decode())
            return scores

        job = Job(
            "score",
            opened_model,
            directory,
            iter_windows(spools[-1]),
            task.estimate_queries,
            execute_task,
            notes,
            make_drift_monitor(detector, opened_model),
        )
        return run_job(job, options)


@dataclass(frozen=True)
class _ScoringTask:
    detector: Detector
    inputs: Spool[ScoringInput] | list[ScoringInput]
    inputs_before: Spool[ScoringInput] | None
    ablation: Ablation | None
    by_turn: bool
    stop_early: bool
    group_by: str | None
    jsonl: TextIO | None
    notes: list[str]

    def estimate_queries(self, model: Model, cache: ResponseCache) -> Estimate:
        before: Spool[ScoringInput] | list[ScoringInput] = self.inputs_before or []
        identity, cells = get_presumed_identity(model), self.detector.cells
        windows = iter_windows(
            item for item in self.inputs if before or not has_stored_score(self.detector, identity, item)
        )
        if self.by_turn:
            prefixes = (list(iter_prefixes(window))[:-1] for window in iter_windows(self.inputs))
            windows = chain(windows, chain.from_iterable(prefixes))
        queries: Iterable[Query] = ((window, cells) for window in chain(windows, iter_windows(before)))
        counts = cache.count_uncached(queries)
        if self.ablation:
            initial = cache.count_uncached(self.ablation.list_initial_queries())
            counts = chain(counts, initial, self.ablation.count_refinement_queries())
        estimate = estimate_cost(model, counts, self.detector.questions)
        return replace(estimate, transcripts=len(self.inputs) + len(before))

    def compute_scores(self, session: Session, later_batches: Iterable[list[ScoringInput]]) -> Scores:
        detector, notes = self.detector, self.notes
        require_same_output_mode(detector, session.model)
        # Scores that are compared with one another must use every probe.
        stop_early = self.stop_early and not (self.by_turn or self.inputs_before or self.group_by)
        predictor = Predictor(session, detector, stop_early, needs_contributions=bool(self.inputs_before))
        explanation, passages = self.ablation.explain_transcripts(session) if self.ablation else (None, {})
        summary, rows, observations = ScoreSummary(detector.labels), [], []
        accumulator = None if self.group_by is None else GroupAccumulator(detector, self.group_by)
        batches: Iterable[Iterable[ScoringInput]] = chain([self.inputs], later_batches)
        for batch in batches:
            for scored in predict_by_turn(predictor, batch) if self.by_turn else predictor.predict_inputs(batch):
                row, digests = scored.row, [window.digest for window in iter_windows([scored.item])]
                if explained := [passages[digest] for digest in digests if digest in passages]:
                    row = replace(row, passages=list(dict.fromkeys(chain(*explained))))
                summary.add_row(row)
                if accumulator:
                    accumulator.add_row(scored)
                if isinstance(scored.item, Skipped):
                    summary.unread_file_count += scored.item.has_unknown_count and row.doubtful
                if self.inputs_before:
                    observations.append(Observation.from_scored(scored))
                if self.jsonl is None:
                    rows.append(row)
                else:
                    print(json.dumps(to_jsonable_python(row)), file=self.jsonl, flush=True)
        comparison = None
        if self.inputs_before:
            before = list(map(Observation.from_scored, predictor.predict_inputs(self.inputs_before)))
            rows_before = [observation.row for observation in before]
            if missing_counts := sum((Counter(row.missing) for row in rows_before), Counter[str]()):
                notes.append(f"In --against, {describe_missing(missing_counts, sum(row.calls for row in rows_before))}")
            if (comparison := compare_sides(detector, before, observations)) is None:
                notes.append("No comparison is possible: the input or --against has no scored transcript.")
        if model_doubt := predictor.find_model_doubt():
            notes.append(
                f"Every score is doubtful: {model_doubt}. Screen this model or restore that one, with a new --out."
            )
        notes += summary.get_warnings()
        for note in notes:
            session.reporter.note(note)
        return Scores(
            labels=detector.labels,
            detector=detector.origin,
            transcripts=rows,
            scored=summary.scored_count,
            screened=summary.screened_count,
            doubtful=summary.doubtful_count,
            unread_files=summary.unread_file_count,
            share_positive=summary.positive_fraction,
            worst_case_share=summary.worst_case_fraction,
            accuracy=summary.balanced_accuracy,
            drifted=predictor.has_drifted,
            explanation=explanation,
            against=comparison,
            missing=dict(summary.missing_counts.most_common()),
            calls=summary.call_count + sum(part.calls for part in (explanation, comparison) if part),
            new_calls=session.new_call_count,
            dollars=session.cost_usd,
            notes=notes,
            group_by=self.group_by,
            **(vars(accumulator.compute_grouping()) if accumulator else {}),
        )
