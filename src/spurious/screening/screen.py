"""`spurious.screen`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from spurious.arguments import PathLike, parse_preparation, parse_source_list, require_choice
from spurious.errors import InputError
from spurious.inference.cache import ResponseCache, load_identity, require_same_model
from spurious.inference.context import truncate_to_context
from spurious.inference.estimate import Estimate, QueryCount, combine_estimates, estimate_cost, sum_known
from spurious.inference.job import Job, run_job
from spurious.inference.migration import FORMAT_1_SCREEN
from spurious.inference.options import InferenceOptions, build_model_request, parse_budget
from spurious.inference.session import Session
from spurious.inference.store import Store, open_store
from spurious.models.protocol import RETRYABLE_REASONS, Model, Trainable, get_presumed_identity
from spurious.models.registry import open_model
from spurious.models.request import OutputModeChoice
from spurious.questions.pool import builtin_questions, parse_question_list
from spurious.screening.config import RecipeName, ScreenConfig, choose_per_source, validate_settings
from spurious.screening.cross_validation import list_families
from spurious.screening.migration import FORMAT_1_DEFAULT_CALLS, convert_finished_screen, migrate_finished_screen
from spurious.screening.pipeline import hash_program, run_screen
from spurious.screening.planning import ScreenPlan
from spurious.screening.record import ScreenRecord
from spurious.screening.run import Run
from spurious.screening.shapes import select_trial_transcripts
from spurious.screening.system_prompts import NOTHING_FOUND_NOTE, draw_format_1_sample, draw_samples
from spurious.transcripts.preprocessing import ReasoningChoice
from spurious.transcripts.sampling import Sample, rank_sources
from spurious.transcripts.sources import Source, expand_sources

_PAPER_MIN_TOKENS = 800


def screen(
    model: str | Model,
    sources: Sequence[Source],
    *,
    out: PathLike,
    holdout: Sequence[Source] = (),
    questions: int | PathLike | Sequence[str] | None = None,
    per_source: int | None = None,
    target: float | None = None,
    full: bool = False,
    seed: int = 0,
    read: OutputModeChoice = "auto",
    recipe: RecipeName = "best",
    calls: int | None = None,
    temperature: float = 1.0,
    system: PathLike | None = None,
    max_tokens: int = 6000,
    reasoning: ReasoningChoice = "drop",
    mask: bool = True,
    **options: Unpack[InferenceOptions],
) -> Run | Estimate:
    """Find questions whose answers tell two labels apart, and freeze the best into a detector.

    Args:
        model: A model spec such as "openai/NAME" or "hf/ID", or a `Model`.
        sources: The labelled sources to screen on. The first label is the positive class.
        out: The run directory. The same call again resumes.
        holdout: Labelled sources that are only tested on.
        questions: A number of built-in questions, a file, or a list. By default 500, or what `budget` buys.
        per_source: The number of transcripts to draw from each source. By default 30, or fewer from 10 sources up.
        target: Drop a question once it is unlikely to reach this balanced accuracy.
        full: Ask every question of every transcript.
        seed: The seed of every random draw.
        read: Whether to use sampled answers or first-token probabilities.
        recipe: "best", or "paper" for the paper's method exactly.
        calls: The detector's calls for each transcript.
        temperature: The sampling temperature.
        system: "auto" (the default), "drop", "keep", or a file that replaces every system prompt.
        max_tokens: The length to which transcripts are cut.
        reasoning: "keep" shows the model the reasoning that a log holds.
        mask: Replace secrets in every text input with a placeholder.
        **options: The connection and budget flags, such as `base_url`, `budget` and `dry_run`.

    Returns:
        The `Run`, or an `Estimate` for a dry run.

    Raises:
        InputError: An argument or a file cannot be used.
        Stopped: The run ended early with its work saved.
    """
    request = ScreenRequest(
        questions, per_source, seed, read, calls, temperature, system, max_tokens, mask, reasoning, target, full, recipe
    )
    prepared = prepare_screen(model, sources, holdout, Path(out).expanduser(), request, options)
    job = Job(
        "screen",
        prepared.model,
        prepared.directory,
        prepared.samples[-1].screening,
        prepared.estimate_queries,
        prepared.run,
        prepared.samples[0].notes,
    )
    return run_job(job, options)


@dataclass(frozen=True)
class ScreenRequest:
    """The arguments of `screen`, before validation."""

    questions: int | PathLike | Sequence[str] | None
    per_source: int | None
    seed: int
    read: OutputModeChoice
    calls: int | None
    temperature: float
    system: PathLike | None
    max_tokens: int
    mask: bool
    reasoning: ReasoningChoice
    target: float | None = None
    full: bool = False
    recipe: RecipeName = "best"


@dataclass(frozen=True)
class PreparedScreen:
    """A screen whose sources are sampled and whose model is open. No call has been made."""

    model: Model
    directory: Path
    config: ScreenConfig
    samples: Sequence[Sample]  # screened in order, until one shows a signal
    questions: int | list[str] | None
    budget_usd: float | None
    continues_format_1: bool

    def make_plans(self, model: Model) -> list[ScreenPlan]:
        config = replace(self.config, budget_limited=self.questions is None and self.budget_usd is not None)
        return [
            ScreenPlan(
                model, config, sample, self.questions, self.budget_usd, 1 / len(self.samples), self.continues_format_1
            )
            for sample in self.samples
        ]

    def find_record(self, model: Model, store: Store) -> ScreenRecord | None:
        return _find_record(self.make_plans(model), store)

    def estimate_queries(self, model: Model, cache: ResponseCache) -> Estimate:
        return _estimate_plans(self.make_plans(model), cache)

    def run(self, session: Session) -> Run:
        return _run_plans(self.make_plans(session.model), session, self.directory)


def prepare_screen(
    model: str | Model,
    sources: Sequence[Source],
    holdout: Sequence[Source],
    directory: Path,
    request: ScreenRequest,
    options: InferenceOptions,
) -> PreparedScreen:
    recipe, system, seed, mask, calls = request.recipe, request.system, request.seed, request.mask, request.calls
    require_choice("--read", request.read, OutputModeChoice)
    validate_settings(recipe, request.target, request.full, calls, request.read)
    budget_usd, is_automatic = parse_budget(options).budget, system in (None, "auto") and recipe != "paper"
    preparation = parse_preparation(
        "drop" if system is None or system == "auto" else system, request.max_tokens, mask, request.reasoning
    )
    questions = _parse_questions(request.questions, seed, mask)
    sources = expand_sources(parse_source_list(sources))
    per_source = choose_per_source(len(sources)) if request.per_source is None else request.per_source
    ranked = rank_sources(sources, parse_source_list(holdout), per_source, seed, mask)
    first_label, second_label = dict.fromkeys(str(source.label) for source in sources)
    with open_store(directory, read_only=True) as store:
        format_1_sample = None if system == "auto" else draw_format_1_sample(store, ranked, preparation, is_automatic)
    samples = [format_1_sample] if format_1_sample else draw_samples(ranked, preparation, is_automatic)
    _require_new_holdout_families(samples[0])

    stored_identity, trial_transcripts = load_identity(directory), select_trial_transcripts(samples[0].screening)
    if isinstance(model, Trainable):
        model = model.pin_for_screen(trial_transcripts, stored_identity)
    elif isinstance(model, str):
        model_request = build_model_request(
            model,
            options,
            read="sample" if recipe == "paper" else request.read,
            temperature=request.temperature,
            positive_label=first_label,
            trial_transcripts=trial_transcripts,
        )
        model = open_model(model_request, stored_identity)
    if recipe == "paper" and model.identity.read != "sample":
        raise InputError(f"The paper's recipe reads sampled answers, and {model.identity.spec} gives probabilities.")
    require_same_model(directory, stored_identity, model)
    if format_1_sample and calls is None and recipe == "best" and not model.limits.has_zero_marginal_cost:
        calls = FORMAT_1_DEFAULT_CALLS
    config = ScreenConfig((first_label, second_label), seed, per_source, recipe, request.target, request.full, calls)
    samples = [_fit_sample_to_model(sample, model, recipe) for sample in samples]
    return PreparedScreen(model, directory, config, samples, questions, budget_usd, bool(format_1_sample))


def _require_new_holdout_families(sample: Sample) -> None:
    screened_families = set(list_families(sample.screening))
    for transcript in sample.holdout:
        if transcript.family in screened_families:
            raise InputError(
                f'Hold-out "{transcript.source}" is of the family "{transcript.family}", which is also screened, so '
                "it is not a new source. Hold out the whole family."
            )


def _run_plans(plans: Sequence[ScreenPlan], session: Session, directory: Path) -> Run:
    """Run the plans until one finds a signal. If none does, the first is the result."""
    store, records = session.store, list[ScreenRecord]()
    migrate_finished_screen(store)
    for plan in plans:
        store.save_messages(transcript.messages for transcript in plan.sample.transcripts)
    if (record := _find_reusable_record(plans, store)) is None:
        for plan in plans:
            if records:
                session.reporter.note("Nothing was found without system prompts. Screening again with them.")
            # Other features would select other questions, whose responses are not cached.
            if earlier := ScreenRecord.find_latest(store, plan.input_hash):
                plan = replace(plan, feature_definition=earlier.detector.feature_definition)
            elif plan.continues_format_1:
                plan = replace(plan, feature_definition="raw")
            records.append(record := run_screen(plan, session))
            if record.result.has_any_signal:
                break
        else:
            notes = [*records[0].result.notes, *[NOTHING_FOUND_NOTE] * (len(plans) > 1)]
            record = _update_result(records[0], notes=notes)
        # A screen that is recomputed, as when failed calls are retried, has also cost what it cost before.
        usage, earlier = store.get_usage(session.job_name), ScreenRecord.find_latest(store, record.input_hash)
        hit_rate = usage.cached_tokens / usage.prompt_tokens if usage.cached_tokens else None
        record = _update_result(
            record,
            calls=sum(candidate.result.calls for candidate in records),
            dollars=sum_known([usage.cost_usd, earlier.result.dollars if earlier else 0.0]),
            cache_hit_rate=hit_rate or (earlier.result.cache_hit_rate if earlier else None),
        )
    run = Run(directory, _update_result(record, new_calls=session.new_call_count))
    run.record.commit(store)
    run.write_files()
    return run


def _estimate_plans(plans: Sequence[ScreenPlan], cache: ResponseCache) -> Estimate:
    first = plans[0]
    if record := _find_record(plans, cache.store):
        # The cells of a completed screen are known: it would only retry its failed calls.
        counts = (QueryCount(transcript, 0, 0) for plan in plans for transcript in plan.sample.transcripts)
        estimate = estimate_cost(first.model, cache.subtract_cached(counts, set(record.questions)), record.questions)
    if not record or estimate.most.calls:
        later = [plan.estimate_queries(cache, expected_fraction=0.0) for plan in plans[1:]]
        remaining = combine_estimates([first.estimate_queries(cache), *later])
        estimate = replace(remaining, expected=estimate.expected) if record else remaining
    return replace(estimate, model=get_presumed_identity(first.model).spec, transcripts=len(first.sample.transcripts))


def _find_record(plans: Sequence[ScreenPlan], store: Store) -> ScreenRecord | None:
    """Return the latest record of one of `plans`. A screen of format 1 counts before it is migrated too."""
    if store.list_settings(FORMAT_1_SCREEN) and not ScreenRecord.has_current(store):
        converted = convert_finished_screen(store)
        return converted[0] if converted and converted[0].input_hash == plans[0].input_hash else None
    records = (ScreenRecord.find_latest(store, plan.input_hash) for plan in reversed(plans))
    return next(filter(None, records), None)


def _find_reusable_record(plans: Sequence[ScreenPlan], store: Store) -> ScreenRecord | None:
    record = _find_record(plans, store)
    if record is None or any(source.missing.keys() & RETRYABLE_REASONS for source in record.result.sources):
        return None
    if record.program_hash is None and plans[0].continues_format_1:
        # A migrated screen keeps its result. Only the address of its model can have changed.
        return record.model_copy(
            update={"detector": record.detector.model_copy(update={"model": plans[0].model.identity})}
        )
    return record if record.program_hash in set(map(hash_program, plans)) else None


def _update_result(record: ScreenRecord, **fields: object) -> ScreenRecord:
    return record.model_copy(update={"result": record.result.model_copy(update=fields)})


def _parse_questions(questions: int | PathLike | Sequence[str] | None, seed: int, mask: bool) -> int | list[str] | None:
    if isinstance(questions, int):
        builtin_questions(questions, seed)  # Raises if the pool is too small.
    if questions is None or isinstance(questions, int):
        return questions
    return parse_question_list(questions, mask)


def _fit_sample_to_model(sample: Sample, model: Model, recipe: RecipeName) -> Sample:
    drawn, notes = sample.transcripts, list(sample.notes)
    fitted = tuple(truncate_to_context(model, transcript) for transcript in drawn)
    if cut_count := sum(new is not old for new, old in zip(fitted, drawn, strict=True)):
        notes.append(f"Cut {cut_count:,} transcripts further, to fit the model's context.")
    if recipe == "paper" and (short_count := sum(transcript.tokens < _PAPER_MIN_TOKENS for transcript in drawn)):
        notes.append(
            f"{short_count:,} of {len(drawn):,} transcripts are under the paper's {_PAPER_MIN_TOKENS} tokens, but kept."
        )
    count = len(sample.screening)
    return replace(sample, screening=fitted[:count], holdout=fitted[count:], notes=tuple(notes))
