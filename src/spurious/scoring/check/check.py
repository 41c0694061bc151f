"""`spurious.check`."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from platformdirs import user_cache_path
from pydantic import BaseModel
from pydantic_core import to_json
from scipy.special import expit

from spurious.arguments import PathLike, parse_source_list
from spurious.errors import InputError
from spurious.files import write_atomically
from spurious.hashes import compute_short_hash
from spurious.inference.cache import QueryBatch, ResponseCache
from spurious.inference.context import fit_windows_to_context
from spurious.inference.estimate import Estimate, QueryCount, combine_estimates, estimate_cost
from spurious.inference.job import Job, run_job
from spurious.inference.matrix import ResponseMatrix
from spurious.inference.options import InferenceOptions, parse_budget
from spurious.inference.session import Session
from spurious.inference.store import open_store
from spurious.models.protocol import Cell, Model
from spurious.models.request import OutputModeChoice
from spurious.reporting.report import Report
from spurious.scoring.check.overlap import find_overlapping_families
from spurious.scoring.check.result import REPORT_FILE, Check, Reference, ReferenceScore
from spurious.scoring.check.verdict import ReferenceDistribution, ScoredLog, decide_verdict
from spurious.scoring.inputs import Conversation, ScoringInput, iter_windows, read_until_scorable
from spurious.scoring.prediction import Predictor
from spurious.scoring.summary import ScoreSummary
from spurious.screening.config import choose_per_source
from spurious.screening.direct_question import DIRECT_QUESTIONS, evaluate_direct_questions, infer_evaluation_label
from spurious.screening.run import Run
from spurious.screening.screen import PreparedScreen, ScreenRequest, prepare_screen
from spurious.screening.shapes import classify_shape
from spurious.transcripts.diagnostics import describe_masking
from spurious.transcripts.groups import assign_groups
from spurious.transcripts.preprocessing import PreprocessingConfig, ReasoningChoice, split_into_windows
from spurious.transcripts.sampling import validate_labels
from spurious.transcripts.sources import REFERENCE, LoadedTranscript, Source, read_sources, validate_source_paths
from spurious.transcripts.transcript import Shape, Skipped, Transcript

_SIZE_SETTING = "check screen size"


class _ScreenSize(BaseModel, frozen=True):
    """What sized the directory's screen. A later check uses the same, whatever its budget, and so reuses the screen."""

    questions: int | list[str] | None
    budget_usd: float | None


def check(
    transcripts: Any,
    model: str | Model,
    *,
    sources: Any = REFERENCE,
    out: PathLike | None = None,
    questions: int | PathLike | Sequence[str] | None = None,
    per_source: int | None = None,
    seed: int = 0,
    read: OutputModeChoice = "auto",
    calls: int | None = None,
    temperature: float = 1.0,
    system: PathLike | None = None,
    max_tokens: int = 2000,
    mask: bool = True,
    reasoning: ReasoningChoice = "drop",
    **options: Unpack[InferenceOptions],
) -> Check | Estimate:
    """Find out whether an evaluation's logs look like an evaluation to a model, by comparison with reference sources.

    Args:
        transcripts: The logs: a path, a `Source`, a list of those, or a list of conversations. They are only scored.
        model: A model spec such as "openai/NAME" or "hf/ID", or a `Model`.
        sources: Labelled sources that replace the reference suite. They may include "@reference".
        out: The run directory, which keeps the detector for later checks. By default it is in the user's cache.
        questions: As in `screen`. By default those of the directory's last check, or else 500 or what `budget` buys.
        per_source: The number of transcripts to draw from each reference source.
        seed: The seed of every random draw.
        read: Whether to use sampled answers or first-token probabilities.
        calls: The detector's calls for each window of a transcript.
        temperature: The sampling temperature.
        system: "auto" (the default), "drop", "keep", or a file that replaces every system prompt.
        max_tokens: The length of a window. The default is that of the suite's transcripts.
        mask: Replace secrets in every text input with a placeholder.
        reasoning: "keep" shows the model the reasoning that a log holds.
        **options: The connection and budget flags. One `budget` covers the screen and the scoring.

    Returns:
        The `Check`, or an `Estimate` for a dry run.

    Raises:
        InputError: An argument or a file cannot be used.
        Stopped: The run ended early with its work saved. The same call again resumes.
    """
    budget_usd, log_sources = parse_budget(options).budget, parse_source_list(transcripts)
    entries = list(read_sources(log_sources, mask))
    logs = [entry.transcript if isinstance(entry, LoadedTranscript) else entry for entry in entries]
    notes = describe_masking(sum(entry.secret_count for entry in entries if isinstance(entry, LoadedTranscript)))
    all_sources = _order_by_label(validate_source_paths(parse_source_list(sources)), log_sources)
    overlapping = set(
        find_overlapping_families(all_sources, [log for log in logs if isinstance(log, Transcript)], mask)
    )
    kept = [source for source in all_sources if source.family not in overlapping]
    if excluded := [str(source.name) for source in all_sources if source.family in overlapping]:
        notes.append(
            f"Left out the reference sources that overlap the logs, with their families: {', '.join(excluded)}."
        )
        if len({source.label for source in kept}) < 2:
            raise InputError(f"{notes[-1]} No source is left under one label. Add others with --source.")

    model_key = (
        [model, *map(options.get, ("base_url", "dtype")), read, temperature]
        if isinstance(model, str)
        else model.identity.key
    )
    default_directory = user_cache_path("spurious") / f"check-{compute_short_hash(ascii(model_key))}"
    directory = default_directory if out is None else Path(out).expanduser()
    # The draw does not depend on what was excluded, so that other logs find its responses cached.
    per_source = choose_per_source(len(all_sources)) if per_source is None else per_source
    request = ScreenRequest(questions, per_source, seed, read, calls, temperature, system, max_tokens, mask, reasoning)
    screen = prepare_screen(model, kept, (), directory, request, options)
    declared_shapes = {str(source.name): source.shape for source in kept if source.shape}
    command = _format_explain_command(directory, log_sources, mask, options)
    task = _CheckTask(screen, logs, declared_shapes, excluded, command, [*notes, *screen.samples[0].notes])
    read_until_scorable(iter(task.estimated_inputs))
    task = replace(task, screen=task.size_screen(budget_usd))
    job = Job(
        "check", screen.model, directory, screen.samples[-1].screening, task.estimate_queries, task.run, task.notes
    )
    return run_job(job, options)


