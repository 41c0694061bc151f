"""Agreeing on a spending cap, and enforcing it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from spurious.errors import InputError, Stopped
from spurious.inference.estimate import Estimate
from spurious.inference.store import Store
from spurious.models.protocol import Usage

UNCONFIRMED_CAP_USD = 1.0
_MIN_CACHE_OVERRUN = 1.25
_SURCHARGE_SETTING = "reservation surcharge"

Confirm = Callable[[str], bool | None]  # returns None if there is no terminal to ask on


@dataclass(frozen=True)
class BudgetPolicy:
    budget: float | None = None
    yes: bool = False
    accepted_usd: float | None = None  # the cap that `yes` has already accepted in this command; it accepts only one

    def __post_init__(self) -> None:
        if self.budget is not None and not 0 <= self.budget < math.inf:
            raise InputError(f"The budget is {self.budget}, and must be an amount of dollars, 0 or more.")

    def choose_cap(
        self, estimate: Estimate, spent_usd: float, agreed_usd: float | None, confirm: Confirm
    ) -> float | None:
        """Return the cap over all of a job's resumes, or None if the user accepted an unknown price."""
        expected_usd, max_usd = estimate.expected.dollars, estimate.most.dollars
        if expected_usd is None or max_usd is None:
            problem = f"{estimate.model} has no known price"
            if self.budget is not None:
                raise InputError(f"{problem}, so --budget cannot be enforced. Add --price IN,OUT.")
            size = f"{estimate.most.calls:,} calls and about {estimate.most.input_tokens:,} input tokens"
            self._require_confirmation(confirm, f"{problem}, and this takes up to {size}.", "--price IN,OUT")
            return None
        if self.budget is not None:
            return self.budget
        # The default cap has no margin for an estimate that has since risen, as when a deployment's price is found.
        if agreed_usd is not None and agreed_usd != UNCONFIRMED_CAP_USD and spent_usd + expected_usd <= agreed_usd:
            return agreed_usd
        if max_usd == 0 or spent_usd + max_usd <= UNCONFIRMED_CAP_USD:
            return max(spent_usd, UNCONFIRMED_CAP_USD)
        max_usd = math.ceil(max_usd * 100) / 100
        message = f"This should cost about ${expected_usd:,.2f}, and will be capped at ${max_usd:,.2f}."
        if self.accepted_usd is not None:
            raise InputError(
                f"The trial calls raised the estimate to about ${expected_usd:,.2f}, and at most ${max_usd:,.2f}. "
                f"--yes accepted ${self.accepted_usd:,.2f}. Add --budget USD."
            )
        self._require_confirmation(confirm, message, "--budget USD")
        return spent_usd + max_usd

    def _require_confirmation(self, confirm: Confirm, message: str, flag: str) -> None:
        answer = self.yes or confirm(f"{message} Continue?")
        if answer is None:
            raise InputError(f"{message} Add {flag}, or --yes to accept that.")
        if not answer:
            raise InputError("Cancelled.")


@dataclass(frozen=True, slots=True)
class Reservation:
    attempt_id: int
    reserved_usd: float | None


class Ledger:
    """Reserves each call's worst-case cost before it is sent, so that the total cannot exceed `cap_usd`."""

    def __init__(self, store: Store, job_name: str) -> None:
        self._store, self._job_name = store, job_name
        self.cap_usd: float | None = None
        self.spent_usd = store.get_usage(job_name).cost_usd or 0.0
        self.prompt_tokens = self.cached_tokens = 0
        self._reserved_usd = 0.0
        self._estimate: Estimate | None = None
        self._max_projected_usd, self._remaining_call_count = math.inf, 0
        # Added to every quote, once this server has billed more than a quote's worst case.
        self._surcharge_usd = store.get_setting(_SURCHARGE_SETTING, float) or 0.0

    def set_estimate(self, estimate: Estimate, budget_usd: float | None) -> None:
        """Set the work that remains. Its bill may be projected up to the budget, or else the estimate's maximum."""
        self._estimate, self._remaining_call_count = estimate, estimate.expected.calls
        self._max_projected_usd = self.spent_usd + (estimate.most.dollars or 0) if budget_usd is None else budget_usd

    def check_projection(self, miss_rate: float) -> Stopped | None:
        """Return an error if the remaining calls would exceed the budget because of cache misses at this rate."""
        estimate = self._estimate
        if not (miss_rate and estimate and estimate.expected.dollars and estimate.uncached_dollars):
            return None
        remaining_fraction = max(0, self._remaining_call_count) / max(1, estimate.expected.calls)
        cached_usd = self.spent_usd + remaining_fraction * estimate.expected.dollars
        uncached_usd = self.spent_usd + remaining_fraction * estimate.uncached_dollars
        projected_usd = cached_usd + miss_rate * (uncached_usd - cached_usd)
        # A budget may be below the estimate on purpose, and then the cache is not the cause.
        if projected_usd <= max(self._max_projected_usd, _MIN_CACHE_OVERRUN * cached_usd):
            return None
        return Stopped(
            f"The prompt cache is not hitting as estimated, so this would cost ${projected_usd:,.2f} or more, and "
            f"about ${uncached_usd:,.2f} uncached, where ${self._max_projected_usd:,.2f} is allowed. Stopped, with the "
            "work saved. Fix the cache, pass a larger --budget, or add --no-cache to pay the full price."
        )

    def reserve_cost(self, digest: str, cell_count: int, worst_case_usd: float | None) -> Reservation | None:
        """Return None if the call could exceed the cap."""
        amount = None if worst_case_usd is None else worst_case_usd + self._surcharge_usd
        if amount and self.cap_usd is not None and self.spent_usd + self._reserved_usd + amount > self.cap_usd:
            return None
        self._reserved_usd += amount or 0.0
        return Reservation(self._store.begin_attempt(self._job_name, digest, cell_count, amount), amount)

    def settle_reservation(self, reservation: Reservation, outcome: str, usage: Usage | None) -> Stopped | None:
        """Record an attempt's usage, or its reservation if that is unknown. Return an error if it billed more."""
        reserved_usd = reservation.reserved_usd
        usage = usage or Usage(dollars=reserved_usd)
        self._reserved_usd -= reserved_usd or 0.0
        self.spent_usd += usage.dollars or 0.0
        self._remaining_call_count -= outcome == "answered"
        self.prompt_tokens += usage.prompt_tokens
        self.cached_tokens += usage.cached_tokens
        self._store.end_attempt(reservation.attempt_id, outcome, usage)
        if reserved_usd is None or usage.dollars is None or usage.dollars <= reserved_usd + 1e-12:
            return None
        self._surcharge_usd = max(self._surcharge_usd, 2 * usage.dollars)
        self._store.set_setting(_SURCHARGE_SETTING, self._surcharge_usd)
        if not reserved_usd:  # It was presumed free, so no reservation could have been large enough.
            return None
        return Stopped(
            f"A reply billed ${usage.dollars:.4g} ({usage.prompt_tokens:,} input and {usage.output_tokens:,} output "
            f"tokens), and at most ${reserved_usd:.4g} was reserved for it, so the estimate is too low. Stopped, with "
            "the work saved. Check the server's token limits and --price. The same command resumes, with larger "
            "reservations."
        )

    def commit(self) -> None:
        self._store.commit()
