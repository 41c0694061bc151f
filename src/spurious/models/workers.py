"""A Ray cluster's replicas of a model: starting them, choosing one for a call, and replacing those that fail."""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import batched
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from spurious.errors import InputError, SpuriousError, Stopped
from spurious.models.local.model import ACCELERATOR_CONCURRENCY, LocalModel
from spurious.models.protocol import AttemptFailed, Cell, Identity, Reading, Usage
from spurious.models.request import ModelRequest
from spurious.transcripts.transcript import Transcript

WORKER_TIMEOUT_SECONDS = 300  # with no worker scheduled on any node
_POLL_INTERVAL_SECONDS = 0.05
_LOG = logging.getLogger("spurious")


class ModelReplica:
    """The Ray actor. Its methods are coroutines, so that concurrent calls can share a forward pass."""

    async def load(self, request: ModelRequest, expected: Identity) -> tuple[Identity, str | None]:
        """Return the model's identity, and its warning if it takes the slow path."""
        self._model = LocalModel(request, expected)
        return self._model.identity, self._model.describe_fallback()

    async def ask(self, transcript: Transcript, cells: Sequence[Cell]) -> list[Reading]:
        """Split `cells` into the calls that a single process would make, so that rounding is the same."""
        calls = batched(cells, self._model.limits.cells_per_call, strict=False)
        return [reading for call in calls for reading in await self._model.ask(transcript, call)]


@dataclass(eq=False)
class _Worker:
    resources: dict[str, float]
    actor: Any
    scheduled: Future[Any]  # done once the actor has a node
    loaded: Future[tuple[Identity, str | None]]
    call_count: int = 0  # in flight
    cached_digest: str = ""  # of its last transcript


class WorkerPool:
    def __init__(self, request: ModelRequest, expected: Identity) -> None:
        self._request, self._identity = request, expected
        use_gpus = request.device == "cuda"
        self._calls_per_worker = ACCELERATOR_CONCURRENCY if use_gpus else 1
        self._workers = [self._start_worker(resources) for resources in _plan_resources(use_gpus)]
        self._last_scheduled_time = time.monotonic()
        if not self._workers:
            raise InputError(f"The Ray cluster has no {request.device} resources. Add a node, or change --device.")

    @property
    def capacity(self) -> int:
        """The number of calls that may be in flight."""
        return len(self._workers) * self._calls_per_worker

    def wait_for_identity(self) -> Identity:
        """Block until any worker has loaded the model. The others join when they are ready."""
        while not (ready := self._poll_workers()):
            time.sleep(_POLL_INTERVAL_SECONDS)
        self._identity, warning = ready[0].loaded.result()
        if warning:
            _LOG.warning(warning)
        return self._identity

    async def ask(self, transcript: Transcript, cells: Sequence[Cell]) -> Sequence[Reading]:
        while not (available := [w for w in self._poll_workers() if w.call_count < self._calls_per_worker]):
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        worker = min(
            available, key=lambda w: (w.call_count, w.cached_digest != transcript.digest, bool(w.cached_digest))
        )
        worker.call_count += 1
        worker.cached_digest = transcript.digest
        try:
            readings: list[Reading] = await worker.actor.ask.remote(transcript, cells)
        except RayError as error:
            _reraise_spurious_error(error)
            if worker in self._workers:  # Another of its calls may have replaced it already.
                ray.kill(worker.actor)
                self._workers[self._workers.index(worker)] = self._start_worker(worker.resources)
            raise AttemptFailed("passing", f"A Ray worker was lost: {_get_cause(error)}", usage=Usage()) from None
        finally:
            worker.call_count -= 1
        return readings

    def terminate(self) -> None:
        while self._workers:
            ray.kill(self._workers.pop().actor)

    def _start_worker(self, resources: dict[str, Any]) -> _Worker:
        actor: Any = ray.remote(**resources)(ModelReplica).remote()
        scheduled = actor.__ray_ready__.remote().future()
        return _Worker(resources, actor, scheduled, actor.load.remote(self._request, self._identity).future())

    def _poll_workers(self) -> list[_Worker]:
        """Return the workers that have loaded the model, and remove those that failed to."""
        ready = []
        for worker in [worker for worker in self._workers if worker.loaded.done()]:
            if error := worker.loaded.exception():
                _reraise_spurious_error(error)
                ray.kill(worker.actor)
                self._workers.remove(worker)
                if not self._workers:
                    raise Stopped(f"No Ray worker could load the model: {_get_cause(error)} Any work is saved.")
            else:
                self._validate_identity(worker.loaded.result()[0])
                ready.append(worker)
        if any(worker.scheduled.done() for worker in self._workers):
            self._last_scheduled_time = time.monotonic()
        elif time.monotonic() - self._last_scheduled_time > WORKER_TIMEOUT_SECONDS:
            raise Stopped(
                f"The Ray cluster has had no free node for {WORKER_TIMEOUT_SECONDS} s. Any work is saved: run again."
            )
        return ready

    def _validate_identity(self, actual: Identity) -> None:
        expected = self._identity
        if actual.weights != expected.weights or not expected.settings.items() <= actual.settings.items():
            raise InputError(
                f"A Ray worker has {actual.describe_difference(expected)}. Give every node the same files."
            )


def _plan_resources(use_gpus: bool) -> list[dict[str, float]]:
    """Give each worker one GPU, or all of a node's cores: a replica for each core would only multiply the memory."""
    if use_gpus:
        return [{"num_gpus": 1, "num_cpus": 0}] * int(ray.cluster_resources().get("GPU", 0))
    core_counts = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    return [{"num_cpus": count} for count in sorted(core_counts, reverse=True) if count]


def _reraise_spurious_error(error: BaseException) -> None:
    if isinstance(error, RayTaskError) and isinstance(error.cause, SpuriousError):
        raise type(error.cause)(f"On a Ray worker: {error.cause}") from None


def _get_cause(error: BaseException) -> str:
    return str(error).strip().splitlines()[-1]
