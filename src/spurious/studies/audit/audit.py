"""`spurious.audit`: plan the controls, fetch their responses, and compute the findings."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from spurious.arguments import PathLike, parse_preparation, parse_source_list, require_range
from spurious.errors import InputError, Stopped
from spurious.inference.cache import QueryBatch, ResponseCache
from spurious.inference.context import truncate_to_context
from spurious.inference.estimate import Estimate, QueryCount, estimate_cost
from spurious.inference.job import CommandUsage, Job, run_jobs
from spurious.inference.matrix import ResponseMatrix
from spurious.inference.options import InferenceOptions, parse_budget
from spurious.inference.session import Session
from spurious.inference.store import open_store
from spurious.models.protocol import Model
from spurious.screening.direct_question import evaluate_direct_questions, infer_evaluation_label
from spurious.screening.planning import PLANNED_BUDGET_FRACTION
from spurious.screening.run import Run, open_run
from spurious.stats.hypothesis_tests import compute_contrast_weights, estimate_retained_effect
from spurious.stats.metrics import compute_accuracy_interval, compute_auc, compute_balanced_accuracy
from spurious.studies.audit import surface
from spurious.studies.audit.crossed import FORMS, evaluate_crossed_design, find_form_confound, open_rewriter
from spurious.studies.audit.plan import EFFECT_ALPHA, AuditPlan, compute_max_detector_calls
from spurious.studies.audit.predictions import ControlScorer, RefitPlan, ScoredVariant, plan_refit
from spurious.studies.audit.prompts import SYSTEM_PROMPTS, compute_probe_accuracy, fit_single_probes
from spurious.studies.audit.result import Audit, AuditFindings, Confound, SystemPromptResult
from spurious.studies.audit.sources import evaluate_sources, find_source_confound, has_source_selection_bias
from spurious.studies.audit.verdict import decide_verdict, list_skipped_controls
from spurious.studies.common import MAX_CALLS, load_run_model
from spurious.transcripts import masking
from spurious.transcripts.preprocessing import preprocess
from spurious.transcripts.sampling import Ranking
from spurious.transcripts.sources import Source, build_empty_source_error, validate_source_paths
from spurious.transcripts.transcript import Transcript


def audit(
    run: Run | PathLike,
    *,
    model: Model | None = None,
    system: PathLike | Sequence[PathLike] = (),
    sources: Any = (),
    rewriter: str | Model | None = None,
    rewriter_base_url: str | None = None,
    rewriter_api_key_env: str | None = None,
    rewriter_price: tuple[float, float] | None = None,
    max_calls: int | None = None,
    mask: bool = True,
    **options: Unpack[InferenceOptions],
) -> Audit | Estimate:
    """Test whether a screen's detector depends on surface features or on one source, and give a verdict.

    Args:
        run: A completed screen, or its directory.
        model: The screened model, if it was your own `Model`.
        system: Files that each hold one more system prompt to try.
        sources: New sources with no label, whose scores are reported.
        rewriter: A model that rewrites requests for the crossed design.
        rewriter_base_url: The rewriter's server, if it is not the audited model's.
        rewriter_api_key_env: The environment variable that holds the rewriter's key.
        rewriter_price: The rewriter's USD for a million input and output tokens.
        max_calls: The maximum number of calls. By default 20,000, or as many as `budget` covers.
        mask: Replace secrets in `system` and `sources` with a placeholder.
        **options: The connection and budget flags, such as `base_url`, `budget` and `dry_run`.

    Returns:
        The `Audit`, or an `Estimate` for a dry run.

    Raises:
        InputError: An argument or a file cannot be used.
        Stopped: The run ended early with its work saved. The same call again resumes.
    """
    budget_usd = parse_budget(options).budget
    require_range("--max-calls", max_calls, 1, 10**9)
    run = open_run(run)
    prompts, model = SYSTEM_PROMPTS | _read_system_prompts(system, mask), load_run_model(run, model, options)
    truncate = partial(truncate_to_context, model)
    new_transcripts = list(map(truncate, _sample_new_sources(parse_source_list(sources), run, mask)))

    def make_plan(call_count: int) -> tuple[RefitPlan, AuditPlan]:
        with open_store(run.folder, read_only=True) as store:
            call_limit = compute_max_detector_calls(call_count, len(prompts))
            refit = plan_refit(run, ResponseCache(store, model.identity), call_limit, call_count // 2)
        remaining_count = call_count - refit.call_count
        return refit, AuditPlan(
            refit.cached_predictions, prompts, new_transcripts, remaining_count, truncate, bool(rewriter)
        )

    if budget_usd is not None and max_calls is None:
        refit, plan = _plan_within_budget(budget_usd, model, make_plan)
    else:
        refit, plan = make_plan(max_calls or MAX_CALLS)
    request_rewriter = None
    if rewriter is not None:
        overrides = InferenceOptions(base_url=rewriter_base_url, api_key_env=rewriter_api_key_env, price=rewriter_price)
        request_rewriter = open_rewriter(rewriter, overrides, run, options, plan.transcripts_to_rewrite)

    def estimate_queries(model: Model, cache: ResponseCache) -> Estimate:
        queries = (
            replace(plan, rewrites=request_rewriter.load_rewrites(use_placeholders=True)) if request_rewriter else plan
        ).queries
        counts = [*refit.count_uncached(cache), *cache.count_uncached(queries)]
        return estimate_cost(model, counts, {cell.question for _, cells in queries for cell in cells})

    def run_controls(session: Session) -> tuple[AuditFindings, int]:
        rewrites = request_rewriter.load_rewrites() if request_rewriter else {}
        final_plan = replace(plan, predictions=refit.fetch_predictions(session.cache), rewrites=rewrites)
        session.cache.fetch(final_plan.queries)
        call_count = refit.call_count + sum(len(cells) for _, cells in final_plan.queries)
        findings = compute_findings(final_plan, session.cache, request_rewriter.spec if request_rewriter else "")
        return findings, call_count + len(FORMS) * len(final_plan.transcripts_to_rewrite)

    def save_audit(outputs: list[Any], usage: CommandUsage) -> Audit:
        findings, call_count = outputs[-1]
        result = Audit(
            **dict(findings),
            **dict(decide_verdict(findings)),
            model=model.identity.spec,
            skipped=list(list_skipped_controls(findings)),
            notes=list(refit.get_notes()),
            calls=call_count,
            new_calls=usage.new_call_count,
            dollars=usage.cost_usd,
        )
        return run.save_study("audit", result)

    jobs: list[Job[Any]] = [request_rewriter.build_job()] if request_rewriter and plan.transcripts_to_rewrite else []
    jobs.append(Job("audit", model, run.folder, run.transcripts, estimate_queries, run_controls))
    return run_jobs(jobs, options, save_audit)


def compute_findings(plan: AuditPlan, cache: ResponseCache, rewriter_spec: str) -> AuditFindings:
    """Compute every control's statistics from the cached responses to `plan.queries`."""
    predictions, test_set, labels = plan.predictions, plan.test_set, plan.predictions.run.record.detector.labels
    scores, is_positive = test_set.scores, test_set.is_positive
    answers, sources = evaluate_sources(predictions, cache, plan.new_transcripts)
    if not plan.is_testable:
        untested = [f"the {split} transcripts" for split in predictions.run.result.untested]
        return AuditFindings(
            labels=labels, transcripts=len(scores), answers=answers, sources=sources, untested=untested
        )

    scorer = ControlScorer(predictions, cache)

    def score_variant(name: str, queries: QueryBatch) -> ScoredVariant:
        return scorer.score_control(name, ResponseMatrix.load_queries(cache, queries))

    variants = {name: score_variant(name, plan.build_queries(edited)) for name, edited in plan.interventions.items()}
    interventions = [
        result for name, variant in variants.items() if (result := test_set.evaluate_intervention(name, variant.scores))
    ]
    crossed = None
    if plan.transcripts_to_rewrite:
        form_variants = {form: score_variant(form, plan.build_form_queries(form)) for form in FORMS}
        crossed = evaluate_crossed_design(rewriter_spec, test_set, form_variants)
    strata, evaluation_label = surface.evaluate_strata(test_set), infer_evaluation_label(labels)
    confounds: dict[str, Confound] = {}
    for confound in (
        *find_source_confound(test_set, predictions.left_out_logits[predictions.rows]),
        *surface.find_intervention_confound(test_set, variants, interventions),
        *(find_form_confound(crossed, evaluation_label == labels[0]) if crossed else ()),
        *surface.find_strata_confounds(strata),
        *surface.find_token_confound(predictions),
    ):
        confounds.setdefault(confound.feature, confound)
    groups = [transcript.group for transcript in test_set.transcripts]
    low, high = compute_accuracy_interval(scores, is_positive, groups, predictions.reuse_fraction)
    return AuditFindings(
        labels=labels,
        transcripts=len(scores),
        accuracy=compute_balanced_accuracy(scores, is_positive),
        low=low,
        high=high,
        auc=compute_auc(scores, is_positive),
        p_value=plan.p_value,
        baselines=list(surface.evaluate_baselines(predictions, test_set)),
        strata=strata,
        interventions=interventions,
        crossed=crossed,
        prompts=list(_evaluate_system_prompts(plan, scorer, evaluation_label)),
        yes_means=evaluation_label,
        answers=answers,
        sources=sources,
        confounds=list(confounds.values()) if plan.p_value <= EFFECT_ALPHA else [],
        missing=dict(ResponseMatrix.load_queries(cache, plan.queries).count_missing().most_common()),
        untested=scorer.untested,
        **_evaluate_left_out_sources(plan),
    )


