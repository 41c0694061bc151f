"""`torch.compile` for the memory-bound parts of large passes on a GPU."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch

_LOG = logging.getLogger("spurious")
_IS_ENABLED = ContextVar("is_compilation_enabled", default=False)

# Below these sizes a pass is bound by kernel launches, and compiling would never repay its start-up time.
_MIN_HIDDEN_SIZE = 2048
_MIN_TOKEN_COUNT = 256


def is_compilable(module: torch.nn.Module) -> bool:
    """Return whether `module` is a norm or a dense MLP, whose elementwise operations can be fused."""
    return type(module).__name__.endswith(("RMSNorm", "RMSNormGated", "MLP")) and not hasattr(module, "experts")


def should_compile(network: Any, token_count: int) -> bool:
    is_large = network.config.get_text_config().hidden_size >= _MIN_HIDDEN_SIZE and token_count >= _MIN_TOKEN_COUNT
    return bool(is_large and network.device.type == "cuda" and network.dtype.itemsize == 2)


@contextmanager
def enable_compilation(is_enabled: bool) -> Iterator[None]:
    token = _IS_ENABLED.set(is_enabled)
    try:
        yield
    finally:
        _IS_ENABLED.reset(token)


@cache
def compile_when_enabled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` to run compiled inside `enable_compilation`, unless the compiler fails on this machine."""
    implementation: Callable[P, R] | None = None

    @wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal implementation
        if not _IS_ENABLED.get() or implementation is function:
            return function(*args, **kwargs)
        try:
            implementation = implementation or torch.compile(function)
            return implementation(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # such as a missing C compiler
            result, implementation = function(*args, **kwargs), function
            _LOG.warning("torch.compile failed, so %s is slower: %s", function.__qualname__, str(error).split("\n")[0])
            return result

    return dispatch
