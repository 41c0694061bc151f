"""Sending requests. The official SDK's client addresses and authenticates them, and aiohttp carries them.

Unless they are signed, requests to one path differ only in their bodies. The SDK then builds one, and the next ones
reuse its URL and headers, because the SDK's request path takes five times the CPU time of sending.
"""

import errno
import importlib
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
from yarl import URL

from spurious.errors import InputError
from spurious.models.hosted.endpoint import Endpoint
from spurious.models.hosted.http_errors import parse_http_error
from spurious.models.hosted.providers import JsonObject, Provider
from spurious.models.hosted.sdk_clients import create_sdk_client, require_credential_library
from spurious.models.protocol import AttemptFailed, Failure, Usage

_SDK_HOSTS = ("api.openai.com", "api.anthropic.com")
# The SDKs read other headers from the environment, such as an organization ID. Those go to _SDK_HOSTS only.
_HEADERS_FOR_ANY_HOST = ("accept", "content-type", "user-agent", "anthropic-version")
_CONNECT_TIMEOUT_SECONDS = 15
_READ_TIMEOUT_SECONDS = 600
_FLEX_READ_TIMEOUT_SECONDS = 960  # A flex call may be queued for 15 minutes.
_REUSE_SECONDS = 30  # Google's and Azure's libraries renew a token minutes before it expires.
_UNBILLED = Usage()


class HttpReply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    text: str