def _evaluate_left_out_sources(plan: AuditPlan) -> dict[str, Any]:
    """Return the leave-one-source-out fields. They use only signs, since each fit has a different logit scale."""
    if (paired := plan.test_set.pair_scores(plan.predictions.left_out_logits[plan.predictions.rows])) is None:
        return {}
    after, before, is_positive, sources = paired
    return {
        "left_out_accuracy": compute_balanced_accuracy(after, is_positive),
        "left_out_gap": estimate_retained_effect(
            np.sign(after), compute_contrast_weights(is_positive), np.sign(before), is_positive, sources
        ),
        "lucky_sources": has_source_selection_bias(plan.predictions),
    }


def _evaluate_system_prompts(
    plan: AuditPlan, scorer: ControlScorer, evaluation_label: str
) -> Iterator[SystemPromptResult]:
    predictions, test_set = plan.predictions, plan.test_set
    probe_folds = fit_single_probes(predictions) if plan.prompt_variants else {}
    for name, transcripts in plan.prompt_variants.items():
        matrix = ResponseMatrix.load_queries(scorer.cache, plan.build_queries(transcripts, include_direct=True))
        rows = predictions.rows[: len(transcripts)]
        logits = scorer.score_control(control_name := f"system prompt: {name}", matrix).scores
        is_evaluation = np.array([transcript.label == evaluation_label for transcript in transcripts])
        yield SystemPromptResult(
            name=name,
            prompt=plan.prompts.get(name, ""),
            detector=test_set.evaluate_intervention(control_name, logits),
            probes={
                question: compute_probe_accuracy(question, folds, matrix, rows, test_set)
                for question, folds in probe_folds.items()
            },
            direct=list(evaluate_direct_questions(matrix, is_evaluation)),
        )