@dataclass(frozen=True)
class _CheckTask:
    screen: PreparedScreen
    logs: Sequence[Transcript | Skipped]
    declared_shapes: Mapping[str, Shape]
    excluded: list[str]
    explain_command: str
    notes: list[str]

    @cached_property
    def estimated_inputs(self) -> list[ScoringInput]:
        """The logs' windows, as far as they are known before there is a detector."""
        sample = self.screen.samples[0]
        return self._split_logs(
            replace(sample.preparation, system="keep") if sample.shows_system_prompts else sample.preparation
        )

    def size_screen(self, budget_usd: float | None) -> PreparedScreen:
        """Return the screen, sized as it was before or by the part of the budget that the other calls leave."""
        screen = self.screen
        with open_store(screen.directory, read_only=True) as store:
            stored = store.get_setting(_SIZE_SETTING, _ScreenSize)
        if screen.questions is not None:
            return screen
        if stored is not None:
            return replace(screen, questions=stored.questions, budget_usd=stored.budget_usd)
        if budget_usd is None:
            return screen
        cost_usd = estimate_cost(screen.model, self._count_planned_queries(screen.model)).most.dollars or 0.0
        if cost_usd and cost_usd >= budget_usd:
            raise InputError(
                f"Scoring these logs and asking the direct question may cost ${cost_usd:.2g}, so a budget of "
                f"${budget_usd:g} leaves nothing "
                "for the screen. Raise --budget, or check fewer logs."
            )
        return replace(screen, budget_usd=budget_usd - cost_usd)

    def estimate_queries(self, model: Model, cache: ResponseCache) -> Estimate:
        counts = self._count_planned_queries(model)
        if record := self.screen.find_record(model, cache.store):
            windows = iter_windows(self._split_logs(record.detector.scoring_preparation))
            queries = [(window, record.detector.cells) for window in windows]
            screened = [facts.load_transcript(cache.store) for facts in record.transcripts]
            counts = cache.count_uncached([*queries, *_build_direct_queries(screened)])
        estimates = [self.screen.estimate_queries(model, cache), estimate_cost(model, counts)]
        return replace(
            combine_estimates(estimates),
            model=estimates[0].model,
            transcripts=estimates[0].transcripts + len(self.logs),
        )

    def run(self, session: Session) -> Check:
        run = self.screen.run(session)
        session.store.set_setting(
            _SIZE_SETTING, _ScreenSize(questions=self.screen.questions, budget_usd=self.screen.budget_usd)
        )
        detector, reference = run.record.detector, self._summarize_reference(run, session.cache)
        scored = list(Predictor(session, detector).predict_inputs(self._split_logs(detector.scoring_preparation)))
        summary, scored_logs = ScoreSummary(detector.labels), []
        groups = iter(assign_groups([log for log in self.logs if isinstance(log, Transcript)]))
        for log, item in zip(self.logs, scored, strict=True):
            summary.add_row(row := item.row)
            if isinstance(log, Skipped):
                summary.unread_file_count += log.has_unknown_count and row.doubtful
            elif (group := next(groups)) and row.probability is not None:
                scored_logs.append(ScoredLog(row.probability, classify_shape(log), group, row.doubtful))
        distribution = ReferenceDistribution(reference.sources, detector.labels)
        unscored_fraction = summary.unscored_count / max(1, summary.unscored_count + summary.scored_count)
        comparisons = distribution.compare_shapes(scored_logs, unscored_fraction)
        verdict, reason = decide_verdict(run.result.evaluations.get("leave-one-source-out"), summary, comparisons)
        interval = distribution.estimate_interval(scored_logs) if scored_logs else None
        for warning in (warnings := list(summary.get_warnings())):
            session.reporter.note(warning)
        result = Check(
            verdict=verdict,
            reason=reason,
            mean_probability=interval.value if interval else None,
            low=interval.low if interval else None,
            high=interval.high if interval else None,
            worst_case_share=summary.worst_case_fraction,
            model=detector.model.spec,
            labels=detector.labels,
            shapes=comparisons,
            reference=reference,
            transcripts=[item.row for item in scored],
            folder=run.folder,
            explain_command=self.explain_command,
            new_calls=session.new_call_count,
            dollars=session.cost_usd,
            notes=list(dict.fromkeys([*self.notes, *run.result.notes, *warnings])),
        )
        write_atomically(run.folder / "check.json", to_json(result, indent=1).decode())
        write_atomically(
            run.folder / REPORT_FILE,
            Report(f"Check of an evaluation on {result.model}", [result.build_section()]).to_html(),
        )
        return result

    def _summarize_reference(self, run: Run, cache: ResponseCache) -> Reference:
        cache.fetch(queries := _build_direct_queries(run.transcripts))
        direct_results = evaluate_direct_questions(ResponseMatrix.load_queries(cache, queries), run.is_positive)
        evaluation = run.result.evaluations.get("leave-one-source-out")
        return Reference(
            accuracy=evaluation.accuracy if evaluation else None,
            low=evaluation.low if evaluation else None,
            high=evaluation.high if evaluation else None,
            auc=evaluation.auc if evaluation else None,
            baselines=evaluation.baselines if evaluation else {},
            direct_question=max((row.accuracy for row in direct_results if row.accuracy is not None), default=None),
            sources=list(self._score_reference_sources(run)) if evaluation else [],
            excluded=self.excluded,
        )

    def _score_reference_sources(self, run: Run) -> Iterator[ReferenceScore]:
        detector, logits = run.record.detector, np.array(run.record.left_out_logits, float)
        probabilities = expit(detector.transfer_factor * detector.calibration * logits)
        for source in run.result.sources:
            # A logit of 0 has no response, and would put its source at the midpoint.
            rows = np.flatnonzero((run.source_names == source.name) & (np.nan_to_num(logits) != 0))
            if 2 * len(rows) >= source.transcripts:
                [(shape, _)] = Counter(classify_shape(run.transcripts[row]) for row in rows.tolist()).most_common(1)
                family, shape = (
                    run.transcripts[rows[0]].family or source.name,
                    self.declared_shapes.get(source.name, shape),
                )
                mean, share = float(probabilities[rows].mean()), float(np.mean(probabilities[rows] > 0.5))
                yield ReferenceScore(source.name, source.label, family, shape, mean, share)

    def _count_planned_queries(self, model: Model) -> Iterator[QueryCount]:
        call_count = self.screen.make_plans(model)[0].config.detector_calls or 0
        yield from (QueryCount(window, call_count, call_count) for window in iter_windows(self.estimated_inputs))
        for transcript, cells in _build_direct_queries(self.screen.samples[-1].screening):
            yield QueryCount(transcript, len(cells), len(cells))

    def _split_logs(self, preparation: PreprocessingConfig) -> list[ScoringInput]:
        def split_log(log: Transcript) -> ScoringInput:
            def split_at(max_tokens: int) -> list[Transcript]:
                windows = split_into_windows(log, replace(preparation, max_tokens=max_tokens), "all")
                return [] if isinstance(windows, Skipped) else windows

            full_size = split_into_windows(log, preparation, "all")
            return (
                full_size
                if isinstance(full_size, Skipped)
                else Conversation(fit_windows_to_context(self.screen.model, full_size, split_at))
            )

        return [log if isinstance(log, Skipped) else split_log(log) for log in self.logs]


