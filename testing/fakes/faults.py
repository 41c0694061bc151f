"""The faults that a test can inject, by name."""

import time
from email.utils import formatdate
from math import ceil

from .errors import HttpError

GOOGLE_RPC = "type.googleapis.com/google.rpc."


def _make_google_quota(period):
    violation = {"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel"}
    return {"@type": GOOGLE_RPC + "QuotaFailure", "violations": [violation]}


def _make_openai_quota(code):
    return {"status": 429, "message": "This account cannot be billed for more usage.", "code": code}


# Each provider's billing errors. The fault "no-credit" returns the provider's first.
NO_CREDIT = {
    "openai": {
        "insufficient-quota": _make_openai_quota("insufficient_quota"),
        "balance-exhausted": _make_openai_quota("credit_balance_exhausted"),
        "project-spend-limit": _make_openai_quota("project_spend_limit_exceeded"),
        "organization-spend-limit": _make_openai_quota("organization_spend_limit_exceeded"),
        "usage-limit": _make_openai_quota("organization_usage_limit_exceeded"),
    },
    "anthropic": {
        "402": {"status": 402, "message": "Payment is required."},
        "low-credit": {"status": 400, "message": "Your credit balance is too low."},
        "own-spend-limit": {"status": 400, "message": "You have reached your specified API usage limits."},
        "enforced-spend-limit": {
            "status": 429,
            "message": "This organization is paused.",
            "details": {"error_code": "enforced_spend_limit_reached"},
        },
    },
    "openrouter": {
        "402": {"status": 402, "message": "Insufficient credits."},
        "402-in-200": {"status": 402, "message": "Insufficient credits.", "under_200": True},
    },
    "litellm": {
        f"budget-{status}": {"status": status, "message": "Budget has been exceeded!", "code": "budget_exceeded"}
        for status in (400, 429)
    },
    "google": {"daily-quota": {"status": 429, "message": "Quota exceeded.", "details": [_make_google_quota("Day")]}},
}
OVERLOAD_FAULTS = tuple(
    status + variant for status in ("429", "503", "529") for variant in ("", "-date", "-ms", "-bare")
)
ERROR_FAULTS = ("400", "401", "500", "error-in-200", "no-credit")
TRANSPORT_FAULTS = ("drop", "html", "html-502", "redirect")
# The model ran, so these are billed.
LOST_RESPONSE_FAULTS = ("cut-json", "drop-after-billing")
NON_ANSWERS = (
    "empty",
    "refusal",
    "content-filter",
    "tool-call",
    "reasoning",
    "null-logprobs",
    "omit-token",
    "omit-chosen-token",
    "raw-tokens",
    "content-chunks",
    "ignore-n",
)
SILENT_FAULTS = ("cache-miss", "truncate", "changed-model", "changed-provider", "standard-tier")
FAULTS = OVERLOAD_FAULTS + ERROR_FAULTS + TRANSPORT_FAULTS + LOST_RESPONSE_FAULTS + NON_ANSWERS + SILENT_FAULTS


def raise_if_error(fault, provider, retry_after):
    billing_errors = NO_CREDIT.get(provider, NO_CREDIT["openai"])
    if fault == "no-credit" or fault in billing_errors:
        raise HttpError(**billing_errors.get(fault, next(iter(billing_errors.values()))))
    if fault in OVERLOAD_FAULTS:
        raise _make_overload_error(int(fault[:3]), fault[4:], provider, retry_after)
    match fault:
        case "400":
            raise HttpError(400, "A message in this conversation is invalid.", param="messages")
        case "401":
            raise make_invalid_key_error(provider)
        case "500" | "error-in-200":
            # OpenRouter has sent its status before an upstream fails.
            raise HttpError(500, "The server failed.", under_200=fault != "500" or provider == "openrouter")
    assert fault in FAULTS, f"{provider} has no fault named {fault!r}"


def make_invalid_key_error(provider):
    return HttpError(400 if provider == "google" else 401, "API key not valid.", code="invalid_api_key")


def _make_overload_error(status, variant, provider, seconds):
    headers = {
        "": {"Retry-After": f"{seconds:g}"},
        "date": {"Retry-After": formatdate(ceil(time.time() + seconds), usegmt=True)},
        "ms": {"retry-after-ms": f"{seconds * 1000:g}"},
        "bare": None,
    }[variant]
    if status != 429:
        return HttpError(status, "Overloaded.", headers=headers)
    details = None
    if provider == "google" and not variant:
        headers, details = (
            None,
            [_make_google_quota("Minute"), {"@type": GOOGLE_RPC + "RetryInfo", "retryDelay": f"{seconds:g}s"}],
        )
    return HttpError(429, "Rate limit reached.", code="rate_limit_exceeded", headers=headers, details=details)