class _PreparedRequest(NamedTuple):
    url: URL
    headers: dict[str, str]
    # Bedrock and Vertex take the API version in place of the model, which is the first field of every body.
    own_head: bytes
    sdk_head: bytes
    expires_at: float


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self, endpoint: Endpoint, timeout_seconds: float) -> None:
        url, self._host = URL(endpoint.url), endpoint.host
        bypasses_proxy = endpoint.is_loopback or proxy_bypass(url.host or "")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=httpx2.create_ssl_context()),
            proxy=None if bypasses_proxy else getproxies().get(url.scheme) or getproxies().get("all"),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS, sock_read=timeout_seconds),
        )

    async def post(self, url: URL, headers: Mapping[str, str], body: bytes) -> HttpReply:
        try:
            # A redirect could send the API key and the transcript to another host.
            async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                return HttpReply(response.status, response.headers, (await response.read()).decode(errors="replace"))
        except aiohttp.ClientConnectorError as error:
            kind: Failure = "busy" if error.errno == errno.EMFILE else "passing"
            raise AttemptFailed(kind, f"Cannot connect to {self._host}.", usage=_UNBILLED) from None
        except aiohttp.ClientError, TimeoutError:
            raise AttemptFailed("passing", f"Lost the connection to {self._host}.") from None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Pass the reply through the SDK unparsed, so that errors are classified in one place."""
        reply = await self.post(*_get_url_and_headers(request), await request.aread())
        return httpx2.Response(200, content=b"", extensions={"reply": reply})

    async def aclose(self) -> None:
        await self._session.close()


class Connection:
    """A connection pool to one endpoint. It opens at the first request, so a dry run needs no API key."""

    def __init__(self, provider: Provider, endpoint: Endpoint, is_flex: bool) -> None:
        self._provider, self._endpoint, self._host = provider, endpoint, endpoint.host
        self.timeout_seconds = _FLEX_READ_TIMEOUT_SECONDS if is_flex else _READ_TIMEOUT_SECONDS
        self._transport: _Transport | None = None
        self._sdk_client: Any = None
        self._api_key: str | None = None
        self._prepared: dict[str, _PreparedRequest] = {}  # by path
        self.server_name = ""  # the last response's Server header and system fingerprint

    async def post_json(self, path: str, body: bytes) -> tuple[JsonObject, Mapping[str, str]]:
        """Send `body` once and return the decoded response and its headers, or raise `AttemptFailed`."""
        prepared = self._prepared.get(path)
        if (
            self._transport
            and prepared
            and time.monotonic() < prepared.expires_at
            and body.startswith(prepared.own_head)
        ):
            body = prepared.sdk_head + body[len(prepared.own_head) :]
            status, headers, text = await self._transport.post(prepared.url, prepared.headers, body)
        else:
            status, headers, text = await self._post_through_sdk(path, body)
        succeeded = status < 300
        if self._api_key and (not succeeded or '"error"' in text):
            text = text.replace(self._api_key, "[key]")  # Some servers echo the key in an error.
        payload: Any = text
        with suppress(ValueError):
            payload = json.loads(text)
        if succeeded and payload is text:
            raise AttemptFailed("passing", f"{self._host} returned a response that is not JSON.")
        if not succeeded or not isinstance(payload, dict) or payload.get("error"):
            raise parse_http_error(self._host, status, payload, headers)
        self.server_name = f"{headers.get('server', '')} {payload.get('system_fingerprint', '')}"
        return payload, headers

    async def close(self) -> None:
        transport, self._transport, self._sdk_client = self._transport, None, None
        if transport:
            await transport.aclose()

    async def _post_through_sdk(self, path: str, body: bytes) -> HttpReply:
        expires_at = time.monotonic() + _REUSE_SECONDS
        try:
            client = self._sdk_client = self._sdk_client or self._create_sdk_client()
            options = {"headers": self._get_header_overrides(client)}
            response = await client.post(path, cast_to=httpx2.Response, body=json.loads(body), options=options)
        except Exception as error:  # Each credential library has its own exception types.
            for cause in (error, error.__cause__):
                if isinstance(cause, AttemptFailed):
                    raise cause from None
            problem = "" if isinstance(error, InputError) else f"Cannot authenticate to {self._host}: "
            raise AttemptFailed("denied", f"{problem}{error}", usage=_UNBILLED) from None
        if self._provider.cloud != "bedrock" or self._api_key:  # AWS's signature covers the body.
            url, headers = _get_url_and_headers(response.request)
            del headers["content-length"]
            heads = _find_changed_heads(json.loads(body), json.loads(response.request.content))
            self._prepared[path] = _PreparedRequest(url, headers, *heads, expires_at)
        reply: HttpReply = response.extensions["reply"]
        return reply

    def _create_sdk_client(self) -> Any:
        self._api_key = self._endpoint.load_api_key()
        if self._provider.cloud and not self._api_key:
            require_credential_library(self._provider.cloud)
        self._transport = self._transport or _Transport(self._endpoint, self.timeout_seconds)
        http_client = httpx2.AsyncClient(transport=self._transport, headers={"accept-encoding": "gzip, deflate"})
        return create_sdk_client(self._provider, self._endpoint.url, self._api_key, http_client=http_client)

    def _get_header_overrides(self, client: Any) -> dict[str, Any]:
        if self._endpoint.is_official and self._host in _SDK_HOSTS:
            return dict(client.auth_headers)
        is_anthropic = self._provider.protocol == "messages"
        omit = importlib.import_module("anthropic" if is_anthropic else "openai").omit
        overrides = {name: omit for name in client.default_headers if name.lower() not in _HEADERS_FOR_ANY_HOST}
        own_headers = dict(client.auth_headers)
        if is_anthropic and self._api_key and not self._provider.cloud:
            own_headers["X-Api-Key"] = self._api_key  # The SDK's bearer token is ignored by older compatible servers.
        own_names = set(map(str.lower, own_headers))
        return {name: value for name, value in overrides.items() if name.lower() not in own_names} | own_headers


def _get_url_and_headers(request: httpx2.Request) -> tuple[URL, dict[str, str]]:
    return URL(str(request.url), encoded=True), dict(request.headers)


def _find_changed_heads(own_body: JsonObject, sdk_body: JsonObject) -> tuple[bytes, bytes]:
    """Return the start of a body with the fields that the SDK removed, and with those that it added."""
    removed, added = (
        "".join(f"{json.dumps(key)}: {json.dumps(value)}, " for key, value in first.items() if key not in second)
        for first, second in ((own_body, sdk_body), (sdk_body, own_body))
    )
    return f"{{{removed}".encode(), f"{{{added}".encode()
