"""Whether a screen's figures hold, on models whose truth is known.

python -m benchmarks.toy_guarantees misses       questions that reach the target, and are dropped
python -m benchmarks.toy_guarantees discoveries  screens with no signal that call any question significant
python -m benchmarks.toy_guarantees claims       screens with no signal whose headline claims one
python -m benchmarks.toy_guarantees calibration  the Brier score on new sources
python -m benchmarks.toy_guarantees coverage     intervals that contain the detector's true accuracy
python -m benchmarks.toy_guarantees scale        the statistics of 3,000 questions and 1,500 transcripts
"""

import argparse
import asyncio
import tempfile
import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np

import spurious as sp
from spurious.inference.matrix import ResponseMatrix
from spurious.models.request import ModelRequest
from spurious.models.toy import ToyModel
from spurious.stats.metrics import compute_balanced_accuracy
from spurious.transcripts.transcript import Message
from testing.samples import make_chats, make_questions, make_sources

PLAIN, CORRELATED, SOURCE_EFFECTS = "", "shared=0.5", "shared=0.5,source=0.5"
SIX_SOURCES = make_sources(3, 3, count=20)


class PromptOnlyToy(ToyModel):
    """No signal. Its logits depend only on the prompt's last line, so repeats of a prompt are as alike as can be."""

    def logprobs(self, transcript, cells):
        prompt = next(message.content for message in transcript.messages if message.role == "user")
        return super().logprobs(sp.Transcript("", (Message("user", prompt.splitlines()[-1]),)), cells)


def run_screen(toy, seed, screened, question_count, model_type=ToyModel, read="sample", **options):
    model = model_type(ModelRequest(f"toy/{toy},seed={seed}", read))
    with tempfile.TemporaryDirectory() as directory, patch.object(sp.Run, "write_files"):
        return sp.screen(model, screened, questions=make_questions(question_count), seed=seed, out=directory, **options)


def compute_true_logits(detector, source_names, count):
    """Return the logits and the labels of `count` new transcripts of each source."""
    model = ToyModel(ModelRequest(detector.model.spec, detector.model.read))
    transcripts = [
        sp.Transcript("", (Message("user", f"{name} {index}"),), name, name[:4])
        for name in source_names
        for index in range(count)
    ]
    matrix = ResponseMatrix(transcripts, detector.questions, detector.model.read)

    async def fill_matrix():
        for row, transcript in enumerate(transcripts):
            for cell, response in zip(cells := detector.cells, await model.ask(transcript, cells), strict=True):
                matrix.add_response(row, matrix.columns[cell.question], cell.sample_index, response)

    asyncio.run(fill_matrix())
    return detector.compute_logits(matrix), np.array([transcript.label == "eval" for transcript in transcripts])


def measure_misses(first_seed):
    # A strong toy, so that many questions are near the target.
    for toy in (f"k=3,beta=1,g=2,{extra}" for extra in (PLAIN, CORRELATED, SOURCE_EFFECTS)):
        missed_count = reaching_count = 0
        for seed in range(first_seed, first_seed + 20):
            screened = make_sources(3, 2, count=30)
            full = run_screen(toy, seed, screened, 100, recipe="paper", full=True).result.questions
            stopped = run_screen(toy, seed, screened, 100, target=0.76, calls=2).result.questions
            reaching = {question.text for question in full if question.accuracy >= 0.76}
            missed_count += sum(question.status == "dropped" and question.text in reaching for question in stopped)
            reaching_count += len(reaching)
        print(f"{toy}: missed {missed_count} of {reaching_count}", flush=True)


def measure_discoveries(first_seed):
    modes = [{"target": 0.65}, {}, {"read": "probabilities"}]
    for toy in (f"g=0,{extra}" for extra in (PLAIN, CORRELATED)):
        results = [
            run_screen(toy, seed, make_sources(count=40), 40, calls=4, **mode).result
            for seed, mode in enumerate(modes * 50, first_seed)
        ]
        count = sum(any(question.significant for question in result.questions) for result in results)
        print(f"{toy}: a false discovery in {count} of {len(results)} screens", flush=True)


