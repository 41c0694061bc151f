"""One job's open connection to a model and its store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from anyio.from_thread import BlockingPortal, start_blocking_portal

from spurious.errors import Stopped
from spurious.inference.budget import BudgetPolicy, Ledger
from spurious.inference.cache import Query, QueryBatch, ResponseCache
from spurious.inference.drift import DriftMonitor, Reference
from spurious.inference.estimate import Estimate
from spurious.inference.progress import Progress, ProgressReporter
from spurious.inference.scheduler import Scheduler
from spurious.inference.store import Store, open_store
from spurious.models.protocol import Cell, Identity, Model, Reading, Remote, TrialCallFailed
from spurious.transcripts.transcript import Transcript


class Session:
    """Call `set_budget` and then `start`. After that, `cache.fetch` computes responses."""

    cache: ResponseCache

    def __init__(
        self,
        model: Model,
        store: Store,
        job_name: str,
        reporter: ProgressReporter,
        portal: BlockingPortal,
        drift_monitor: DriftMonitor,
    ) -> None:
        self.model, self.store, self.reporter, self.job_name = model, store, reporter, job_name
        self.ledger = Ledger(store, job_name)
        self._saved_cell_count = self._expected_call_count = 0
        self._portal, self._drift_monitor = portal, drift_monitor
        self._scheduler: Scheduler | None = None
        self._has_accepted_unknown_price = False
        if isinstance(model, Remote):
            reporter.note(f"Calls go to {model.host}.")

    @property
    def cost_usd(self) -> float | None:
        """The job's cost over all its resumes, or None if the price is unknown."""
        return self.store.get_usage(self.job_name).cost_usd

    @property
    def new_call_count(self) -> int:
        return self._scheduler.sent_cell_count if self._scheduler else 0

    def set_budget(self, estimate: Estimate, policy: BudgetPolicy) -> None:
        """Set the ledger's cap, asking the user if `estimate` exceeds what `policy` allows."""
        self._expected_call_count = self._saved_cell_count + estimate.expected.calls
        self.ledger.set_estimate(estimate, policy.budget)
        if self._has_accepted_unknown_price and estimate.expected.dollars is None:
            return
        ledger, setting_name = self.ledger, f"{self.job_name} cap"
        agreed_usd = self.store.get_setting(setting_name, float)
        ledger.cap_usd = policy.choose_cap(estimate, ledger.spent_usd, agreed_usd, self.reporter.confirm)
        self._has_accepted_unknown_price = ledger.cap_usd is None
        if policy.budget is None and ledger.cap_usd is not None:
            self.store.set_setting(setting_name, ledger.cap_usd)
        if policy.budget is not None and ledger.spent_usd + (estimate.expected.dollars or 0) > policy.budget:
            self.reporter.note(
                f"The remaining calls should cost ${estimate.expected.dollars:,.2f}, which is more than the budget "
                "allows. The run will not exceed it."
            )

    def start(self, longest_transcript: Transcript) -> None:
        """Detect a served model's capabilities, which settles its identity."""
        if isinstance(self.model, Remote):
            self.model = self.model.detect_capabilities(self._send_trial_call, longest_transcript)
        identity, stored = self.model.identity, self.store.get_setting("model", Identity)
        self.cache = ResponseCache(self.store, identity, self._fetch_verified)
        self.store.delete_failed_responses()
        self._scheduler = Scheduler(self.model, self.ledger, self._save_responses)
        # Cached responses of another address are not reported as this one's until it is seen to serve the same model.
        if stored is not None and stored.address != identity.address:
            self._verify_model()
        self.store.set_setting("model", identity)

    def fetch_reference(self) -> list[Reference]:
        """Return the reference responses of the model behind this store's responses. Empty if it cannot be swapped."""
        if self.load_reference() is None:
            self._verify_model()
        return self.load_reference() or []

    def load_reference(self) -> list[Reference] | None:
        return self._drift_monitor.load_reference(self.cache)

    async def close(self) -> None:
        if self._scheduler is not None:
            await self._scheduler.drain_requests()
        if isinstance(self.model, Remote):
            await self.model.close()

    def _fetch_verified(self, queries: QueryBatch) -> None:
        """Cached and new responses meet only here, so this is where a swapped model is detected."""
        uncached = self._iter_uncached(queries)
        if (first := next(uncached, None)) is not None:
            self._verify_model()
            self._run_scheduler(chain([first], uncached))

    def _verify_model(self) -> None:
        def fetch_unverified(queries: QueryBatch) -> None:
            self._run_scheduler(self._iter_uncached(queries))

        self._drift_monitor.verify_model(self.model, ResponseCache(self.store, self.cache.identity, fetch_unverified))

    def _iter_uncached(self, queries: QueryBatch) -> Iterator[Query]:
        """A call that failed in this session is not sent again, and neither is a copy of a query."""
        seen: set[tuple[str, int]] = set()
        for transcript, cells in queries:
            if (key := (self.cache.get_key(transcript), hash(tuple(cells)))) not in seen:
                seen.add(key)
                stored = self.cache.get_query_costs(transcript)
                if uncached_cells := sorted(cell for cell in cells if cell not in stored):
                    yield transcript, uncached_cells

    def _run_scheduler(self, queries: Iterator[Query]) -> None:
        assert self._scheduler is not None, "start() must be called first"
        self._portal.call(self._scheduler.run_queries, queries)

    def _save_responses(self, transcript: Transcript, cells: Sequence[Cell], responses: Sequence[Reading]) -> None:
        self.cache.save_responses(transcript, zip(cells, responses, strict=True))
        self._saved_cell_count += len(cells)
        ledger, total_count = self.ledger, max(self._saved_cell_count, self._expected_call_count)
        hit_rate = ledger.cached_tokens / ledger.prompt_tokens if ledger.cached_tokens else None
        self.reporter.update_progress(Progress(self._saved_cell_count, total_count, ledger.spent_usd, hit_rate))

    def _send_trial_call(self, model: Model, transcript: Transcript, cell: Cell) -> Reading:
        """Send one call of the capability check. It is billed and retried like any other, but not cached."""
        responses: list[Reading] = []
        scheduler = Scheduler(model, self.ledger, lambda _transcript, _cells, received: responses.extend(received))
        self._portal.call(scheduler.run_queries, iter([(transcript, [cell])]))
        if responses[0].missing == "error":
            raise TrialCallFailed(f"{responses[0].detail} Check the address and the server, and run again.")
        return responses[0]


@contextmanager
def open_session(
    model: Model, directory: Path, job_name: str, reporter: ProgressReporter, drift_monitor: DriftMonitor
) -> Iterator[Session]:
    try:
        # The event loop has its own thread, so that this works inside a notebook's running loop.
        with open_store(directory) as store, start_blocking_portal() as portal:
            session = Session(model, store, job_name, reporter, portal, drift_monitor)
            try:
                yield session
            finally:
                portal.call(session.close)
    except KeyboardInterrupt:
        raise Stopped(f"Interrupted. The work is saved in {directory}, and the same command resumes it.") from None
