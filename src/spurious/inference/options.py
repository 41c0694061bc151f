"""The keywords that every function which calls a model accepts."""

from typing import Any, TypedDict

from spurious.inference.budget import BudgetPolicy
from spurious.models.request import ModelRequest


class InferenceOptions(TypedDict, total=False):
    device: str | None
    dtype: str | None
    ray: str | None
    base_url: str | None
    api_key_env: str | None
    service_tier: str | None
    responses_api: bool
    reasoning_effort: str | None
    max_reasoning_tokens: int | None
    cache: bool
    price: tuple[float, float] | None
    budget: float | None
    yes: bool
    dry_run: bool


def parse_budget(options: InferenceOptions) -> BudgetPolicy:
    """Also rejects a misspelled keyword, which could otherwise leave a run without its budget."""
    if unknown := options.keys() - InferenceOptions.__annotations__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return BudgetPolicy(options.get("budget"), options.get("yes", False))


def build_model_request(spec: str, options: InferenceOptions, **settings: Any) -> ModelRequest:
    connection: dict[str, Any] = {
        name: value for name, value in options.items() if name not in ("budget", "yes", "dry_run")
    }
    return ModelRequest(spec, **connection | settings)
