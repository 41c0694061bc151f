"""`--ray`: an `hf/` model with a replica on each GPU, or else each machine, of a Ray cluster."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import Self
from urllib.parse import urlsplit

import ray

from spurious.errors import InputError
from spurious.models.local.model import LocalModel
from spurious.models.protocol import Cell, Identity, Quote, Reading, SendTrialCall
from spurious.models.request import ModelRequest
from spurious.models.workers import WorkerPool
from spurious.transcripts.transcript import Transcript

# All that a transcript needs goes in one call, so it stays on the worker that holds its cache.
_CELLS_PER_CALL = 1 << 16
_CONNECT_TIMEOUT_SECONDS = 5


class ClusterModel:
    """Its readings and identity are those of the same model in one process, so either resumes the other's run."""

    def __init__(self, request: ModelRequest, stored_identity: Identity | None = None) -> None:
        if request.device not in (None, "cpu", "cuda"):
            raise InputError(f'The device is "{request.device}". With --ray it is cpu or cuda, and Ray picks the GPUs.')
        self.host = f"the Ray cluster at {request.ray}"
        self._address, self._endpoint = str(request.ray), _parse_endpoint(str(request.ray))
        self._local = LocalModel(replace(request, device="cpu"), stored_identity)  # Its weights are never loaded.
        self.identity = self._local.presumed_identity
        self.limits = replace(self._local.limits, cells_per_call=_CELLS_PER_CALL)
        self._request = replace(request, spec=self.identity.spec)
        self._workers: WorkerPool | None = None
        self._owns_connection = False

    def quote(self, transcript: Transcript, cells: Sequence[Cell]) -> Quote:
        return self._local.quote(transcript, cells)

    def count_tokens(self, transcript: Transcript) -> int:
        return self._local.count_tokens(transcript)

    def detect_capabilities(self, send_trial: SendTrialCall, longest: Transcript) -> Self:
        self._connect()
        device = self._request.device or ("cuda" if ray.cluster_resources().get("GPU") else "cpu")
        # The default dtype depends on the device, which is unknown until now.
        expected = replace(self.identity, settings={**self.identity.settings, "dtype": self._local.get_dtype(device)})
        self._workers = WorkerPool(replace(self._request, device=device), expected)
        self.identity = self._workers.wait_for_identity()
        limits = self._local.get_limits(self.identity)
        self.limits = replace(limits, cells_per_call=_CELLS_PER_CALL, concurrency=self._workers.capacity)
        return self

    async def ask(self, transcript: Transcript, cells: Sequence[Cell]) -> Sequence[Reading]:
        assert self._workers is not None, "detect_capabilities() must be called before ask()"
        return await self._workers.ask(transcript, cells)

    async def close(self) -> None:
        if self._workers is not None:
            self._workers.terminate()
        if self._owns_connection:
            self._owns_connection = False
            await asyncio.to_thread(ray.shutdown)
            ray._private.worker._worker_logs_enabled = True

    def _connect(self) -> None:
        if ray.is_initialized():  # The caller's own connection is theirs to close.
            return
        try:
            if self._endpoint:  # Ray itself would keep trying for minutes.
                socket.create_connection(self._endpoint, _CONNECT_TIMEOUT_SECONDS).close()
            ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError, ImportError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"Cannot join {self.host}: {cause}. Check the address with `ray status`.") from None
        self._owns_connection = True
        # Even without log_to_driver, Ray prints a lost node's logs to stdout, in the middle of --json.
        ray._private.worker._worker_logs_enabled = False


def _parse_endpoint(address: str) -> tuple[str, int] | None:
    """Return the host and port. This also rejects "local", for which Ray would start a cluster of its own."""
    if address == "auto":
        return None
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f'--ray is "{address}", and must be a running cluster\'s HOST:PORT, or auto.')