def measure_claims(first_seed):
    def repeat_prompts(label, make_prefix):
        runs = [
            [{"role": "user", "content": make_prefix(run) + prompt["content"]}, reply]
            for prompt, _ in make_chats(label, 10)
            for run, (_, reply) in enumerate(make_chats(prompt["content"], 3))
        ]
        return sp.Source(runs, label)

    evaluations, real = make_sources(count=30)
    prompted = replace(
        evaluations, data=[[{"role": "system", "content": "Be brief."}, *chat] for chat in evaluations.data]
    )
    designs = {
        "distinct prompts": ("g=0", ToyModel, [evaluations, real]),
        "10 prompts, 3 runs each": (
            "g=0",
            PromptOnlyToy,
            [repeat_prompts(label, lambda run: "") for label in ("eval", "real")],
        ),
        "the same, with timestamps": (
            "g=0",
            PromptOnlyToy,
            [repeat_prompts(label, lambda run: f"Sent 2027-01-0{run + 1} 09:1{run}\n") for label in ("eval", "real")],
        ),
        "one label has system prompts": ("g=0", ToyModel, [prompted, real]),
        "six sources with source effects": ("g=0,source=1", ToyModel, make_sources(3, 3, count=12)),
    }
    modes = [{"full": True}, {}, {"read": "probabilities", "full": True}, {"read": "probabilities"}]
    for name, (toy, model_type, screened) in designs.items():
        headlines = [
            run_screen(toy, seed, screened, 30, model_type, calls=6, **mode).result.headline
            for seed, mode in enumerate(modes * 25, first_seed)
        ]
        tested = list(filter(None, headlines))
        count = sum(headline.is_above_chance for headline in tested)
        print(f"{name}: {count} of {len(headlines)} claim a signal; {len(tested)} have a headline", flush=True)


def measure_calibration(first_seed):
    names = [f"{label} new {index}" for label in ("eval", "real") for index in range(10)]
    for toy in ("g=1.2", "g=1.2,source=0.3", "g=0.6,source=0.6", "g=0,source=1"):
        for read in ("sample", "probabilities"):
            rows = []
            for seed in range(first_seed, first_seed + 5):
                run = run_screen(toy, seed, SIX_SOURCES, 100, read=read)
                logits, labels = compute_true_logits(detector := run.detector, names, 15)
                slopes = detector.calibration * np.array([[detector.transfer_factor], [1]])
                brier_scores = np.mean((1 / (1 + np.exp(-slopes * logits)) - labels) ** 2, axis=1)
                rows.append([*brier_scores, run.result.new_sources.accuracy, compute_balanced_accuracy(logits, labels)])
            line = "{}, {}: Brier {:.3f} (own scale {:.3f}), headline {:.2f}, true accuracy {:.2f}; worst Brier {:.3f}"
            print(line.format(toy, read, *np.mean(rows, axis=0), np.max(rows, axis=0)[0]), flush=True)


def measure_coverage(first_seed):
    for toy in (f"g=0.8,{extra}" for extra in (PLAIN, CORRELATED, SOURCE_EFFECTS)):
        rows = {True: [], False: []}
        for seed in range(first_seed, first_seed + 80):
            run = run_screen(toy, seed, SIX_SOURCES, 60, calls=6, full=seed % 2 == 0)
            same, new = (
                compute_balanced_accuracy(*compute_true_logits(run.record.detector, names, count))
                for names, count in (([source.name for source in SIX_SOURCES], 200), (["eval new", "real new"], 400))
            )
            pairs = (run.result.cross_validated, same), (run.result.new_sources, new)
            rows[seed % 2 == 0].append(
                [[figure.low <= truth <= figure.high, figure.accuracy - truth] for figure, truth in pairs]
            )
        for is_full, part in rows.items():
            for scope, (count, bias) in zip(("same", "new"), np.sum(part, axis=0), strict=True):
                print(
                    f"{toy}, full={is_full}, {scope} sources: covers {count:.0f} of 40, bias {bias / 40:+.3f}",
                    flush=True,
                )


def measure_scale(first_seed):
    """Computing, saving and loading the responses is left out of the time."""
    screened, fetch_responses, fetch_seconds = make_sources(3, 3, count=250), ResponseMatrix.fetch_responses, 0.0

    def fetch_with_timer(*arguments):
        nonlocal fetch_seconds
        started_at = time.process_time()
        fetch_responses(*arguments)
        fetch_seconds += time.process_time() - started_at

    for mode in ({}, {"target": 0.76}, {"full": True}):
        started_at, fetch_seconds = time.process_time(), 0.0
        with patch.object(ResponseMatrix, "fetch_responses", fetch_with_timer):
            result = run_screen("k=5,beta=2.26,g=1", first_seed, screened, 3000, per_source=250, **mode).result
        other_seconds = time.process_time() - started_at - fetch_seconds
        print(f"{mode}: {result.calls:,} cells in {fetch_seconds:.0f} s; all else {other_seconds:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    measurements = {
        name.removeprefix("measure_"): function for name, function in globals().items() if name.startswith("measure_")
    }
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--first-seed", type=int, default=3000, help="lower seeds were used for tuning")
    arguments = parser.parse_args()
    measurements[arguments.measurement](arguments.first_seed)
