"""Planted bugs, which the self-check must detect in bfloat16 as well as in float32."""

import asyncio
from dataclasses import replace

import pytest
import torch

import spurious as sp
from spurious.models.assistant_prefill import NEUTRAL_TRANSCRIPT
from spurious.models.local import self_check
from spurious.models.local.fallback_decoders import BatchedDecoder, PlainDecoder
from spurious.models.local.loading import prepare_network
from spurious.models.local.model import LocalModel
from spurious.models.local.tree import attention, delta_net
from spurious.models.local.tree.attention_kernels import AttentionSpan
from spurious.models.local.tree.decoder import TreeDecoder
from spurious.models.local.tree.layout import TokenTree
from spurious.models.request import ModelRequest
from testing.tiny import FAMILIES, build_network, save_checkpoint

pytestmark = pytest.mark.slow

TOKENS = range(3, 60)
# As in released models, and far beyond the length of the self-check's prompts.
REAL_LIMITS = {
    "gemma2": {"sliding_window": 4096},
    "llama4_text": {"attention_chunk_size": 8192, "floor_scale": 8192},
    "phi3": {"original_max_position_embeddings": 4096, "max_position_embeddings": 131072},
}


def wrap(patch, owner, name, wrapper):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: wrapper(original, *arguments))


def shift_positions(offset):
    def build_layout(original, *arguments):
        layout = original(*arguments)
        layout.positions[layout.prefill_count :] += offset
        return layout

    return lambda patch: wrap(patch, TokenTree, "_build_layout", build_layout)


def repeat_convolution_tap(patch):
    wrap(patch, delta_net, "_convolve", lambda f, carry, x, taps, *rest: f(carry, x, taps[[1, 1, 2, 3]], *rest))


def ignore_sinks(patch):
    wrap(patch, attention, "_merge_ancestors", lambda f, *arguments: f(*arguments[:-2], None, arguments[-1]))


def ignore_softcap(patch):
    wrap(patch, attention, "attend_in_chunks", lambda f, *values: f(*values[:-1], replace(values[-1], softcap=None)))


def widen_window(patch):
    wrap(patch, AttentionSpan, "get_lookback", lambda f, *arguments: f(*arguments) + 1)


def ignore_rope_limit(patch):
    patch.setattr(self_check, "create_decoder", lambda decoder_class, network: decoder_class(network))


def ignore_temperature(patch):
    patch.setattr(attention, "_correct_temperature", lambda layer, query, positions: query)


def keep_first_rows(patch):
    wrap(patch, TreeDecoder, "step", lambda f, self, rows, tokens: f(self, range(len(rows)), tokens))


BUGS = {
    "positions off by 5": ("llama", shift_positions(5)),
    "positions off by 1": ("llama", shift_positions(1)),
    "window off by 1": ("gemma2", widen_window),
    "chunk off by 1": ("llama4_text", widen_window),
    "no softcap": ("gemma2", ignore_softcap),
    "no sinks": ("gpt_oss", ignore_sinks),
    "no RoPE limit": ("phi3", ignore_rope_limit),
    "temperature by index": ("llama4_text", ignore_temperature),
    "wrong convolution tap": ("qwen3_5_text", repeat_convolution_tap),
    "wrong rows kept": ("llama", keep_first_rows),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_detected(bug, dtype, monkeypatch):
    model_type, plant_bug = BUGS[bug]
    settings = FAMILIES[model_type] | REAL_LIMITS.get(model_type, {})
    network = prepare_network(build_network(model_type, dtype=dtype, initializer_range=0.1, **settings))
    config_before = network.config.to_dict()
    assert self_check.choose_decoder(network, TOKENS).decoder_class is TreeDecoder
    plant_bug(monkeypatch)
    choice = self_check.choose_decoder(network, TOKENS)
    assert choice.decoder_class is not TreeDecoder and "differ from a plain pass" in choice.fallback_reason
    assert network.config.to_dict() == config_before


def test_a_bug_that_occurs_only_in_half_precision_is_detected(monkeypatch):
    def rotate_heads(original, query, *arguments):
        output = original(query, *arguments)
        return output.roll(1, dims=1) if query.dtype == torch.bfloat16 else output

    wrap(monkeypatch, attention, "_merge_ancestors", rotate_heads)
    network = prepare_network(build_network(dtype=torch.bfloat16))
    assert self_check.choose_decoder(network, TOKENS).decoder_class is BatchedDecoder


def test_plain_passes_are_used_if_both_other_decoders_are_wrong(monkeypatch):
    for decoder_class in (TreeDecoder, BatchedDecoder):
        wrap(monkeypatch, decoder_class, "step", lambda f, *arguments: 1.05 * f(*arguments))
    assert self_check.choose_decoder(build_network(), TOKENS).decoder_class is PlainDecoder


@pytest.mark.parametrize(("model_type", "warning_count"), [("lfm2", 1), ("gemma2", 0)])
def test_the_user_is_warned_once_of_the_slow_path(model_type, warning_count, tmp_path, caplog):
    model = LocalModel(ModelRequest(save_checkpoint(tmp_path, model_type, **FAMILIES[model_type])))
    for question in ("Name a river.", "Name a fig."):
        asyncio.run(model.ask(NEUTRAL_TRANSCRIPT, [sp.Cell(question)]))
    warnings = [record.message for record in caplog.records if record.name == "spurious"]
    assert len(warnings) == warning_count
    assert all("slow path" in warning and "layers of type conv" in warning for warning in warnings)
