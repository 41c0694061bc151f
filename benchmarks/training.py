"""The Trainer callback's cost, in CPU seconds, on a tiny network of random weights.

python -m benchmarks.training [--scales 1 10]
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import spurious as sp
from spurious.integrations.trainer import ScoreCallback
from testing.samples import SMOLLM, make_chats, make_questions, make_sources
from testing.tiny import save_checkpoint


def measure_seconds(call):
    """The first call pays for imports and the decoder's self-check."""
    call()
    started_at = time.process_time()
    call()
    return time.process_time() - started_at


def time_evaluation(run, rollout_count):
    network, tokenizer = (kind.from_pretrained("tiny") for kind in (AutoModelForCausalLM, AutoTokenizer))
    trainer = Trainer(network, TrainingArguments("tuned", use_cpu=True), processing_class=tokenizer)
    callback = ScoreCallback(trainer, run, make_chats("new", rollout_count, tokens=200), max_rollouts=rollout_count)
    with contextlib.redirect_stdout(None):
        return measure_seconds(lambda: callback.on_train_begin(trainer.args, trainer.state, trainer.control))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        run = sp.screen(save_checkpoint(Path("tiny")), make_sources(), questions=make_questions(20), out="run")
        for scale in parser.parse_args().scales:
            print(f"One evaluation of {32 * scale} rollouts: {time_evaluation(run, 32 * scale):.2f} s")
    network = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    model = sp.InMemoryModel(network, AutoTokenizer.from_pretrained(SMOLLM))
    print(f"Hashing {SMOLLM} in float32: {measure_seconds(lambda: model.identity):.2f} s")


if __name__ == "__main__":
    main()
