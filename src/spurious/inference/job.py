"""The job runner: every command's estimate, dry run, budget, model check and completion."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from spurious.inference.budget import BudgetPolicy
from spurious.inference.cache import ResponseCache
from spurious.inference.drift import DriftMonitor
from spurious.inference.estimate import Estimate, combine_estimates, estimate_cost, sum_known
from spurious.inference.options import InferenceOptions, parse_budget
from spurious.inference.progress import open_terminal_reporter
from spurious.inference.session import Session, open_session
from spurious.inference.store import Store, open_store
from spurious.models.protocol import Model
from spurious.transcripts.transcript import Transcript


@dataclass(frozen=True)
class Job[Output]:
    """One model's part of a command. A budget covers a job and its resumes, until the command completes."""

    name: str
    model: Model
    directory: Path
    transcripts: Iterable[Transcript]  # the longest is used to test a server's context length
    estimate_queries: Callable[[Model, ResponseCache], Estimate]  # of the uncached work
    execute: Callable[[Session], Output]
    notes: Sequence[str] = ()
    drift_monitor: DriftMonitor = field(default_factory=DriftMonitor)

    def estimate_total(self, model: Model, store: Store) -> Estimate:
        """Return the estimate of the uncached work, and of the drift check that precedes it."""
        cache = ResponseCache.for_model(store, model)
        estimate = self.estimate_queries(model, cache)
        counts = self.drift_monitor.count_queries(model, cache, has_uncached_queries=estimate.most.calls > 0)
        return replace(combine_estimates([estimate, estimate_cost(model, counts)]), model=estimate.model)

    def prepare_session(self, session: Session, set_budget: Callable[[Estimate], None]) -> None:
        set_budget(self.estimate_total(self.model, session.store))
        session.start(max(self.transcripts, key=lambda transcript: transcript.tokens))
        if session.model is not self.model:  # The capability check can raise the cost, as when a model must reason.
            set_budget(self.estimate_total(session.model, session.store))


@dataclass(frozen=True)
class CommandUsage:
    new_call_count: int
    cost_usd: float | None  # over all resumes; None if a price is unknown


def run_job[Output](job: Job[Output], options: InferenceOptions) -> Output | Estimate:
    """Run a command that has one job, or estimate it for a dry run."""
    return run_jobs([job], options, lambda outputs, usage: outputs[0])


def run_jobs[Output, Result](
    jobs: list[Job[Output]], options: InferenceOptions, build_result: Callable[[list[Output], CommandUsage], Result]
) -> Result | Estimate:
    """Run `jobs` in order under one budget, or estimate them for a dry run.

    The list is emptied as it is run, so that a finished model's weights are freed.
    """
    policy = parse_budget(options)
    if options.get("dry_run"):
        return _estimate_jobs(jobs)
    unfinished = [(job.directory, job.name) for job in jobs]
    costs: list[float | None] = [_get_spent_usd(job) for job in jobs]
    if len(jobs) > 1:
        with open_terminal_reporter() as reporter:
            cap_usd = policy.choose_cap(_estimate_jobs(jobs), sum(filter(None, costs)), None, reporter.confirm)
    outputs, new_call_count = [], 0
    for index in range(len(jobs)):
        job = jobs.pop(0)
        if len(costs) > 1:
            policy = BudgetPolicy(cap_usd, yes=True)
        with (
            open_terminal_reporter() as reporter,
            open_session(job.model, job.directory, job.name, reporter, job.drift_monitor) as session,
        ):
            session.ledger.spent_usd += sum(filter(None, costs[:index] + costs[index + 1 :]))  # One cap covers all.
            for note in job.notes:
                reporter.note(note)
            job.prepare_session(session, partial(_set_job_budget, session, policy))
            outputs.append(job.execute(session))
            new_call_count += session.new_call_count
            costs[index] = session.cost_usd
            if not jobs:
                session.store.complete_job(unfinished.pop()[1])
    for directory, name in unfinished:
        with open_store(directory) as store:
            store.complete_job(name)
    return build_result(outputs, CommandUsage(new_call_count, sum_known(costs)))


def _set_job_budget(session: Session, policy: BudgetPolicy, estimate: Estimate) -> None:
    """`policy.yes` accepts a job's first estimate, and not a higher one after the trial calls."""
    if policy.yes and policy.budget is None:
        policy = replace(policy, accepted_usd=session.ledger.cap_usd)
    session.set_budget(estimate, policy)


def _estimate_jobs[Output](jobs: Sequence[Job[Output]]) -> Estimate:
    estimates = []
    for job in jobs:
        with open_store(job.directory, read_only=True) as store:
            estimates.append(job.estimate_total(job.model, store))
    return combine_estimates(estimates)


def _get_spent_usd[Output](job: Job[Output]) -> float | None:
    with open_store(job.directory, read_only=True) as store:
        return store.get_usage(job.name).cost_usd
