"""llama-server as a peer, on a GGUF file with a config's shape and random weights. Only its time is meaningful."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import Request, urlopen

import gguf
import numpy as np
import psutil
import torch

from spurious.models.local.model import TOP_TOKENS

ARCHITECTURES = {"qwen3_5_text": "qwen35", "gpt_oss": "gpt-oss", "gemma3_text": "gemma3", "olmo3": "olmo2"}
CANDIDATE_FLAGS = [["--flash-attn", "off"], ["--flash-attn", "on"]]
TRIAL_QUESTIONS = 6


def get_layer_shapes(config, architecture, index):
    width, inner, head_size = config.hidden_size, config.intermediate_size, config.head_dim
    query_size, key_size = head_size * config.num_attention_heads, head_size * config.num_key_value_heads
    attention = {"attn_q": (query_size, width), "attn_k": (key_size, width), "attn_v": (key_size, width)}
    attention["attn_output"] = (width, query_size)
    mlp = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    head_norms = dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head_size,))
    norms, extras = ["attn_norm", "ffn_norm"], {}
    if architecture == "qwen3":
        extras = head_norms
    elif architecture.startswith("gemma"):
        norms, extras = [*norms, "post_attention_norm", "post_ffw_norm"], head_norms if architecture == "gemma3" else {}
    elif architecture == "olmo2":
        norms, extras = (
            ["post_attention_norm", "post_ffw_norm"],
            {"attn_q_norm": (query_size,), "attn_k_norm": (key_size,)},
        )
    elif architecture == "gpt-oss":
        experts = config.num_local_experts
        mlp = {f"{name}_exps": (experts, *shape) for name, shape in mlp.items()} | {"ffn_gate_inp": (experts, width)}
        extras = {f"{name}.bias": shape[:-1] for name, shape in (attention | mlp).items()}
        norms, extras["attn_sinks"] = ["attn_norm", "post_attention_norm"], (config.num_attention_heads,)
    elif architecture == "qwen35":
        norms = ["attn_norm", "post_attention_norm"]
        attention |= head_norms | {"attn_q": (2 * query_size, width)}
        if config.layer_types[index] == "linear_attention":
            heads, value_size = (
                config.linear_num_value_heads,
                config.linear_num_value_heads * config.linear_value_head_dim,
            )
            conv_size = value_size + 2 * config.linear_num_key_heads * config.linear_key_head_dim
            attention = {
                "attn_qkv": (conv_size, width),
                "attn_gate": (value_size, width),
                "ssm_out": (width, value_size),
            }
            attention |= {
                "ssm_beta": (heads, width),
                "ssm_alpha": (heads, width),
                "ssm_dt.bias": (heads,),
                "ssm_a": (heads,),
            }
            attention |= {"ssm_conv1d": (conv_size, 4), "ssm_norm": (config.linear_value_head_dim,)}
    shapes = attention | mlp | extras | dict.fromkeys(norms, (width,))
    suffixes = {name: "" if "." in name or name == "ssm_a" else ".weight" for name in shapes}
    return {f"blk.{index}.{name}{suffixes[name]}": shape for name, shape in shapes.items()}


def write_gguf(config, path):
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture)
    integers = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.sliding_window": getattr(config, "sliding_window", None),
    }
    if architecture == "gemma3":
        integers["attention.sliding_window_pattern"] = config.layer_types.index("full_attention") + 1
    if architecture == "gpt-oss":
        integers |= {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}
        integers["expert_feed_forward_length"] = config.intermediate_size
    if architecture == "qwen35":
        integers |= {"ssm.conv_kernel": 4, "ssm.state_size": config.linear_key_head_dim}
        integers["rope.dimension_count"] = config.head_dim // 4
        integers |= {
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
        }
        integers["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    for name, value in integers.items():
        if value:
            writer.add_uint32(f"{architecture}.{name}", value)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"token{index}" for index in range(config.vocab_size)])
    shapes = dict.fromkeys(["token_embd.weight", "output.weight"], (config.vocab_size, config.hidden_size))
    if architecture == "gemma2":
        del shapes["output.weight"]
    shapes["output_norm.weight"] = (config.hidden_size,)
    for index in range(config.num_hidden_layers):
        shapes |= get_layer_shapes(config, architecture, index)
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        mean = 1 if "norm" in name else -1 if name.endswith("ssm_a") else 0
        writer.add_tensor(name, mean + 0.04 * (rng.random(shape, np.float32) - 0.5))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def start_server(path, flags):
    program = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
    if program is None:
        sys.exit("Skipped: llama-server is not on PATH, and LLAMA_SERVER is not set.")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [program, "--model", path, "--host", "127.0.0.1", "--port", str(port), "--parallel", "1", "--swa-full"]
    command += ["--ctx-size", "4096", "--cache-ram", "0", "--threads", str(torch.get_num_threads()), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                if process.poll() is not None:
                    sys.exit(f"llama-server exited with status {process.returncode}.")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.kill()


def measure_requests(path, flags, prompts):
    """Return the server's CPU seconds for the prefix alone, and then for all prompts."""
    prefix, durations = prompts[0].prefix, []
    with start_server(path, flags) as (url, process):
        for suffixes in ([[]], [prompt.suffix for prompt in prompts]):
            start = sum(process.cpu_times()[:2])
            for suffix in suffixes:
                body = {"prompt": prefix + suffix, "n_predict": 1, "n_probs": TOP_TOKENS, "cache_prompt": True}
                request = Request(f"{url}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"})
                urlopen(request).close()
            durations.append(sum(process.cpu_times()[:2]) - start)
    return durations


def time_llama_server(config, prompts):
    """Return the CPU seconds with the flags that are fastest in a short trial, and those flags."""

    def estimate_seconds(flags):
        prefix_seconds, trial_seconds = measure_requests(path, flags, prompts[:TRIAL_QUESTIONS])
        return prefix_seconds + trial_seconds * len(prompts) / TRIAL_QUESTIONS

    with TemporaryDirectory() as directory:
        path = Path(directory, "model.gguf")
        write_gguf(config, path)
        flags = min(CANDIDATE_FLAGS, key=estimate_seconds)
        return sum(measure_requests(path, flags, prompts)), " ".join(flags)
