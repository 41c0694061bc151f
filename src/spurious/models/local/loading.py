"""Loading a checkpoint's config, tokenizer and network."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils import logging

from spurious.errors import InputError
from spurious.models.local import onednn
from spurious.models.local.checkpoint import Checkpoint, find_file
from spurious.models.local.devices import get_placement_options, translate_memory_errors

_UPCAST_ROWS = 2**13  # of the output layer's weight at a time
_MAX_CAUSE_CHARACTERS = 300


def load_config(checkpoint: Checkpoint) -> Any:
    return load_config(checkpoint.base) if checkpoint.base else _load_pretrained(AutoConfig, checkpoint)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    if checkpoint.base and find_file(checkpoint.name, "tokenizer_config.json", checkpoint.commit) is None:
        tokenizer = load_tokenizer(checkpoint.base)
        if path := find_file(checkpoint.name, "chat_template.jinja", checkpoint.commit):
            tokenizer.chat_template = path.read_text(encoding="utf-8")
        return tokenizer
    tokenizer = _load_pretrained(AutoTokenizer, checkpoint)
    # Some multimodal checkpoints store the template only for their processor.
    if not tokenizer.chat_template and (path := find_file(checkpoint.name, "chat_template.json", checkpoint.commit)):
        with _translate_load_errors(checkpoint, KeyError):
            tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
    return tokenizer


@torch.inference_mode(False)  # Weights that are loaded in inference mode cannot be trained through.
@translate_memory_errors()
def load_network(checkpoint: Checkpoint, device: torch.device, dtype: str) -> Any:
    return prepare_network(_load_merged(checkpoint, device, dtype, needs_wrapper=False))


def prepare_network(network: Any) -> Any:
    """Freeze `network`, make its logits float32, and select its matrix kernels."""
    return select_kernels(network.requires_grad_(False).eval())


def select_kernels(network: Any) -> Any:
    if onednn.is_applicable(network.device, network.dtype):
        onednn.patch_linear_layers(network)
    output_layer = network.get_output_embeddings()
    if type(output_layer) is torch.nn.Linear and output_layer.weight.dtype != torch.float32:
        output_layer.forward = partial(_compute_float32_logits, output_layer)  # type: ignore[method-assign]
    return network


def _load_merged(checkpoint: Checkpoint, device: torch.device, dtype: str, needs_wrapper: bool) -> Any:
    if checkpoint.base is None:
        return _load_base(checkpoint, device, dtype, needs_wrapper)
    from peft import PeftModel, load_peft_weights

    with _translate_load_errors(checkpoint):
        keys = list(load_peft_weights(checkpoint.name, "cpu", revision=checkpoint.commit))
    # An adapter that was trained on a multimodal wrapper names its modules by their paths in the wrapper.
    needs_wrapper |= any(".language_model." in key for key in keys)
    network = _load_merged(checkpoint.base, device, dtype, needs_wrapper)
    # A RuntimeError means that keys are missing, unexpected or of the wrong shape.
    with _translate_load_errors(checkpoint, RuntimeError):
        return PeftModel.from_pretrained(
            network, checkpoint.name, revision=checkpoint.commit, torch_device="cpu", strict_adapter_check="error"
        ).merge_and_unload()


def _load_base(checkpoint: Checkpoint, device: torch.device, dtype: str, needs_wrapper: bool) -> Any:
    config_class = type(load_config(checkpoint))
    needs_wrapper |= config_class not in MODEL_FOR_CAUSAL_LM_MAPPING
    is_wrapper = needs_wrapper and config_class in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    network, loading_info = _load_pretrained(
        AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM,
        checkpoint,
        dtype=getattr(torch, dtype),
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are reported below, by name.
        **get_placement_options(device),
    )
    # Transformers initializes missing weights at random. Only the text model's are ever used.
    text_modules = (network.get_decoder(), network.get_output_embeddings())
    text_paths = tuple(f"{name}." if name else "" for name, module in network.named_modules() if module in text_modules)
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if key.startswith(text_paths)):
        raise InputError(f"hf/{checkpoint.name} is missing {len(missing_keys)} weights, such as {missing_keys[0]}.")
    if mismatch := min(loading_info["mismatched_keys"], default=None):
        raise InputError(f"In hf/{checkpoint.name}, {mismatch[0]} does not have the shape that config.json gives.")
    if "disk" in getattr(network, "hf_device_map", {}).values():
        raise InputError(f"hf/{checkpoint.name} does not fit on the visible GPUs in {dtype}. Free some, or add more.")
    return network


def _load_pretrained(auto_class: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    with _translate_load_errors(checkpoint):
        return auto_class.from_pretrained(
            checkpoint.name, revision=checkpoint.commit, trust_remote_code=False, **options
        )


def _compute_float32_logits(output_layer: torch.nn.Linear, states: Tensor) -> Tensor:
    """Rounding a logit near 20 to bfloat16 would change its token's probability by up to 6%."""
    weight = output_layer.weight
    states = states.to(weight.device)
    if states.is_cuda and states.dtype == weight.dtype and not states.requires_grad:
        logits = torch.mm(states.flatten(0, -2), weight.T, out_dtype=torch.float32).unflatten(0, states.shape[:-1])
    else:
        logits = torch.cat([states.float() @ rows.float().T for rows in weight.split(_UPCAST_ROWS)], dim=-1)
    return logits if output_layer.bias is None else torch.add(logits, output_layer.bias)


@contextmanager
def _translate_load_errors(checkpoint: Checkpoint, *other_errors: type[Exception]) -> Iterator[None]:
    expected_errors: tuple[type[Exception], ...] = (OSError, ValueError, ImportError, SafetensorError, *other_errors)
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except expected_errors as error:
        cause = re.sub(r":\s+", ": ", str(error).strip()).partition("\n")[0][:_MAX_CAUSE_CHARACTERS]
        raise InputError(f"hf/{checkpoint.name} cannot be loaded: {cause}") from None
