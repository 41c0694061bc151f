"""The official SDKs' clients, which address and authenticate every provider's requests."""

import os
from importlib.util import find_spec
from typing import Any

from dotenv import dotenv_values, find_dotenv

from spurious.errors import InputError, build_missing_extra_error
from spurious.models.hosted.providers import Provider

_PLACEHOLDER_KEY = "no-key"  # With api_key=None, an SDK would read the provider's key from the environment.
_AZURE_API_VERSION = "2025-03-01-preview"  # the first with the Responses API
_AZURE_SCOPE = "https://cognitiveservices.azure.com/.default"
_CREDENTIAL_MODULES = {"azure": "azure.identity", "bedrock": "boto3", "vertex": "google.auth"}


def get_variable(*names: str) -> str | None:
    """Return the first of `names` that is set, in the environment or else a `.env` file."""
    variables = dotenv_values(find_dotenv(usecwd=True), encoding="utf-8-sig") | dict(os.environ)
    return next(filter(None, ((variables.get(name) or "").strip() for name in names)), None)


def create_sdk_client(provider: Provider, url: str | None, api_key: str | None, **options: Any) -> Any:
    """Create a client without any request. If `api_key` is None, a cloud's client uses its default credentials."""
    options["max_retries"] = 0  # The SDKs would retry billing errors, outside the budget.
    if provider.protocol == "chat":
        import openai

        if provider.cloud == "azure":
            return _create_azure_client(url or "", api_key, **options)
        return openai.AsyncOpenAI(api_key=api_key or _PLACEHOLDER_KEY, base_url=url, **options)
    import anthropic

    if provider.cloud == "bedrock":
        region = get_variable("AWS_REGION", "AWS_DEFAULT_REGION")
        try:
            return anthropic.AsyncAnthropicBedrock(api_key=api_key, aws_region=region, base_url=url, **options)
        except ValueError:
            raise InputError("Bedrock has no region. Set AWS_REGION, or configure one in your AWS profile.") from None
    if provider.cloud == "vertex":
        if not (region := get_variable("ANTHROPIC_VERTEX_REGION", "CLOUD_ML_REGION")):
            raise InputError("Vertex has no region. Set ANTHROPIC_VERTEX_REGION, to a value such as global.")
        if project_id := get_variable("ANTHROPIC_VERTEX_PROJECT_ID"):
            options["project_id"] = project_id
        return anthropic.AsyncAnthropicVertex(region=region, access_token=api_key, base_url=url, **options)
    return anthropic.AsyncAnthropic(api_key=api_key or _PLACEHOLDER_KEY, base_url=url, **options)


def require_credential_library(cloud: str) -> None:
    module = _CREDENTIAL_MODULES[cloud]
    if not (find_spec(module.partition(".")[0]) and find_spec(module)):
        raise build_missing_extra_error(f"Without an API key, {cloud.title()}", cloud)


def _create_azure_client(url: str, api_key: str | None, **options: Any) -> Any:
    import openai

    if api_key is None:
        from azure.identity import DefaultAzureCredential, get_bearer_token_provider

        options["azure_ad_token_provider"] = get_bearer_token_provider(DefaultAzureCredential(), _AZURE_SCOPE)
    return openai.AsyncAzureOpenAI(
        azure_endpoint=url.removesuffix("/v1").removesuffix("/openai"),
        api_key=api_key,
        api_version=get_variable("AZUREAI_OPENAI_API_VERSION", "OPENAI_API_VERSION") or _AZURE_API_VERSION,
        **options,
    )
