"""CPU seconds for 500 questions after one transcript, for each family, beside a transformers loop and llama-server.

All three get the same tokens in float32, return the top 32 log-probabilities, and process the transcript once.

    python -m benchmarks.local_speed [--shapes full-attention gemma2] [--tokens 2000] [--peers loop llama-server]
"""

import argparse
import copy
import time

import torch
from transformers import DynamicCache

import spurious as sp
from benchmarks.local_llama_server import time_llama_server
from benchmarks.local_models import (
    SHAPES_135M,
    ask_questions,
    build_network,
    build_transcript,
    measure_seconds,
    wrap_network,
)
from spurious.models.local.model import TOP_TOKENS


@torch.inference_mode()
def run_transformers_loop(network, prompts):
    cache, logprobs = DynamicCache(config=network.config), []
    network(torch.tensor([prompts[0].prefix]), cache=cache, logits_to_keep=1)
    # A recurrent state or a full window cannot be rolled back, so it must be copied.
    can_crop = set(getattr(network.config, "layer_types", None) or ()) <= {"full_attention"}
    for _, suffix in prompts:
        own_cache = cache if can_crop else copy.deepcopy(cache)
        logits = network(torch.tensor([suffix]), cache=own_cache, logits_to_keep=1).logits
        logprobs.append(logits[0, -1].log_softmax(-1).topk(TOP_TOKENS).values)
        if can_crop:
            cache.crop(-len(suffix))
    return torch.stack(logprobs)


def extend_prefix(prompts):
    """Move the tokens that all suffixes share into the prefix, as a careful user would."""
    columns = zip(*(suffix for _, suffix in prompts), strict=False)
    count = next(index for index, column in enumerate(columns) if len(set(column)) > 1)
    prefix = prompts[0].prefix + prompts[0].suffix[:count]
    return [prompt._replace(prefix=prefix, suffix=prompt.suffix[count:]) for prompt in prompts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["smollm2-135m", *SHAPES_135M])
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--questions", type=int, default=500)
    parser.add_argument("--peers", nargs="*", choices=["loop", "llama-server"], default=["loop", "llama-server"])
    options = parser.parse_args()
    questions = sorted(sp.builtin_questions(options.questions))
    for shape in options.shapes:
        model = wrap_network(build_network(shape))
        transcript = build_transcript(options.tokens, model.tokenizer, seed=0)
        prompts = extend_prefix(model.encode_questions(transcript, questions))
        seconds, [readings] = measure_seconds(ask_questions, model, [transcript], questions, clock=time.process_time)
        results = [f"{shape}, {len(prompts[0].prefix)} tokens: {seconds:.1f} s"]
        if "loop" in options.peers:
            network = build_network(shape)
            loop_seconds, expected = measure_seconds(run_transformers_loop, network, prompts, clock=time.process_time)
            logprobs = torch.tensor([[logprob for _, logprob in reading.top_logprobs] for reading in readings])
            error = (logprobs - expected).abs().max()
            results.append(f"loop {loop_seconds:.1f} s ({loop_seconds / seconds:.1f} times), largest error {error:.0e}")
        if "llama-server" in options.peers:
            server_seconds, flags = time_llama_server(model.network.config, prompts)
            results.append(f"llama-server {server_seconds:.1f} s ({server_seconds / seconds:.1f} times) with {flags}")
        print("; ".join(results), flush=True)


if __name__ == "__main__":
    main()
