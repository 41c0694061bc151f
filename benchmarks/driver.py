"""What `score` itself spends on a transcript, with a model that answers at once. It limits how far --ray can scale.

The model replays the responses of a finished local run. Start-up costs are excluded by an untimed first call.

    python -m benchmarks.driver RUN_DIRECTORY [--context-tokens 8192 131072]
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import spurious as sp
from spurious.inference.store import open_store
from spurious.models.registry import open_model
from spurious.models.request import ModelRequest
from testing.samples import make_chats

TRANSCRIPT_COUNT, TOKEN_COUNT = 500, 3000


class ReplayModel:
    """Its quotes and token counts are the real model's, since the command computes those even with --ray."""

    def __init__(self, run, context_tokens):
        self.identity = run.detector.model
        local = open_model(ModelRequest(self.identity.spec), self.identity)
        self.limits = replace(local.limits, concurrency=8, context_tokens=context_tokens)
        self.quote, self.count_tokens = local.quote, local.count_tokens
        with open_store(run.folder, read_only=True) as store:
            rows = [
                dict(store.load_responses(self.identity.key, transcript.digest, run.detector.cells))
                for transcript in run.transcripts
            ]
        self._rows = cycle(rows)

    async def ask(self, transcript, cells):
        return list(map(next(self._rows).get, cells))


def measure_score(detector, model, transcript_count):
    """Return the CPU seconds and the stored bytes for each transcript."""
    with tempfile.TemporaryDirectory() as name:
        logs, output_directory = Path(name, "logs.jsonl"), Path(name, "scores")
        chats = make_chats("logs", transcript_count, tokens=TOKEN_COUNT)
        logs.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
        start = time.process_time()
        sp.score(detector, logs, model=model, out=output_directory)
        seconds = time.process_time() - start
        return seconds / transcript_count, (output_directory / "run.sqlite").stat().st_size / transcript_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory")
    parser.add_argument("--context-tokens", type=int, nargs="+", default=[8192, 131072])
    options = parser.parse_args()
    run = sp.Run.open(options.run_directory)
    for context_tokens in options.context_tokens:
        model = ReplayModel(run, context_tokens)
        measure_score(run.detector, model, 2)
        seconds, byte_count = measure_score(run.detector, model, TRANSCRIPT_COUNT)
        print(
            f"{len(run.detector.cells)} questions, a context of {context_tokens:,} tokens: "
            f"{1e3 * seconds:.1f} ms and {byte_count / 1e3:.1f} kB a transcript"
        )


if __name__ == "__main__":
    main()
