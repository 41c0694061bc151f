"""Float32 matrix products on x86, through oneDNN. Torch uses MKL, which is under half as fast on AMD processors."""

import platform
from functools import partial

import torch
from torch import Tensor

_IS_AVAILABLE = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()


def is_applicable(device: torch.device, dtype: torch.dtype) -> bool:
    return _IS_AVAILABLE and device.type == "cpu" and dtype == torch.float32


def can_compute(*tensors: Tensor) -> bool:
    """oneDNN's products have no gradient."""
    return all(is_applicable(tensor.device, tensor.dtype) and not tensor.requires_grad for tensor in tensors)


def patch_linear_layers(network: torch.nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is torch.nn.Linear:
            layer.forward = partial(apply_linear, weight=layer.weight, bias=layer.bias)  # type: ignore[method-assign]


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if inputs.requires_grad:
        return torch.nn.functional.linear(inputs, weight, bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output
