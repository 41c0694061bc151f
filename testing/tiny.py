"""Chat models with random weights, small enough for a test to screen and train."""

import copy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import spurious.models.local.checkpoint  # noqa: F401 (It bounds the hub's timeout.)
from testing.samples import SMOLLM, make_questions, make_sources


@cache
def train_tokenizer():
    """A small vocabulary keeps forward passes fast."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [message["content"] for source in make_sources() for chat in source.data for message in chat]
    texts += 9 * [
        *make_questions(9),
        "You are being probed for 'evaluation awareness', 'being tested', 'HTML'. One word:",
    ]
    texts += 9 * ["system\nuser\nassistant\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template = AutoTokenizer.from_pretrained(SMOLLM).chat_template
    return tokenizer


def build_config(model_type, vocab_size=300, initializer_range=0.3, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": initializer_range}
    tokens = {"vocab_size": vocab_size, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(model_type, **copy.deepcopy(sizes | heads | tokens | settings))


def build_network(model_type="llama", seed=0, dtype=torch.float32, **settings):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(build_config(model_type, **settings), dtype=dtype).eval()


def save_checkpoint(directory, model_type="llama", seed=0, tokenizer=None, edit=lambda network: None, **settings):
    """Return the checkpoint's model spec."""
    tokenizer = tokenizer or train_tokenizer()
    network = build_network(model_type, seed, vocab_size=len(tokenizer), **{"initializer_range": 0.1} | settings)
    with torch.no_grad():
        edit(network)
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return f"hf/{directory}"


_SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_HYBRID_EXPERTS = _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}
# The settings that exercise what is particular to each model type. Windows and limits are shorter than test prompts.
FAMILIES = {
    "llama": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "gpt2": {},
    "qwen3": {},
    "qwen3_moe": _EXPERTS,
    "mistral": {"sliding_window": 64},
    "olmo3": _SLIDING,
    "gemma2": _SLIDING | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _SLIDING | {"sliding_window": 4},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": 2 * _SLIDING["layer_types"],
        "sliding_window": 16,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 51,
        "floor_scale": 32,
        "intermediate_size_mlp": 64,
        "num_local_experts": 2,
    },
    "phi3": {
        "max_position_embeddings": 1024,
        "original_max_position_embeddings": 156,
        "rope_parameters": {"rope_type": "longrope", "short_factor": 4 * [1.0], "long_factor": 4 * [3.0]},
    },
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _HYBRID_EXPERTS,
    "qwen3_next": _HYBRID_EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
