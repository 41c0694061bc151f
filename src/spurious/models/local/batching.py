"""Coalescing concurrent calls into one batch."""

import asyncio
from collections.abc import Callable, Sequence


class CallBatcher[Request, Response]:
    """Calls that are submitted in the same iteration of the event loop are processed together."""

    def __init__(self, process: Callable[[list[Request]], Sequence[Response]]) -> None:
        self._process = process
        self._pending: list[tuple[Request, asyncio.Future[Response]]] = []

    async def submit(self, request: Request) -> Response:
        future: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
        self._pending.append((request, future))
        try:
            await asyncio.sleep(0)
            if not future.done():
                self._flush()
        finally:
            self._pending = [call for call in self._pending if call[1] is not future]
        return future.result()

    def _flush(self) -> None:
        calls, self._pending = self._pending, []
        try:
            responses = self._process([request for request, _ in calls])
        except Exception as error:
            for _, future in calls:
                future.set_exception(error)
        else:
            for (_, future), response in zip(calls, responses, strict=True):
                future.set_result(response)
