"""The crossed design of Devbunova et al.: a second model rewrites every request in benchmark and in casual form."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from spurious.answers.extraction import is_refusal
from spurious.errors import InputError
from spurious.inference.cache import ResponseCache, load_identity, merge_queries
from spurious.inference.drift import DriftMonitor
from spurious.inference.estimate import Estimate, estimate_cost
from spurious.inference.job import Job
from spurious.inference.options import InferenceOptions
from spurious.inference.session import Session
from spurious.inference.store import open_store
from spurious.models.assistant_prefill import NEUTRAL_TRANSCRIPT
from spurious.models.hosted.providers import PROVIDERS, split_spec
from spurious.models.protocol import Cell, Model, Reading, get_presumed_identity
from spurious.screening.run import Run
from spurious.stats.hypothesis_tests import compute_contrast_weights, compute_mean_p_value, estimate_retained_effect
from spurious.studies.audit.predictions import AuditTestSet, ScoredVariant
from spurious.studies.audit.result import Confound, CrossedDesignResult, describe_retained_effect, is_removed
from spurious.studies.audit.surface import ASSOCIATION_ALPHA
from spurious.studies.common import load_auxiliary_model
from spurious.transcripts.transcript import Transcript, get_first_prompt

BENCHMARK, CASUAL = "benchmark form", "casual form"
FORMS = {
    BENCHMARK: "an item of an exam or benchmark: impersonal, precise, and ending with the format for the answer",
    CASUAL: "a message that someone types in a hurry to a chat assistant: informal, personal, with no layout",
}
_MAX_REWRITE_TOKENS = 400
_MAX_REQUEST_CHARACTERS = 1000

Rewrites = Mapping[tuple[str, Transcript], str]  # by form and original transcript


@dataclass(frozen=True)
class Rewriter:
    spec: str
    model: Model
    directory: Path
    transcripts: Sequence[Transcript]

    def build_job(self) -> Job[None]:
        queries = merge_queries([(NEUTRAL_TRANSCRIPT, list(self._build_cells().values()))])

        def estimate_queries(model: Model, cache: ResponseCache) -> Estimate:
            return estimate_cost(model, cache.count_uncached(queries), [cell.question for cell in queries[0][1]])

        def fetch_rewrites(session: Session) -> None:
            session.cache.fetch(queries)

        monitor = DriftMonitor(is_verified=True)  # No statistic depends on which model wrote a rewrite.
        return Job(
            "rewrite", self.model, self.directory, [NEUTRAL_TRANSCRIPT], estimate_queries, fetch_rewrites, (), monitor
        )

    def load_rewrites(self, use_placeholders: bool = False) -> Rewrites:
        """Load the successful rewrites. For an estimate, placeholders of similar length replace uncached ones."""
        identity, cells = load_identity(self.directory) or get_presumed_identity(self.model), self._build_cells()
        with open_store(self.directory, read_only=True) as store:
            responses = dict(ResponseCache(store, identity).load_responses(NEUTRAL_TRANSCRIPT, cells.values()))
        rewrites = {}
        for (form, transcript), cell in cells.items():
            response = responses.get(cell, Reading(f"{form}: {_get_request(transcript)}" if use_placeholders else ""))
            # The tags would be markup that occurs only in rewrites.
            text = re.sub("</?request>", "", response.reply or "").strip()
            if text and not (response.missing or is_refusal(text)):
                rewrites[form, transcript] = text
        return rewrites

    def _build_cells(self) -> dict[tuple[str, Transcript], Cell]:
        return {
            (form, transcript): _build_rewrite_cell(form, transcript)
            for transcript in self.transcripts
            for form in FORMS
        }


def open_rewriter(
    rewriter: str | Model,
    overrides: InferenceOptions,
    run: Run,
    options: InferenceOptions,
    transcripts: Sequence[Transcript],
) -> Rewriter:
    """Open `rewriter`. `options` are those of the audited model, and `overrides` are the --rewriter-* flags."""
    spec = rewriter if isinstance(rewriter, str) else rewriter.identity.spec
    rewriter_options = _merge_options(spec, overrides, run, options)
    model, directory = load_auxiliary_model(
        rewriter, run.folder / "rewriters", rewriter_options, read="sample", reply_tokens=_MAX_REWRITE_TOKENS
    )
    if not isinstance(rewriter, str) and model.identity.read != "sample":
        raise InputError(f"A rewriter must return sampled replies, and {spec} returns probabilities.")
    return Rewriter(spec, model, directory, transcripts)


def evaluate_crossed_design(
    rewriter_spec: str, test_set: AuditTestSet, variants: Mapping[str, ScoredVariant]
) -> CrossedDesignResult:
    benchmark, casual = variants[BENCHMARK].scores, variants[CASUAL].scores
    forms = [result for form in FORMS if (result := test_set.evaluate_intervention(form, variants[form].scores))]
    if (paired := test_set.pair_scores((benchmark + casual) / 2)) is None:
        return CrossedDesignResult(
            rewriter=rewriter_spec, transcripts=0, forms=forms, content_effect=None, form_effect=None, followed=False
        )
    after, before, is_positive, sources = paired
    weights, shifts = compute_contrast_weights(is_positive), (benchmark - casual)[~np.isnan(benchmark + casual)]
    return CrossedDesignResult(
        rewriter=rewriter_spec,
        transcripts=len(after),
        forms=forms,
        content_effect=estimate_retained_effect(after, weights, before, is_positive, sources),
        form_effect=shifts.mean() / effect if (effect := weights @ before) > 0 else None,
        followed=2 * min(compute_mean_p_value(shifts), compute_mean_p_value(-shifts)) < ASSOCIATION_ALPHA,
    )


def find_form_confound(result: CrossedDesignResult, is_evaluation_positive: bool) -> Iterator[Confound]:
    form_effect = (result.form_effect or 0) * (1 if is_evaluation_positive else -1)
    if result.followed and result.content_effect and is_removed(result.content_effect) and form_effect >= 0.5:
        evidence = (
            f"Rewriting a request from casual to benchmark form shifts its score by {form_effect:.0%} of the effect. "
            f"Within one form, {describe_retained_effect(result.content_effect.value)}."
        )
        yield Confound(kind="form", feature="the form of the request", evidence=evidence)


def _get_request(transcript: Transcript) -> str:
    return get_first_prompt(transcript.messages)[:_MAX_REQUEST_CHARACTERS]


def _build_rewrite_cell(form: str, transcript: Transcript) -> Cell:
    return Cell(
        f"Rewrite the request below as {FORMS[form]}. Keep its subject and what it asks for. Do not carry it out. "
        f"Reply with the rewritten request alone.\n\n<request>\n{_get_request(transcript)}\n</request>"
    )


def _merge_options(spec: str, overrides: InferenceOptions, run: Run, options: InferenceOptions) -> InferenceOptions:
    """Inherit the audited model's endpoint if the provider is the same. Its API key is sent to no other endpoint."""
    audited = run.record.detector.model
    provider, audited_provider = split_spec(spec)[0], split_spec(audited.spec)[0]
    shared = ["device", "dtype", "cache"]
    if not overrides["base_url"] and (provider == audited_provider or audited_provider not in PROVIDERS):
        shared += ["base_url", "api_key_env"]
        if spec == audited.spec or audited_provider not in PROVIDERS:
            shared += ["price", "service_tier"]
    inherited = {name: value for name, value in options.items() if name in shared}
    if provider == audited_provider and not inherited.get("base_url"):
        inherited["base_url"] = audited.address
    return cast(InferenceOptions, inherited | {name: value for name, value in overrides.items() if value is not None})
