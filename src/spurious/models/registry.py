"""Resolves a model spec, such as `openai/NAME`, to a `Model`."""

from importlib.util import find_spec

from spurious.errors import InputError, build_missing_extra_error
from spurious.models.hosted.providers import PROVIDERS
from spurious.models.protocol import Identity, Model
from spurious.models.request import ModelRequest


def open_model(request: ModelRequest, stored_identity: Identity | None = None) -> Model:
    """Create the model without calling it. The settings of `saved` are reused if it describes the same model."""
    if request.ray is not None and request.provider != "hf":
        raise InputError(f'--ray supports hf/ models only, but the model is "{request.spec}". Omit --ray.')
    has_reasoning_flag = request.reasoning_effort not in (None, "none") or request.max_reasoning_tokens
    if has_reasoning_flag and request.provider in ("hf", "toy"):
        raise InputError(
            f'"{request.spec}" answers without reasoning, so --reasoning-effort and --max-reasoning-tokens do not '
            "apply. Omit them, or serve the model and use openai/NAME with --base-url."
        )
    if request.provider == "toy":
        from spurious.models.toy import ToyModel

        return ToyModel(request)
    if request.provider == "hf" and request.name:
        if not (find_spec("torch") and find_spec("transformers")):
            raise build_missing_extra_error("An hf/ model", "local")
        if request.ray is not None:
            if not find_spec("ray"):
                raise build_missing_extra_error("--ray", "ray")
            from spurious.models.cluster import ClusterModel

            return ClusterModel(request, stored_identity)
        from spurious.models.local.model import LocalModel

        return LocalModel(request, stored_identity)
    if request.provider in PROVIDERS and request.name:
        from spurious.models.hosted.model import open_hosted_model

        return open_hosted_model(request, stored_identity)
    specs = ", ".join(f"{provider}/NAME" for provider in PROVIDERS)
    raise InputError(
        f'Unknown model "{request.spec}". Use one of {specs}, hf/ID_OR_DIRECTORY or toy/k=3,beta=2.56,g=1.2.'
    )
