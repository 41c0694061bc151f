"""The fake's state, request handler and server thread."""

import asyncio
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from aiohttp import web
from pydantic_core import from_json, to_json

from . import bodies, chat, faults, messages, responses, routes
from .billing import Cache, RequestHistory, Usage
from .errors import HttpError, require
from .replies import generate_reply, get_answer_distribution
from .rules import Rules


class Record(NamedTuple):
    time: float  # on arrival, by the fake's clock
    status: int  # 0 for a dropped connection
    question: str | None = None
    transcript: str | None = None  # a hash of its text
    dollars: float = 0.0
    cached: int = 0
    fault: str | None = None
    error: str | None = None


@dataclass(slots=True, repr=False)
class Fake:
    """A fake provider. Every option may be reassigned while the server runs."""

    rules: Rules
    latency: float = 0
    fault: Callable[[int, dict], str | None] | None = None  # (request index from 0, body) -> a fault's name
    reply: Callable[[str, str], str | dict] = (
        get_answer_distribution  # (transcript, question) -> answer or distribution
    )
    key: str | None = None
    clock: Callable[[], float] = time.monotonic
    cache_works: bool = True
    overflow_rpm: int | None = None
    max_concurrency: int | None = None
    bytes_per_token: float = 4
    reasoning_tokens: int = 200
    retry_after: float = 1
    redirect_to: str | None = None  # another fake's `url`

    url: str = ""
    bill: float = 0.0
    request_count: int = 0
    log: list = field(default_factory=list)
    last_body: dict | None = None
    headers_seen: dict = field(default_factory=lambda: defaultdict(set))  # lower-case name -> values
    peak_concurrency: int = 0
    _in_flight: int = 0
    _cache: Cache = field(default_factory=Cache)
    _request_history: RequestHistory = field(default_factory=RequestHistory)
    _internal_error: Exception | None = None

    def compute_min_bill(self):
        """Return the cost of one cache write per transcript and reads after it, without optional reasoning."""
        return self._request_history.compute_min_bill(self.rules)

    def get_stats(self):
        totals = {"requests": self.request_count, "bill": self.bill, "min_bill": self.compute_min_bill()}
        return totals | {
            "cached_tokens": sum(record.cached for record in self.log),
            "peak_concurrency": self.peak_concurrency,
        }

    async def handle(self, request):
        for name, value in request.headers.items():
            self.headers_seen[name.lower()].add(value)
        if request.path == "/stats":
            return _make_json_response(self.get_stats())
        raw_body, record = await request.read(), {"time": self.clock()}
        self._in_flight += 1
        self.peak_concurrency = max(self.peak_concurrency, self._in_flight)
        try:
            response = await self._respond(request, raw_body, record)
        except HttpError as error:
            record["error"] = str(error)
            response = _make_json_response(error.build_body(self.rules.provider), error.http_status, error.headers)
        except Exception as error:
            # A client would retry the 500 and hide the bug, so `serve` re-raises the error on exit.
            self._internal_error = error
            raise
        finally:
            self._in_flight -= 1
        self.log.append(Record(status=0 if response is None else response.status, **record))
        if response is None and request.transport:
            request.transport.abort()
        return web.Response() if response is None else response

    async def _respond(self, request, raw_body, record):
        rules, request_index = self.rules, self.request_count
        self.request_count += 1
        api, body, prompt = self._parse_request(request, raw_body, request_index)
        record.update(question=sys.intern(prompt.question), transcript=prompt.digest)
        if self.max_concurrency is not None and self._in_flight > self.max_concurrency:
            fault = "429-bare"
        else:
            fault = self.fault and self.fault(request_index, body)
        if fault:
            record["fault"] = fault
            faults.raise_if_error(fault, rules.provider, self.retry_after)
        if fault in faults.TRANSPORT_FAULTS:
            return self._inject_transport_fault(fault, request.path)
        if fault == "truncate":
            prompt.truncate_to_context(sum(prompt.tokens) // 2, "drop-oldest", self.bytes_per_token)
        prompt.truncate_to_context(rules.context, rules.overflow, self.bytes_per_token)
        prompt.flex &= fault != "standard-tier"
        if fault == "changed-provider":
            prompt.upstream = "Elsewhere"
        if not fault and rules.provider == "anthropic" and prompt.blocks[prompt.question_index - 1].role == "tool":
            fault = "empty"  # Claude tends to end its turn when text directly follows a tool result

        usage, entries = Usage(sum(prompt.tokens)), {}
        if rules.cache and self.cache_works and fault != "cache-miss":
            usage, entries = self._cache.look_up_prompt(prompt, rules, self.clock(), self.overflow_rpm)
        reply = generate_reply(prompt, self.reply, self.reasoning_tokens, fault)
        record.update(
            dollars=usage.compute_cost(reply.text_tokens + reply.reasoning_tokens, rules.prices, prompt.flex),
            cached=usage.read,
        )
        self.bill += record["dollars"]
        await asyncio.sleep(self.latency)
        self._cache.store_entries(entries, self.clock())
        if fault not in faults.LOST_RESPONSE_FAULTS and (reply.text_tokens or reply.stop != "length"):
            self._request_history.record_request(
                prompt, reply.text_tokens + reply.reasoning_tokens * (rules.reasoning_policy == "always")
            )

        build_body = bodies.build_message if api == "messages" else bodies.build_chat_completion
        payload = build_body(prompt, reply, usage, rules, fault)
        payload = responses.convert_completion(payload) if api == "responses" else payload
        model = (rules.reported_model or rules.model) + "-next" * (fault == "changed-model")
        response = _make_json_response(payload | {"model": model})
        if fault == "cut-json":
            response.body = response.body[: len(response.body) // 2]
        return None if fault == "drop-after-billing" else response

    def _parse_request(self, request, raw_body, request_index):
        rules = self.rules
        api, path_model = routes.parse_route(request, rules)
        if self.key is not None and not routes.is_authenticated(request, raw_body, rules, self.key):
            raise faults.make_invalid_key_error(rules.provider)
        require(request.content_type == "application/json", "The content type must be application/json.")
        try:
            self.last_body = body = from_json(raw_body, cache_strings="keys")
            if (model := path_model or body["model"]) != rules.model:
                raise HttpError(404, f"The model {model!r} does not exist.", code="model_not_found")
            require(not body.get("stream"), "This fake does not stream.", "stream")
            if api == "messages":
                require(not rules.cloud or "model" not in body, "model: extra inputs are not permitted.")
                version = body.pop("anthropic_version") if rules.cloud else request.headers.get("anthropic-version")
                require(version, "anthropic-version: header is required.")
                require(version < "2026-10-21" or "temperature" not in body, "`temperature` is not supported.")
            protocol_body = responses.convert_request(body, rules) if api == "responses" else body
            prompt = (messages if api == "messages" else chat).parse_request(protocol_body, rules, request_index)
            prompt.count_tokens(self.bytes_per_token)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise HttpError(400, f"Malformed request: {error!r}") from error
        return api, body, prompt

    def _inject_transport_fault(self, fault, path):
        if fault == "drop":
            return None
        if fault == "redirect":
            assert self.redirect_to.startswith("http://127.0.0.1:"), "redirect_to must be a loopback URL"
            return web.Response(status=307, headers={"Location": self.redirect_to.removesuffix("/v1") + path})
        page = "<html><body>Bad gateway</body></html>"
        return web.Response(status=200 if fault == "html" else 502, text=page, content_type="text/html")


def _make_json_response(body, status=200, headers=None):
    return web.Response(body=to_json(body), status=status, headers=headers, content_type="application/json")


@contextmanager
def serve(rules, **options):
    """Run a `Fake` in a background thread, on a free loopback port."""
    fake, loop = Fake(rules, **options), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)

    async def start_server():
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", fake.handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return runner

    thread.start()
    runner = asyncio.run_coroutine_threadsafe(start_server(), loop).result()
    has_version_path = rules.cloud == "vertex" or not (rules.provider == "anthropic" or rules.cloud)
    fake.url = f"http://127.0.0.1:{runner.addresses[0][1]}" + "/v1" * has_version_path
    try:
        yield fake
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
        if fake._internal_error:
            raise fake._internal_error
