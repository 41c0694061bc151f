"""What a model's name suggests about its prompt cache and its reasoning.

The name in the spec is used for the offline estimate only. After the first call, the name in the response takes its
place, and `capabilities` tests each feature.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class ModelFamily:
    min_cached_tokens: int | None = None  # None if no discounted cache is known
    cache_marker: Literal["breakpoint", "cache_control"] | None = None
    cache_block_tokens: int = 1  # cache hits are rounded down to a multiple of this
    ttl_seconds: float | None = None
    calls_per_minute: float | None = None  # for one prefix
    is_cache_best_effort: bool = False
    always_reasons: bool = False
    # Of the input price, for --price. Only tokens that the server reports as written are billed as writes.
    write_multiplier: float = 1.25
    read_multiplier: float = 0.1


UNKNOWN_FAMILY = ModelFamily(read_multiplier=1.0)

# One prefix overflows to another cache server at about 15 calls per minute.
_OLD_GPT = ModelFamily(1024, cache_block_tokens=128, ttl_seconds=300, calls_per_minute=14, write_multiplier=1.0)
_GPT = ModelFamily(1024, "breakpoint", ttl_seconds=1800, calls_per_minute=14)
_CLAUDE = ModelFamily(512, "cache_control", ttl_seconds=300)
_GEMINI = ModelFamily(4096, ttl_seconds=180, is_cache_best_effort=True, write_multiplier=1.0)
_NO_MINOR_VERSION = r"(?![-.]\d(?!\d))"

# The first match applies. Each vendor's last row is its newest generation, and matches every name that is not listed.
MODEL_FAMILIES = {
    r"gpt-(3|4(?!o|\.1))": ModelFamily(read_multiplier=1.0, write_multiplier=1.0),
    r"gpt-5\.5-pro": replace(_OLD_GPT, min_cached_tokens=2048, cache_block_tokens=2048, always_reasons=True),
    r"gpt-5\.5": replace(_OLD_GPT, min_cached_tokens=2048, cache_block_tokens=2048),
    r"gpt-5(\.[1-4])?-(pro|codex)|gpt-5(-mini|-nano|-20|$)|o[134]\b": replace(_OLD_GPT, always_reasons=True),
    r"gpt-(4|5-|5\.[1-4])": _OLD_GPT,
    r"gpt-5\.6|gpt-6(\.\d)?-(luna|terra)": _GPT,
    r"gpt-\d": replace(_GPT, always_reasons=True),
    r"claude-(3|haiku-4|opus-4[-.][56])": replace(_CLAUDE, min_cached_tokens=4096),
    r"claude-opus-4[-.]7": replace(_CLAUDE, min_cached_tokens=2048),
    rf"claude-(opus-4|sonnet-4|sonnet-5{_NO_MINOR_VERSION})": replace(_CLAUDE, min_cached_tokens=1024),
    rf"claude-((sonnet|haiku)-5[-.]5|opus-5{_NO_MINOR_VERSION})": _CLAUDE,
    r"claude-": replace(_CLAUDE, always_reasons=True),
    r"gemini-2\.5-pro": replace(_GEMINI, min_cached_tokens=2048, always_reasons=True),
    r"gemini-[12]\.": replace(_GEMINI, min_cached_tokens=2048),
    r"gemini-": replace(_GEMINI, always_reasons=True),
}
# For a model that no name identifies, by the marker that its cache responded to.
FAMILIES_BY_MARKER = {"breakpoint": _GPT, "cache_control": replace(_CLAUDE, min_cached_tokens=1024)}

BEDROCK_PREFIX = re.compile(r"([a-z-]+\.)+(?=gpt-|claude-)")  # as in us.anthropic.claude-opus-5-5


def get_model_family(*model_names: str) -> ModelFamily:
    """Return the family of the first name that has one."""
    for name in model_names:
        base_name = BEDROCK_PREFIX.sub("", name.lower().rpartition("/")[2].removeprefix("ft:"))
        for pattern, family in MODEL_FAMILIES.items():
            if re.match(pattern, base_name):
                return family
    return UNKNOWN_FAMILY