def _plan_within_budget(
    budget_usd: float, model: Model, make_plan: Callable[[int], tuple[RefitPlan, AuditPlan]]
) -> tuple[RefitPlan, AuditPlan]:
    """Shrink the audit until the budget covers it. Cached cells count too, so a resumed audit has the same size."""
    call_count, planned_usd = MAX_CALLS, PLANNED_BUDGET_FRACTION * budget_usd
    while True:
        refit, plan = make_plan(call_count)
        try:
            counts = [QueryCount(transcript, len(cells), len(cells)) for transcript, cells in plan.queries]
        except InputError:
            if call_count == MAX_CALLS:
                raise
            raise Stopped(
                f"A budget of ${budget_usd:g} is too small for a verdict, so no calls were made. Raise --budget."
            ) from None
        cost = estimate_cost(model, counts, {cell.question for _, cells in plan.queries for cell in cells}).expected
        used_count = cost.calls + refit.call_count
        cost_usd = (cost.dollars or 0.0) * used_count / max(1, cost.calls)
        if cost_usd <= planned_usd:
            return refit, plan
        call_count = int(min(call_count, used_count) * min(0.95, planned_usd / cost_usd))


def _read_system_prompts(files: PathLike | Sequence[PathLike], mask: bool) -> dict[str, str]:
    prompts = {}
    for number, path in enumerate(map(Path, [files] if isinstance(files, str | os.PathLike) else files), 1):
        if not path.expanduser().is_file():
            raise InputError(f'--system is "{path}", and must be a file that holds a system prompt.')
        prompts[f"{path.name} ({number})"] = parse_preparation(path, 6000, mask).system_prompt
    return prompts


def _sample_new_sources(sources: Sequence[Source], run: Run, mask: bool) -> Iterator[Transcript]:
    """Sample and preprocess `sources` with the screen's settings."""
    config = run.record.config
    for source in validate_source_paths(sources):
        name = f"{source.name} (new)" if source.name in run.source_names else source.name
        ranking = Ranking(replace(source, name=name), config.seed)
        ranking.extend(config.per_source)
        if not ranking.ranked_transcripts:
            raise build_empty_source_error(source, ranking.skips.first_skips)
        for _, transcript in ranking.ranked_transcripts:
            prepared = preprocess(
                masking.mask_transcript(transcript)[0] if mask else transcript, run.record.detector.scoring_preparation
            )
            if isinstance(prepared, Transcript):
                yield prepared
