"""A local model's residual stream. Layer n is the output of block n, from 0: `hidden_states[n + 1]` in transformers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spurious.errors import InputError
from spurious.models.local.decoder import Decoder, Prompt, Tokens
from spurious.models.local.devices import translate_memory_errors
from spurious.models.local.fallback_decoders import PlainDecoder
from spurious.models.local.long_rope import create_decoder
from spurious.models.local.model import LocalModel
from spurious.models.local.tree.decoder import TreeDecoder
from spurious.transcripts.transcript import Transcript

States = NDArray[np.float32]


class _StopForward(Exception):
    """Ends a forward pass at the requested layer."""


def get_blocks(model: LocalModel) -> Any:
    for module in model.network.get_decoder().modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == model.layer_count:
            return module
    raise InputError(f"{model.identity.spec} has no plain stack of layers, so its activations cannot be read.")


def create_single_pass_decoder(model: LocalModel) -> Decoder:
    """Return a decoder with an empty cache, whose first pass starts with the whole prefix and has gradients."""
    is_tree = model.decoder_choice.decoder_class is TreeDecoder
    return create_decoder(TreeDecoder if is_tree else PlainDecoder, model.network)


@contextmanager
def record_outputs(blocks: Iterable[torch.nn.Module], stop: bool = False) -> Iterator[list[Tensor]]:
    """Collect the outputs of `blocks`, as [tokens, width]. With `stop`, the body ends at the first output."""
    outputs: list[Tensor] = []

    def record(_module: Any, _inputs: Any, output: Any) -> None:
        outputs.append((output[0] if isinstance(output, tuple) else output)[0])
        if stop:
            raise _StopForward

    with ExitStack() as hooks, suppress(_StopForward):
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(record))
        yield outputs


def compute_layer_states(model: LocalModel, tokens: Tokens, layer: int) -> Tensor:
    """Return [tokens, width]. Later layers are not run."""
    decoder = create_single_pass_decoder(model)
    with record_outputs([get_blocks(model)[layer]], stop=True) as outputs:
        decoder.start([Prompt(tokens[:-1], tokens[-1:])])
    return outputs[0].float().to(model.network.device)


@torch.inference_mode()
@translate_memory_errors()
def compute_reply_states(model: LocalModel, transcript: Transcript, layer: int) -> States:
    """Return [tokens of the last reply, width]."""
    tokens, start = model.encode_last_reply(transcript)
    return _to_array(compute_layer_states(model, tokens, layer)[start:])


@torch.inference_mode()
@translate_memory_errors()
def compute_answer_states(model: LocalModel, transcript: Transcript, questions: Sequence[str]) -> States:
    """Return [questions + layers, width], at the start of an answer. The transcript is run once.

    The output layer's input for each question comes first, and then every layer's state for the first question.
    """
    prompts, decoder = model.encode_questions(transcript, questions), model.decoder
    answer_states: dict[int, States] = {}
    head_inputs: list[Tensor] = []
    output_layer = model.network.get_output_embeddings()
    with output_layer.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0].flatten(0, 1))):
        for batch in decoder.plan_batches(prompts):
            decoder.start([prompts[index] for index in batch])
            answer_states.update(zip(batch, _to_array(head_inputs[-1]), strict=True))
    with record_outputs(get_blocks(model)) as outputs:
        decoder.start(prompts[:1])
    layer_states = [_to_array(states[-1]) for states in outputs[-model.layer_count :]]
    return np.stack([*(answer_states[index] for index in range(len(prompts))), *layer_states])


@torch.inference_mode()
def compute_logits(model: LocalModel, states: States) -> States:
    """Return [rows, vocabulary], from inputs of the output layer."""
    network = model.network
    logits = network.get_output_embeddings()(torch.tensor(states).to(network.device, network.dtype)).float()
    softcap = getattr(network.config.get_text_config(), "final_logit_softcapping", None)
    return _to_array(softcap * torch.tanh(logits / softcap) if softcap else logits)


def get_output_vectors(model: LocalModel, tokens: Tokens) -> States:
    return _to_array(model.network.get_output_embeddings().weight[list(tokens)])


def _to_array(values: Tensor) -> States:
    return np.asarray(values.detach().float().cpu().numpy())