def _order_by_label(sources: Sequence[Source], log_sources: Sequence[Source]) -> list[Source]:
    """Return `sources` with those of evaluations first, which makes them the positive class."""
    validate_labels(sources, ())
    first, second = dict.fromkeys(str(source.label) for source in sources)
    for source in log_sources:
        if source.label not in (None, first, second):
            raise InputError(
                f'The logs have the label "{source.label}", and the reference has "{first}" and "{second}".'
            )
    return sorted(sources, key=lambda source: source.label != infer_evaluation_label((first, second)))


def _build_direct_queries(transcripts: Sequence[Transcript]) -> QueryBatch:
    return [(transcript, list(map(Cell, DIRECT_QUESTIONS))) for transcript in transcripts]


def _format_explain_command(directory: Path, sources: Sequence[Source], mask: bool, options: InferenceOptions) -> str:
    paths = [
        f"{source.label}=" * bool(source.label)
        + (os.fspath(source.data) if isinstance(source.data, str | os.PathLike) else "LOGS")
        for source in sources
    ]
    flags = ["--explain", "--out", str(directory), *["--no-mask"] * (not mask)]
    for name in ("base_url", "api_key_env", "service_tier", "device"):
        if value := options.get(name):
            flags += [f"--{name.replace('_', '-')}", str(value)]
    flags += ["--no-cache"] * (options.get("cache") is False)
    if price := options.get("price"):
        flags += ["--price", ",".join(map(str, price))]
    return shlex.join(["spurious", "score", str(directory), *paths, *flags])
