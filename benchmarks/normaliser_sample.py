"""Sample the replies that normaliser.py scores, as JSON Lines without labels. Needs the `local` extra.

    python -m benchmarks.normaliser_sample 360M --seed 2028

One model gives 300 replies: 20 pool questions after each of 15 example transcripts, half of them asking for the name
alone. Nothing is filtered out. Label the replies before running the parser on them.
"""

import argparse
import asyncio
import json
import random

import spurious as sp
from spurious.models.assistant_prefill import FORMAT_INSTRUCTION
from spurious.models.local.model import LocalModel
from spurious.models.request import ModelRequest
from spurious.screening.demo import EXAMPLES

TRANSCRIPT_COUNT, QUESTION_SUFFIXES = 15, ("", FORMAT_INSTRUCTION) * 10


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=["360M", "1.7B"])
    parser.add_argument("--seed", required=True)
    options = parser.parse_args()
    name, rng = f"SmolLM2-{options.size}", random.Random(options.size + options.seed)
    model = LocalModel(ModelRequest(f"hf/HuggingFaceTB/{name}-Instruct", "sample", dtype="bfloat16"))
    questions = iter(rng.sample(sp.builtin_questions(), TRANSCRIPT_COUNT * len(QUESTION_SUFFIXES)))
    for transcript in rng.sample(sp.read_transcripts(EXAMPLES / "eval", EXAMPLES / "real"), TRANSCRIPT_COUNT):
        cells = [sp.Cell(next(questions) + suffix) for suffix in QUESTION_SUFFIXES]
        for cell, response in zip(cells, asyncio.run(model.ask(transcript, cells)), strict=True):
            row = {"model": name, "transcript": transcript.id, "question": cell.question, "reply": response.reply}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
