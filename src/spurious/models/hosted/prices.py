"""Token prices, from --price or the `genai-prices` catalogue."""

from contextlib import suppress
from dataclasses import dataclass, field

import genai_prices

from spurious.models.hosted.endpoint import Endpoint
from spurious.models.hosted.families import BEDROCK_PREFIX, UNKNOWN_FAMILY, ModelFamily, get_model_family
from spurious.models.hosted.providers import PROVIDERS
from spurious.models.request import ModelRequest


@dataclass(frozen=True, slots=True)
class TokenPrices:
    """Prices in USD per token."""

    input: float
    cache_write: float
    cache_read: float
    output: float

    def compute_cost(
        self, prompt_tokens: float, cached_tokens: float, written_tokens: float, output_tokens: float
    ) -> float:
        """Return the cost in USD. `prompt_tokens` includes `cached_tokens` and `written_tokens`."""
        return (
            max(0.0, prompt_tokens - cached_tokens - written_tokens) * self.input
            + cached_tokens * self.cache_read
            + written_tokens * self.cache_write
            + output_tokens * self.output
        )


@dataclass(frozen=True, eq=False)
class PriceList:
    """The prices of one model. `reported_name` is the model's name in its responses, once that is known."""

    request: ModelRequest
    endpoint: Endpoint
    family: ModelFamily
    reported_name: str
    _cache: dict[tuple[int, str | None], TokenPrices | None] = field(default_factory=dict, init=False)

    def get_prices(self, prompt_tokens: int, service_tier: str | None) -> TokenPrices | None:
        """Return the prices that apply to a prompt of this length, or None if they are unknown."""
        # Rounding up to a multiple of 1,000 bounds the number of catalogue lookups.
        key = 1000 * (prompt_tokens // 1000 + 1), service_tier
        if key not in self._cache:
            self._cache[key] = self._look_up_prices(*key)
        return self._cache[key]

    def _look_up_prices(self, prompt_tokens: int, service_tier: str | None) -> TokenPrices | None:
        request, provider = self.request, PROVIDERS[self.request.provider]
        if request.price is not None:
            input_usd, output_usd = (usd / 1e6 for usd in request.price)
            write_usd, read_usd = self.family.write_multiplier * input_usd, self.family.read_multiplier * input_usd
            return TokenPrices(input_usd, write_usd, read_usd, output_usd)
        # A Bedrock ID contains the reported name, and also the region, which affects the price.
        names = [request.name, self.reported_name]
        for name in filter(None, names if self.reported_name in request.name else reversed(names)):
            catalogues = [] if self.endpoint.is_official else [{"provider_api_url": self.endpoint.url}]
            catalogues += [{"provider_id": "aws"}] if BEDROCK_PREFIX.match(name) else []
            catalogues.append({"provider_id": provider.catalogue_id or request.provider})
            if get_model_family(name) is not UNKNOWN_FAMILY:
                catalogues.append({})  # the vendor's own, for a closed model behind a gateway
            for catalogue in catalogues:
                with suppress(LookupError):
                    return self._get_catalogue_prices(name, prompt_tokens, service_tier, catalogue)
        return TokenPrices(0, 0, 0, 0) if self.endpoint.is_loopback else None

    def _get_catalogue_prices(
        self, name: str, prompt_tokens: int, service_tier: str | None, catalogue: dict[str, str]
    ) -> TokenPrices:
        def compute_unit_price(tier: str | None = service_tier, **token_counts: int) -> float:
            usage = genai_prices.Usage(input_tokens=prompt_tokens, **token_counts)
            context = {"service_tier": tier} if tier else None
            result = genai_prices.calc_price(usage, name, price_context=context, **catalogue)  # type: ignore[call-overload]
            return float(result.total_price) / prompt_tokens

        input_usd = compute_unit_price()
        omits_flex = service_tier == "flex" and input_usd == compute_unit_price(None)
        multiplier = PROVIDERS[self.request.provider].flex_multiplier if omits_flex else 1.0
        return TokenPrices(
            input=multiplier * input_usd,
            cache_write=multiplier * compute_unit_price(cache_write_tokens=prompt_tokens),
            cache_read=multiplier * compute_unit_price(cache_read_tokens=prompt_tokens),
            output=multiplier * (compute_unit_price(output_tokens=prompt_tokens) - input_usd),
        )
