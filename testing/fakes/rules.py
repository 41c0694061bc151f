"""What each provider accepts and charges, one entry per model family. Vary an entry with `dataclasses.replace`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming


class Prices(NamedTuple):
    """USD per million tokens."""

    input: float = 0
    output: float = 0
    read: float = 0
    write: float = 0
    write_1h: float = 0


@dataclass(frozen=True, kw_only=True)
class Rules:
    provider: str
    model: str
    reported_model: str | None = None  # in responses, if `model` is a deployment's or a gateway's name
    cloud: str | None = None  # or "azure", "bedrock", "vertex"
    apis: tuple = ("chat/completions",)
    fingerprint: str | None = None
    prices: Prices = Prices()  # noqa: RUF009
    parameters: frozenset | None = None  # None: unknown parameters are ignored
    limits: tuple = ("max_completion_tokens", "max_tokens")  # the supported output limit fields
    context: int = 1_000_000
    overflow: str = "reject"  # or "drop-middle", "drop-oldest"

    cache: str | None = "automatic"  # or "breakpoints" (OpenAI's markers), "blocks" (Claude's)
    markers: tuple = ()
    marker_roles: tuple | None = None  # where a marker takes effect; None: everywhere
    minimum: int = 0
    step: int = 1  # automatic hits are rounded down to this
    ttl: float = 300
    reports_cache: bool = True
    flex: bool = False

    reasoning_policy: str = "opt-in"  # or "by-default", "always", "never"
    efforts: tuple = ("none", "low", "medium", "high")  # on Claude, the types of thinking
    temperature: str = "yes"  # or "no", "without-reasoning"
    top_logprobs: int = 0  # 0: no log-probabilities
    n: str = "reject"  # or "ignore", "support"
    prefill: str = "ignore"  # or "reject", "support", "flag"

    tools: bool = True
    tool_history: str = "accept"  # or "needs-tools", "drop-calls"
    tool_id: str = r".+"
    object_arguments: bool = True
    empty_text: bool = True
    upstreams: tuple = ()  # (slug, reported name)

    @property
    def spec(self):
        prefix = "openai" if self.provider in ("vllm", "litellm") else self.provider
        return "/".join(filter(None, [prefix, self.cloud, self.model]))


CHAT_PARAMETERS = frozenset(CompletionCreateParamsNonStreaming.__annotations__)
CACHE_PARAMETERS = {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
GEMINI_PARAMETERS = CHAT_PARAMETERS - CACHE_PARAMETERS - {"store", "seed", "metadata", "logit_bias", "verbosity"} | {
    "extra_body"
}
MESSAGES_PARAMETERS = frozenset(
    "model messages max_tokens cache_control container diagnostics inference_geo metadata output_config service_tier "  # noqa: SIM905
    "speed stop_sequences stream system thinking tool_choice tools temperature top_p top_k".split()
)

LUNA_RULES = Rules(
    provider="openai",
    model="gpt-5.6-luna",
    apis=("chat/completions", "responses"),
    prices=Prices(0.2, 1.2, 0.02, 0.25),
    context=1_050_000,
    parameters=CHAT_PARAMETERS - {"max_tokens", "stop"},
    cache="breakpoints",
    markers=("prompt_cache_breakpoint",),
    marker_roles=("system", "developer", "user"),
    minimum=1024,
    ttl=1800,
    flex=True,
    reasoning_policy="by-default",
    efforts=("none", "low", "medium", "high", "xhigh"),
    temperature="without-reasoning",
    top_logprobs=5,
    tool_id=r".{1,40}",
    object_arguments=False,
)
SONNET_RULES = Rules(
    provider="anthropic",
    model="claude-sonnet-5",
    apis=("messages",),
    prices=Prices(2, 10, 0.2, 2.5, 4),
    parameters=MESSAGES_PARAMETERS,
    cache="blocks",
    markers=("cache_control",),
    minimum=1024,
    reasoning_policy="by-default",
    efforts=("adaptive", "disabled"),
    temperature="no",
    prefill="reject",
    tool_id=r"[a-zA-Z0-9_-]+",
    empty_text=False,
)
FLASH_RULES = Rules(
    provider="google",
    model="gemini-2.5-flash",
    prices=Prices(0.3, 2.5, 0.03),
    context=1_048_576,
    parameters=GEMINI_PARAMETERS,
    minimum=2048,
    ttl=180,
    flex=True,
    reasoning_policy="by-default",
    efforts=("none", "minimal", "low", "medium", "high"),
    empty_text=False,
)

RULES = {
    "gpt-5.6-luna": LUNA_RULES,
    "gpt-5.4-mini": replace(
        LUNA_RULES,
        model="gpt-5.4-mini",
        prices=Prices(0.75, 4.5, 0.075),
        context=400_000,
        cache="automatic",
        markers=(),
        parameters=LUNA_RULES.parameters - {"prompt_cache_options"},
        step=128,
        ttl=300,
        reasoning_policy="opt-in",
        n="support",
    ),
    "gpt-6-astra": replace(
        LUNA_RULES,
        model="gpt-6-astra",
        prices=Prices(10, 50, 1, 12.5),
        reasoning_policy="always",
        efforts=LUNA_RULES.efforts[1:],
        top_logprobs=0,
        tools=False,
        flex=False,
    ),
    "claude-sonnet-5": SONNET_RULES,
    "claude-haiku-4-5": replace(
        SONNET_RULES,
        model="claude-haiku-4-5",
        prices=Prices(1, 5, 0.1, 1.25, 2),
        context=200_000,
        minimum=4096,
        reasoning_policy="opt-in",
        efforts=("enabled", "disabled"),
        temperature="without-reasoning",
        prefill="support",
    ),
    "claude-opus-5-5": replace(
        SONNET_RULES,
        model="claude-opus-5-5",
        prices=Prices(4, 20, 0.2, 5, 8),
        minimum=512,
        reasoning_policy="always",
        efforts=("adaptive",),
    ),
    "gemini-2.5-flash": FLASH_RULES,
    "gemini-3.8-flash": replace(
        FLASH_RULES,
        model="gemini-3.8-flash",
        prices=Prices(1.5, 7.5, 0.15),
        context=1_000_000,
        minimum=4096,
        reasoning_policy="always",
        efforts=("low", "medium", "high"),
    ),
    "openrouter": replace(
        SONNET_RULES,
        provider="openrouter",
        model="anthropic/claude-sonnet-5",
        apis=("chat/completions",),
        parameters=None,
        n="ignore",
        markers=("cache_control", "prompt_cache_breakpoint"),
        efforts=FLASH_RULES.efforts,
        upstreams=(("anthropic", "Anthropic"), ("amazon-bedrock", "Amazon Bedrock"), ("google-vertex", "Google")),
    ),
    "openrouter-small": Rules(
        provider="openrouter",
        model="meta-llama/llama-3-8b-instruct",
        prices=Prices(0.03, 0.06),
        context=8192,
        overflow="drop-middle",
        cache=None,
        reasoning_policy="never",
        top_logprobs=20,
        n="ignore",
        prefill="support",
        upstreams=(("deepinfra", "DeepInfra"), ("novita", "Novita")),
    ),
    "ollama": Rules(
        provider="ollama",
        model="llama3.2",
        fingerprint="fp_ollama",
        limits=("max_tokens",),
        context=4096,
        overflow="drop-oldest",
        reports_cache=False,
        reasoning_policy="never",
        top_logprobs=20,
        n="ignore",
    ),
    "vllm": Rules(
        provider="vllm",
        model="Qwen/Qwen2.5-7B-Instruct",
        context=32_768,
        step=16,
        ttl=float("inf"),
        reasoning_policy="never",
        top_logprobs=20,
        n="support",
        prefill="flag",
    ),
}

# The same models under other names and behind other routes.
ROUTE_RULES = {
    "azure": replace(LUNA_RULES, cloud="azure", model="prod-luna", reported_model="gpt-5.6-luna", flex=False),
    "bedrock": replace(
        SONNET_RULES,
        cloud="bedrock",
        model="us.anthropic.claude-sonnet-5-v1:0",
        reported_model="claude-sonnet-5",
        prices=Prices(2.2, 11, 0.22, 2.75, 4.4),
    ),
    "vertex": replace(SONNET_RULES, cloud="vertex"),
    "bedrock-openai": replace(
        LUNA_RULES, model="openai.gpt-5.6-luna", prices=Prices(0.22, 1.32, 0.022, 0.275), flex=False
    ),
    "responses-only": replace(LUNA_RULES, apis=("responses",)),
    # A gateway's responses repeat its own name for the model.
    "gateway-luna": replace(LUNA_RULES, provider="litellm", model="team-default"),
    "gateway-claude": replace(
        SONNET_RULES,
        provider="litellm",
        model="team-default",
        apis=("chat/completions",),
        parameters=None,
        efforts=FLASH_RULES.efforts,
        tool_history="needs-tools",
    ),
}
