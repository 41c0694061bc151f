"""Device placement, dtype and memory limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from spurious.errors import InputError, Stopped

DTYPES = ("float32", "bfloat16", "float16")
_MAX_WEIGHT_FRACTION = 0.85  # of a GPU's free memory; the rest is for activations
_CPU_MEMORY_BUDGET = 2**29


def resolve_device(name: str | None) -> torch.device:
    """Return the device called `name`, or else the accelerator if there is one. "cuda" means every visible GPU."""
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.empty(0, device=name)
    except RuntimeError, AssertionError, ImportError:
        raise InputError(f'The device "{name}" is not available here. Use cpu, cuda, cuda:N or mps.') from None
    return torch.device(name)


def resolve_dtype(name: str | None, device_type: str, config: Any) -> str:
    """Return `name`, or else float32 on a CPU and the checkpoint's own dtype on an accelerator."""
    if name is None:
        checkpoint_dtype = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
        if device_type == "cpu":
            return "float32"
        if checkpoint_dtype in DTYPES:
            return checkpoint_dtype
        return "bfloat16" if getattr(config, "quantization_config", None) else "float32"
    if name not in DTYPES:
        raise InputError(f'The dtype is "{name}", and must be one of {", ".join(DTYPES)}.')
    return name


def get_placement_options(device: torch.device) -> dict[str, Any]:
    """Return `from_pretrained` options that load weights straight to `device`, overflowing to further GPUs."""
    if device.type != "cuda" or device.index is not None or torch.cuda.device_count() < 2:
        return {"device_map": {"": device}}
    free_bytes = [torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())]
    max_memory = {index: int(_MAX_WEIGHT_FRACTION * byte_count) for index, byte_count in enumerate(free_bytes)}
    return {"device_map": "sequential", "max_memory": max_memory}


def get_memory_budget(network: Any) -> int:
    """Return the bytes that one batch may use, beyond the weights."""
    if network.device.type != "cuda":
        return _CPU_MEMORY_BUDGET
    devices = set(getattr(network, "hf_device_map", {}).values()) or {network.device}
    return min(map(_get_available_bytes, devices)) // 2


def _get_available_bytes(device: Any) -> int:
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise Stopped("The device ran out of memory. Free some, or use a smaller --dtype or --max-tokens.") from None
