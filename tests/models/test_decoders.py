import random
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.utils._python_dispatch import TorchDispatchMode

from spurious.models.local import onednn
from spurious.models.local.decoder import Prompt
from spurious.models.local.fallback_decoders import BatchedDecoder, PlainDecoder
from spurious.models.local.loading import prepare_network
from spurious.models.local.long_rope import create_decoder
from spurious.models.local.sampling import compute_top_logprobs, sample_replies, sample_tokens
from spurious.models.local.self_check import choose_decoder
from spurious.models.local.tree import attention, attention_kernels
from spurious.models.local.tree.compilation import compile_when_enabled, enable_compilation
from spurious.models.local.tree.decoder import TreeDecoder
from testing.tiny import FAMILIES, build_network

pytestmark = pytest.mark.slow

RNG = random.Random(0)
# The first prefix exceeds every window in FAMILIES, and its suffixes straddle a chunk boundary and a RoPE limit.
PREFIXES = [RNG.choices(range(3, 300), k=length) for length in (150, 1, 40)]
SUFFIXES = [[7, 8, *RNG.choices(range(3, 7), k=RNG.randrange(7))] for _ in range(39)] + [RNG.choices(range(300), k=70)]
PROMPTS = [Prompt(prefix, suffix) for prefix in PREFIXES for suffix in SUFFIXES]


def compute_plain_logprobs(network, prompt):
    return network(torch.tensor([prompt.prefix + prompt.suffix]), use_cache=False).logits[0, -1].log_softmax(-1)


def assert_matches_plain_passes(decoder, network, prompts):
    tokens, logprobs = compute_top_logprobs(decoder, prompts, 1.0, 300)
    for index in range(len(prompts) - 1, 0, -8):
        expected = compute_plain_logprobs(network, prompts[index])
        torch.testing.assert_close(logprobs[index], expected[tokens[index]], atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_type", FAMILIES)
@torch.inference_mode()
def test_probabilities_and_samples_match_plain_passes(model_type):
    reference = build_network(model_type, **FAMILIES[model_type])
    network = prepare_network(build_network(model_type, **FAMILIES[model_type]))
    decoder_class = choose_decoder(network, PREFIXES[0]).decoder_class
    assert decoder_class is (BatchedDecoder if model_type == "lfm2" else TreeDecoder)
    decoder = create_decoder(decoder_class, network)
    assert_matches_plain_passes(decoder, reference, PROMPTS)

    def sample(decoder, indices):
        return sample_replies(decoder, [PROMPTS[i] for i in indices], indices, 1.0, 6, lambda _, reply: reply[-1] < 50)

    replies = sample(decoder, range(0, len(PROMPTS), 3))
    assert replies[::5] == sample(PlainDecoder(reference), range(0, len(PROMPTS), 15))
    assert len(set(map(len, replies))) > 2


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
@torch.inference_mode()
def test_the_portable_kernels_match_plain_passes(model_type, monkeypatch):
    monkeypatch.setattr(onednn, "is_applicable", lambda device, dtype: False)
    network = build_network(model_type, **FAMILIES[model_type])
    assert_matches_plain_passes(TreeDecoder(network), network, PROMPTS)


@pytest.mark.parametrize("model_type", ["llama4_text", "qwen3_5_text"])
@torch.inference_mode()
def test_a_prefix_is_computed_once_when_its_prompts_need_several_passes(model_type, monkeypatch):
    monkeypatch.setattr("spurious.models.local.tree.decoder._MAX_CPU_TOKENS", 100)
    network, token_counts = build_network(model_type, **FAMILIES[model_type]), []
    prefix = RNG.choices(range(3, 300), k=500)
    prompts, decoder = [Prompt(prefix, suffix) for suffix in SUFFIXES], TreeDecoder(network)
    with network.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].numel())):
        compute_top_logprobs(decoder, prompts, 1.0, 1)
    assert len(token_counts) > 2 and sum(token_counts) < len(prefix) + sum(map(len, SUFFIXES))
    assert_matches_plain_passes(decoder, network, prompts)


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "qwen3_5_text"])
def test_gradients_match_plain_passes(model_type):
    network, gradients = build_network(model_type, **FAMILIES[model_type]), []
    for decoder in (TreeDecoder(network), PlainDecoder(network)):
        loss = decoder.start(PROMPTS[:4]).log_softmax(-1)[:, 5].sum()
        gradients.append(torch.autograd.grad(loss, network.get_input_embeddings().weight)[0])
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


class LargestTensorRecorder(TorchDispatchMode):
    element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.element_count = max(self.element_count, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("decoder_class", [TreeDecoder, BatchedDecoder])
@torch.inference_mode()
def test_prefill_memory_is_linear_for_eager_attention(decoder_class):
    network, element_counts = build_network("gpt_oss", **FAMILIES["gpt_oss"]), []
    for length in (1024, 2048):
        with LargestTensorRecorder() as recorder:
            decoder_class(network).start([Prompt(length * [5], [6])])
        element_counts.append(recorder.element_count)
    assert element_counts[1] <= 2.1 * element_counts[0]


def test_sampled_tokens_follow_the_distribution_independently_at_each_step():
    probabilities, support = torch.zeros(1000), [0, 3, 255, 256, 999]
    probabilities[support] = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05])
    first, second = (sample_tokens(probabilities.log().expand(8000, -1), torch.arange(8000), step) for step in (0, 1))
    pairs, counts = np.unique(1000 * first + second, return_counts=True)
    assert pairs.tolist() == [1000 * left + right for left in support for right in support]
    expected = np.outer(probabilities[support], probabilities[support]).flatten().astype(float)
    assert chisquare(counts, 8000 * expected / expected.sum()).pvalue > 0.01


def emulate_varlen_attention(query, key, value, query_offsets, key_offsets, *_, scale, window_size, **__):
    """The documented behaviour of `varlen_attn`, which needs a GPU."""
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    query_owners, key_owners = (torch.repeat_interleave(offsets.diff()) for offsets in (query_offsets, key_offsets))
    is_visible = query_owners[:, None] == key_owners
    left, right = window_size
    is_visible = is_visible if left < 0 else is_visible.triu(-left)
    is_visible = is_visible if right < 0 else is_visible.tril(right)
    scores = (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill(~is_visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value), scores.logsumexp(-1)


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text"])
@torch.inference_mode()
def test_the_fused_kernel_gets_the_right_offsets_and_windows(model_type, monkeypatch):
    monkeypatch.setattr(attention, "can_use_flash", lambda *_: True)
    monkeypatch.setattr(attention_kernels, "varlen_attn", emulate_varlen_attention)
    network = build_network(model_type, **FAMILIES[model_type])
    assert_matches_plain_passes(TreeDecoder(network), network, PROMPTS)


@torch.inference_mode()
def test_a_compiler_failure_falls_back_to_eager_execution(monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda function: Mock(side_effect=RuntimeError("no C compiler")))
    double = compile_when_enabled(lambda value: 2 * value)
    with enable_compilation(True):
        assert (double(1), double(2)) == (2, 4)
    assert caplog.text.count("no C compiler") == 1
