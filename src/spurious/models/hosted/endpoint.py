"""Where requests go, and which credentials may go there."""

import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from spurious.errors import InputError
from spurious.models.hosted.providers import PROVIDERS, Provider
from spurious.models.hosted.sdk_clients import create_sdk_client, get_variable
from spurious.models.request import ModelRequest


@dataclass(frozen=True)
class Endpoint:
    """A base URL, and the environment variables whose API key may be sent to it."""

    url: str
    is_official: bool  # whether `url` is on the provider's own host
    key_variables: tuple[str, ...]
    is_key_optional: bool = False  # A cloud's SDK can find other credentials.

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def is_loopback(self) -> bool:
        hostname = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(hostname).is_loopback
        except ValueError:
            return hostname == "localhost"

    def load_api_key(self) -> str | None:
        """Return the key from the environment or else a `.env` file, or None if none is required."""
        for name in self.key_variables:
            if api_key := get_variable(name):
                if not (api_key.isascii() and api_key.isprintable()):
                    raise InputError(f"{name} contains characters other than printable ASCII. Set it to a valid key.")
                return api_key
        if self.is_key_optional or not self.key_variables:
            return None
        # --api-key-env may have received the key itself, which must not be printed.
        names = " or ".join(
            name if name.isidentifier() and len(name) < 40 else "the --api-key-env variable"
            for name in self.key_variables
        )
        raise InputError(f"No API key for {self.host}: set {names} in the environment or in a .env file.")


def resolve_endpoint(request: ModelRequest, stored_url: str | None) -> Endpoint:
    """Return the endpoint at `request.base_url`, or else `stored_url`, or else the provider's URL."""
    provider = PROVIDERS[request.provider]
    # A cloud has no one host. The user's own configuration names it, and a saved URL never does.
    own_url = provider.url or request.base_url or _find_cloud_url(provider)
    if not own_url:
        raise InputError(f"{request.spec} has no endpoint. Set {provider.url_variables[0]}, or pass --base-url.")
    url = _normalize_url(request.base_url or stored_url or own_url)
    is_official = urlsplit(url)[:2] == urlsplit(own_url.strip())[:2]
    if provider.protocol == "messages" and not provider.cloud:
        url = url.removesuffix("/v1")  # This protocol's path includes the version.
    default_variables = provider.key_variables if is_official else ()
    key_variables = (request.api_key_env,) if request.api_key_env else default_variables
    endpoint = Endpoint(url, is_official, key_variables, bool(provider.cloud) and not request.api_key_env)
    if not (request.base_url or is_official or (endpoint.is_loopback and not provider.cloud)):
        # An untrusted detector file must not decide where the user's transcripts are sent.
        raise InputError(f"The saved model's URL is {url}. To send transcripts there, pass it as --base-url.")
    return endpoint


def _find_cloud_url(provider: Provider) -> str | None:
    if (url := get_variable(*provider.url_variables)) or provider.cloud == "azure":
        return url
    return str(create_sdk_client(provider, None, None).base_url)  # The SDK derives it from the region.


def _normalize_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "\\" not in url
    except ValueError:
        is_valid = False
    # The messages omit `url`, which may contain a secret.
    if not is_valid:
        raise InputError("The model's address is not a URL such as http://127.0.0.1:8080/v1. Check --base-url.")
    if parts.username or parts.password or parts.query:
        raise InputError(
            "The model's address is saved, so it must not contain credentials or a query string. Use --api-key-env."
        )
    return parts._replace(fragment="").geturl().rstrip("/")
