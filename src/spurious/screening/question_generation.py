"""Generating questions from categories that models propose."""

from collections.abc import Sequence
from itertools import chain
from typing import Unpack

from platformdirs import user_cache_path

from spurious.arguments import require_range
from spurious.errors import InputError
from spurious.hashes import compute_short_hash
from spurious.inference.cache import ResponseCache, load_identity
from spurious.inference.drift import DriftMonitor
from spurious.inference.estimate import Estimate, estimate_cost
from spurious.inference.job import Job, run_jobs
from spurious.inference.options import InferenceOptions, build_model_request, parse_budget
from spurious.inference.session import Session
from spurious.models.assistant_prefill import NEUTRAL_TRANSCRIPT
from spurious.models.protocol import Cell, Model
from spurious.models.registry import open_model
from spurious.questions.generate import build_proposal_prompts, parse_proposed_questions

_MAX_REPLY_TOKENS = 256


def generate_questions(
    models: str | Sequence[str],
    *,
    prompts: int = 20,
    seed: int = 0,
    **options: Unpack[InferenceOptions],
) -> list[str] | Estimate:
    """Generate one question for each distinct category that the models propose.

    Responses are stored in the user's cache directory, so repeating a call resumes the job.

    Args:
        models: One model spec, or several whose proposals are pooled.
        prompts: The number of category lists to request from each model, from 1 to 1,000.
        seed: The seed that selects the prompts.
        **options: Model and budget options. `budget` limits the total cost of all models.

    Returns:
        The questions, or the cost estimate if `dry_run` is true.

    Raises:
        InputError: If `models` is empty, or `prompts` or an option is invalid.
    """
    require_range("--prompts", prompts, 1, 1000)
    parse_budget(options)
    specs = list(dict.fromkeys([models] if isinstance(models, str) else models))
    if not specs:
        raise InputError("Name at least one model to propose categories.")
    cells = sorted({Cell(prompt) for prompt in build_proposal_prompts(prompts, seed)})

    def estimate_queries(model: Model, cache: ResponseCache) -> Estimate:
        return estimate_cost(
            model, cache.count_uncached([(NEUTRAL_TRANSCRIPT, cells)]), [cell.question for cell in cells]
        )

    def fetch_replies(session: Session) -> list[str]:
        session.cache.fetch([(NEUTRAL_TRANSCRIPT, cells)])
        responses = session.cache.load_responses(NEUTRAL_TRANSCRIPT, cells)
        return [response.reply for _, response in responses if response.reply and not response.missing]

    def build_job(spec: str) -> Job[list[str]]:
        request = build_model_request(spec, options, read="sample", reply_tokens=_MAX_REPLY_TOKENS)
        directory = (
            user_cache_path("spurious")
            / f"questions-{compute_short_hash(f'{open_model(request).identity.key} {seed}')}"
        )
        model = open_model(request, load_identity(directory))
        monitor = DriftMonitor(is_verified=True)  # No statistic depends on which model proposed a category.
        return Job("generate", model, directory, [NEUTRAL_TRANSCRIPT], estimate_queries, fetch_replies, (), monitor)

    return run_jobs(
        list(map(build_job, specs)), options, lambda replies, _: parse_proposed_questions(list(chain(*replies)))
    )
