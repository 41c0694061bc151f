"""Resolving a model's name to a checkpoint, and identifying its weights."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from spurious.errors import InputError, build_missing_extra_error
from spurious.models.protocol import Identity

ADAPTER_CONFIG = "adapter_config.json"
_MODEL_FILE_SUFFIXES = (".safetensors", ".json", ".jinja", ".model")
_ADAPTER_FILE_PREFIXES = ("adapter_", "tokenizer", "chat_template")
_BASE_SEPARATOR = " on "  # in `weights`, between an adapter and its base
_MAX_ADAPTER_DEPTH = 8

# httpcore2 2.19 raises OverflowError on a connect timeout over 2**31 milliseconds. transformers reads this value too.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2**31 // 1000)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub id, or a directory's absolute path
    commit: str | None
    weights: str
    base: Checkpoint | None = None  # set if this is a LoRA adapter


def find_checkpoint(reference: str, saved_identity: Identity | None) -> Checkpoint:
    """Resolve a directory, or a hub id with an optional @revision. `saved_identity` pins hub models to its commits."""
    saved_weights = saved_identity.weights.split(_BASE_SEPARATOR) if saved_identity else []
    return _resolve(reference, dict(weights.partition("@")[::2] for weights in saved_weights), 0)


def find_file(name: str, filename: str, revision: str | None) -> Path | None:
    if Path(name).is_dir():
        return Path(name, filename) if Path(name, filename).is_file() else None
    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except EntryNotFoundError:
        return None


def _resolve(reference: str, commits: dict[str, str], depth: int) -> Checkpoint:
    directory = Path(reference).expanduser()
    if reference and directory.is_dir():
        name = str(directory.resolve())
        if (directory / "config.json").is_file():
            return Checkpoint(name, None, f"files@{_hash_files(directory)}")
        if not (directory / ADAPTER_CONFIG).is_file():
            raise InputError(
                f"{directory} is not a checkpoint or an adapter: it has no config.json or {ADAPTER_CONFIG}."
            )
        if not any(directory.glob("adapter_model.*")):  # peft would look for them on Hugging Face
            raise InputError(f"The adapter {directory} has no weights: adapter_model.safetensors is missing.")
        adapter = Checkpoint(name, None, f"files@{_hash_files(directory, _ADAPTER_FILE_PREFIXES)}")
        return _attach_base(adapter, directory / ADAPTER_CONFIG, commits, depth)
    name, _, revision = reference.partition("@")
    try:
        pinned = revision or commits.get(name)
        path = find_file(name, "config.json", pinned) or Path(hf_hub_download(name, ADAPTER_CONFIG, revision=pinned))
    except (OSError, ValueError, HfHubHTTPError, EntryNotFoundError) as error:
        raise InputError(
            f'Unknown model "hf/{reference}": there is no such directory, and Hugging Face did not supply it '
            f"({type(error).__name__}). Check the name, your connection and, for a gated model, HF_TOKEN."
        ) from None
    checkpoint = Checkpoint(name, path.parent.name, f"{name}@{path.parent.name}")
    return _attach_base(checkpoint, path, commits, depth) if path.name == ADAPTER_CONFIG else checkpoint


def _attach_base(adapter: Checkpoint, config_path: Path, commits: dict[str, str], depth: int) -> Checkpoint:
    try:
        config = json.loads(config_path.read_bytes())
        peft_type, reference, revision = config["peft_type"], config["base_model_name_or_path"], config.get("revision")
    except OSError, ValueError, KeyError, TypeError:
        peft_type = reference = revision = None
    if peft_type != "LORA" or not isinstance(reference, str) or depth >= _MAX_ADAPTER_DEPTH:
        raise InputError(f"hf/{adapter.name} is not a LoRA adapter that names its base. Check its {ADAPTER_CONFIG}.")
    if not find_spec("peft"):
        raise build_missing_extra_error("An adapter", "local")
    try:
        base = _resolve(f"{reference}@{revision}" if revision else reference, commits, depth + 1)
    except InputError as error:
        raise (error if depth else InputError(f"The base of hf/{adapter.name} cannot be used. {error}")) from None
    return replace(adapter, weights=adapter.weights + _BASE_SEPARATOR + base.weights, base=base)


def _hash_files(directory: Path, prefixes: tuple[str, ...] = ("",)) -> str:
    """Hash contents, so that a checkpoint overwritten in place is a new model and a copy is not."""
    paths = [path for path in sorted(directory.iterdir()) if _is_model_file(path) and path.name.startswith(prefixes)]
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256(b"".join(pool.map(_hash_file, paths))).hexdigest()[:16]


def _is_model_file(path: Path) -> bool:
    is_pickled_weights = path.match("pytorch_model*.bin") or path.name == "adapter_model.bin"
    return path.is_file() and (path.suffix in _MODEL_FILE_SUFFIXES or is_pickled_weights)


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
