"""The documented behaviour of each provider. To add a provider, add one entry to `PROVIDERS`."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

JsonObject = dict[str, Any]
LimitField = Literal["max_tokens", "max_completion_tokens"]


@dataclass(frozen=True)
class Provider:
    """The API behind one prefix of a model spec, such as `openai/`."""

    url: str  # empty if the user's cloud account determines it
    key_variables: tuple[str, ...]  # environment variables, in order of precedence
    # Values of `RequestOptions.reasoning` that disable or minimize reasoning, in order of preference.
    reasoning_modes: tuple[str, ...]
    self_hosted_reasoning_modes: tuple[str, ...] = ()  # tried first on a self-hosted server
    effort_style: str = "effort"  # followed by --reasoning-effort, it is a value of `RequestOptions.reasoning`
    protocol: Literal["chat", "messages"] = "chat"  # a key of `protocols.PROTOCOLS`
    has_responses_api: bool = False
    cloud: Literal["azure", "bedrock", "vertex"] | None = None  # selects the SDK's client class
    url_variables: tuple[str, ...] = ()  # environment variables that replace `url`
    catalogue_id: str | None = None  # in `genai-prices`, if it is not the prefix
    flex_multiplier: float = 1.0  # of the catalogue's price, if the catalogue omits the flex tier
    limit_fields: tuple[LimitField, ...] = ("max_tokens",)
    supports_logprobs: bool = True
    max_concurrency: int = 768  # below the usual limit of 1,024 file descriptors
    is_self_hosted: bool = False  # whether `url` itself is the user's server
    is_router: bool = False  # whether it takes OpenRouter's `provider` field
    extra_fields: JsonObject = field(default_factory=dict)  # added to every request
    official_extra_fields: JsonObject = field(default_factory=dict)  # added to requests to the host of `url` only


_OPENAI = Provider(
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    ("effort none", "effort minimal", "effort low"),
    self_hosted_reasoning_modes=("template off",),
    has_responses_api=True,
    limit_fields=("max_completion_tokens", "max_tokens"),
    official_extra_fields={"store": False},  # A project's settings can enable storage by default.
)
_ANTHROPIC = Provider(
    "https://api.anthropic.com",
    ("ANTHROPIC_API_KEY",),
    ("thinking disabled", "thinking between tools", "output effort low"),
    effort_style="adaptive",
    protocol="messages",
    supports_logprobs=False,
)

# The prefixes and the environment variables are those of Inspect.
PROVIDERS = {
    "openai": _OPENAI,
    "openai/azure": replace(
        _OPENAI,
        url="",
        key_variables=("AZUREAI_OPENAI_API_KEY", "AZURE_OPENAI_API_KEY"),
        cloud="azure",
        url_variables=("AZUREAI_OPENAI_BASE_URL", "AZURE_OPENAI_BASE_URL", "AZURE_OPENAI_ENDPOINT"),
        catalogue_id="azure",
        official_extra_fields={},
    ),
    "anthropic": _ANTHROPIC,
    "anthropic/bedrock": replace(
        _ANTHROPIC,
        url="",
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        cloud="bedrock",
        url_variables=("ANTHROPIC_BEDROCK_BASE_URL", "BEDROCK_ANTHROPIC_BASE_URL"),
        catalogue_id="aws",
    ),
    "anthropic/vertex": replace(
        _ANTHROPIC,
        url="",
        key_variables=(),
        cloud="vertex",
        url_variables=("ANTHROPIC_VERTEX_BASE_URL", "VERTEX_ANTHROPIC_BASE_URL"),
        catalogue_id="google",
    ),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        ("router none", "router low"),
        effort_style="router",
        is_router=True,
        # Endpoints with a small context window otherwise remove the middle of a long transcript.
        extra_fields={"plugins": [{"id": "context-compression", "enabled": False}]},
    ),
    "google": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        ("effort none", "effort minimal", "effort low"),
        flex_multiplier=0.5,
        supports_logprobs=False,
    ),
    "ollama": Provider(
        "http://127.0.0.1:11434/v1", (), ("effort none", "effort low"), max_concurrency=1, is_self_hosted=True
    ),
}


def split_spec(spec: str) -> tuple[str, str]:
    """Return a spec's provider prefix and its model name."""
    parts = spec.split("/")
    prefix_length = 2 if "/".join(parts[:2]) in PROVIDERS else 1
    return "/".join(parts[:prefix_length]), "/".join(parts[prefix_length:])
