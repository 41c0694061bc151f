"""Seconds for 500 questions after one transcript on a GPU, prefill included. Weights are random.

python -m benchmarks.local_device --shape qwen3.5-9b [--tokens 2000] [--reply-tokens 4 48]
python -m benchmarks.local_device --shape qwen3.5-27b --tokens 6000 --checkpoint DIRECTORY
"""

import argparse
from statistics import median

import torch
from transformers import AutoTokenizer

from benchmarks.local_models import (
    PUBLISHED_SHAPES,
    QUESTIONS,
    SMOLLM,
    ask_questions,
    build_network,
    build_transcript,
    measure_seconds,
    wrap_network,
)
from spurious.models.local.model import LocalModel
from spurious.models.request import ModelRequest

WARMUP_COUNT = 2


def load_from_disk(shape, directory):
    """Save a checkpoint, and open it with no options, as a user would."""
    build_network(shape, "cuda", "bfloat16").save_pretrained(directory, max_shard_size="4GB")
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(directory)
    torch.cuda.empty_cache()
    model = LocalModel(ModelRequest(f"hf/{directory}"))
    seconds, identity = measure_seconds(lambda: model.identity)
    print(f"loaded and checked in {seconds:.0f} s, as {identity.settings['dtype']} on {model.network.device}")
    return model


def time_transcripts(model, options, transcript_count, questions=QUESTIONS):
    """Return the median seconds a transcript. Each call has new transcripts, so none is cached."""
    durations = []
    for repeat in range(WARMUP_COUNT + options.repeats):
        seeds = range(repeat * transcript_count, (repeat + 1) * transcript_count)
        transcripts = [build_transcript(options.tokens - seed % 5, model.tokenizer, seed) for seed in seeds]
        durations.append(measure_seconds(ask_questions, model, transcripts, questions)[0] / transcript_count)
    print(f"  (warm-up: {sum(durations[:WARMUP_COUNT]) * transcript_count:.0f} s)")
    return median(durations[WARMUP_COUNT:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=[*PUBLISHED_SHAPES, "smollm2-135m"], default="qwen3.5-9b")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--reply-tokens", type=int, nargs="*", default=[], help="also sample replies of these lengths")
    parser.add_argument("--transcripts", type=int, nargs="+", default=[1], help="numbers of concurrent transcripts")
    parser.add_argument("--checkpoint", help="a directory to save the network to and load it from")
    options = parser.parse_args()
    if options.checkpoint:
        model = load_from_disk(options.shape, options.checkpoint)
    else:
        model = wrap_network(build_network(options.shape, "cuda", options.dtype), dtype=options.dtype)
    print(f"{options.shape} on {torch.cuda.get_device_name()}: {model.describe_fallback() or 'fast path'}")
    for count in options.transcripts:
        seconds = time_transcripts(model, options, count)
        peak_gigabytes = torch.cuda.max_memory_allocated() / 1e9
        print(f"{count} at a time, probabilities: {seconds:.3f} s a transcript, peak {peak_gigabytes:.1f} GB")
        for length in options.reply_tokens:
            sampler = wrap_network(model.network, dtype=options.dtype, read="sample", reply_tokens=length)
            sampled_seconds = time_transcripts(sampler, options, count)
            print(
                f"{count} at a time, {length} tokens: {sampled_seconds:.3f} s ({sampled_seconds / seconds:.1f} times)"
            )


if __name__ == "__main__":
    main()
