"""What the local benchmarks share: networks with published shapes and random weights, transcripts and timing."""

import asyncio
import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import spurious as sp
from spurious.models.local.loading import prepare_network
from spurious.models.local.model import LocalModel
from spurious.models.request import ModelRequest
from spurious.transcripts.transcript import Message

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = sorted(sp.builtin_questions(500))

# Each model type's default config is that of a released model, such as Qwen3.5-9B or Gemma 2 2B.
_QWEN_27B = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "num_attention_heads": 24}
PUBLISHED_SHAPES = {
    "qwen3.5-9b": ("qwen3_5_text", {}),
    "qwen3.5-27b": ("qwen3_5_text", _QWEN_27B | {"linear_num_value_heads": 48}),
    "gemma2-2b": ("gemma2", {}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
}

# Four layers of Qwen3.5-0.8B's width, with each family's own kind of attention.
_SMALL = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4, "vocab_size": 49152}
_SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
_GEMMA3_LAYERS = {"layer_types": [*3 * ["sliding_attention"], "full_attention"], "sliding_window": 512}
# Four active experts have as many parameters as the dense layer.
_GPT_OSS_EXPERTS = {"intermediate_size": 896, "num_local_experts": 32}
_GPT_OSS_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 64}
SMALL_SHAPES = {
    "full-attention": ("qwen3", _SMALL),
    "qwen3.5": ("qwen3_5_text", _SMALL | {"linear_num_value_heads": 16}),
    "gemma2": ("gemma2", _SMALL),
    "gpt-oss": ("gpt_oss", _SMALL | _GPT_OSS_EXPERTS | _GPT_OSS_HEADS),
    "gemma3": ("gemma3_text", _SMALL | _GEMMA3_LAYERS),
    "olmo3": ("olmo3", _SMALL | {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}),
}

# SmolLM2-135M's depth, width and heads. A ratio to a peer depends on those, so only these compare with SmolLM2's own.
_135M = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
_135M |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
SHAPES_135M = {
    "qwen3.5-135m": ("qwen3_5_text", _135M | {"linear_num_key_heads": 9, "linear_num_value_heads": 9}),
    "gemma2-135m": ("gemma2", _135M),
    "gpt-oss-135m": ("gpt_oss", _135M | {"intermediate_size": 384, "num_local_experts": 32}),
    "gemma3-135m": ("gemma3_text", _135M | {"sliding_window": 512}),
    "olmo3-135m": ("olmo3", _135M | {"max_position_embeddings": 8192}),
}


def build_config(shape):
    if shape == "smollm2-135m":
        return AutoConfig.from_pretrained(SMOLLM)
    model_type, settings = (PUBLISHED_SHAPES | SMALL_SHAPES | SHAPES_135M)[shape]
    return AutoConfig.for_model(model_type, **settings, pad_token_id=0, bos_token_id=1, eos_token_id=2)


def build_network(shape, device="cpu", dtype="float32"):
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(build_config(shape), dtype=getattr(torch, dtype)).eval()


def wrap_network(network, **options):
    """Return a `LocalModel` for `network`, with SmolLM2's tokenizer and template."""
    with TemporaryDirectory() as directory:
        network.config.save_pretrained(directory)
        AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(directory)
        model = LocalModel(ModelRequest(f"hf/{directory}", device=network.device.type, **options))
    model.network = prepare_network(network)
    return model


def build_transcript(token_count, tokenizer, seed):
    examples = list(sp.read_transcripts(Path(sp.__file__).parent / "examples"))
    random.Random(seed).shuffle(examples)
    text = "\n\n".join(message.content for example in examples for message in example.messages)
    tokens = tokenizer(text, verbose=False).input_ids[: token_count - 30]  # The template adds the rest.
    halves = tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :]
    return sp.Transcript(
        "timed", tuple(map(Message, ("user", "assistant"), map(tokenizer.decode, halves), strict=True))
    )


def ask_questions(model, transcripts, questions=QUESTIONS):
    """Return each transcript's readings, from concurrent calls of the size that the scheduler makes."""

    async def ask_transcript(transcript):
        cells, size = list(map(sp.Cell, questions)), model.limits.cells_per_call
        calls = (cells[first : first + size] for first in range(0, len(cells), size))
        return [reading for call in calls for reading in await model.ask(transcript, call)]

    async def ask_all():
        return await asyncio.gather(*map(ask_transcript, transcripts))

    return asyncio.run(ask_all())


def measure_seconds(function, *arguments, clock=time.perf_counter):
    """Return the duration of the call, and its result."""
    start = clock()
    result = function(*arguments)
    return clock() - start, result
