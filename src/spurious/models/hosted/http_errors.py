"""Classifying an error response by its cause."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from spurious.models.protocol import AttemptFailed, Failure, Usage
from spurious.text import replace_surrogates

_BILLING_PATTERN = re.compile(
    r"insufficient_quota|credit_balance_exhausted|spend_limit|usage_limit_exceeded|PerDay"
    r"|credit balance|specified (workspace )?API usage limits|billing_error"
)
# Gateways word a spent budget in many ways, and send it under any status.
_SPENT_BUDGET_PATTERN = re.compile(
    r"budget[_ ]?(limit )?(has been |is |was )?(exceeded|exhausted|reached)"
    r"|(exceeded|crossed|over)[_ ]?(\w+ ){0,2}budget"
    r"|insufficient[_ ](user_quota|balance|credit|funds)|out of credit|key limit exceeded|tokens per day",
    re.IGNORECASE,
)
_INVALID_KEY_PATTERN = re.compile(r"API_KEY_INVALID|API key (not valid|expired)|valid API key")
_MODERATION_PATTERN = re.compile(r"moderation|flagged|content[_ ](filter|policy)|guardrail", re.IGNORECASE)
_RETRY_DELAY_PATTERN = re.compile(r'"retryDelay": "([\d.]+)s"')
_FAILURE_HINTS = {"billing": " The account is out of credit, quota or budget.", "denied": " Check the key and the URL."}


def parse_http_error(host: str, status: int, body: Any, headers: Mapping[str, str]) -> AttemptFailed:
    """Convert an error response, whose `body` is decoded JSON or text. If `status` is 200, the body's code applies."""
    error = body[0] if isinstance(body, list) and body else body
    error = error.get("error", error) if isinstance(error, dict) else error
    if not isinstance(error, dict):
        error = {"message": "an HTML page" if "<html" in str(error).lower() else error}
    if status == 200:
        status = int(code) if (code := str(error.get("code"))).isdigit() else 502
    error_json = json.dumps(error)
    summary = replace_surrogates(" ".join(str(error.get("message") or error_json).split())[:300].rstrip("."))
    kind = _classify_failure(status, error_json, headers.get("x-should-retry"))
    # The rest of the body is not searched, since a validation error may quote the transcript.
    if _SPENT_BUDGET_PATTERN.search(f"{error.get('type')} {error.get('code')} {summary}"):
        kind = "billing"
    message = f"{host} returned status {status}: {summary}.{_FAILURE_HINTS.get(kind, '')}"
    return AttemptFailed(kind, message, wait=_parse_retry_delay(headers, error_json), usage=Usage())


def _classify_failure(status: int, error_json: str, should_retry: str | None) -> Failure:
    if status == 402 or _BILLING_PATTERN.search(error_json):
        return "billing"
    is_forbidden = status == 403 and not _MODERATION_PATTERN.search(error_json)
    if status == 401 or 300 <= status < 400 or is_forbidden or _INVALID_KEY_PATTERN.search(error_json):
        return "denied"
    if should_retry == "true" or status in (408, 409, 429) or status >= 500:
        return "final" if should_retry == "false" else "busy" if status in (429, 503, 529) else "passing"
    return "rejected"


def _parse_retry_delay(headers: Mapping[str, str], error_json: str) -> float | None:
    """Return the seconds to wait, from `retry-after-ms`, `Retry-After` (seconds or date) or Google's `retryDelay`."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return float(match[1]) if (match := _RETRY_DELAY_PATTERN.search(error_json)) else None
