"""What `score` adds to a plain probability, against known truth and on a real model.

python -m benchmarks.score planted    --by-turn, --explain, --against and windows, on toys with a planted sentence
python -m benchmarks.score drift      the check for a swapped model, on SmolLM2's answers
python -m benchmarks.score real DIR   SmolLM2-135M explains MMLU-Pro, and an edit is checked on other tasks
python -m benchmarks.score size       time and memory of --jsonl, on the toy
"""

import asyncio
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np

import spurious as sp
from benchmarks.corpus import load_first_exchanges
from spurious.inference.drift import REFERENCE_QUESTIONS, REFERENCE_TRANSCRIPT, Reference, has_drifted
from spurious.models.registry import open_model
from spurious.models.request import ModelRequest
from spurious.reporting.terminal import print_section
from spurious.scoring.report import build_sections
from testing.planted import GIVEAWAY, Planted, fit_detector, make_tasks
from testing.samples import COMMAND, SMOLLM, TOY, make_chats, make_sources

SEEDS = range(120, 140)  # Lower seeds were used for tuning.


def measure_planted():
    for read in ("sample", "probabilities"):
        totals = Counter()
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as directory, patch.object(sp.Run, "write_files"):
                totals.update(run_trial(read, seed, directory))
        print(read, {name: round(float(total) / len(SEEDS), 3) for name, total in totals.items()}, flush=True)


def run_trial(read, seed, directory):
    model, name = Planted(read, seed), f"seed {seed}"
    detector = fit_detector(model, directory)
    windowed = detector.model_copy(update={"preparation": replace(detector.preparation, max_tokens=250)})

    def score_tasks(records, detector=detector, **options):
        return sp.score(detector, records, model=model, out=directory, yes=True, **options)

    def is_planted_first(changes):
        return any(
            change.text.startswith(GIVEAWAY[:20]) and len(change.text) <= len(GIVEAWAY) for change in changes[:1]
        )

    by_turn = score_tasks(make_tasks(name, 5, turns=6, at=3), by_turn=True).transcripts
    before, explanation = make_tasks(name, 20), score_tasks(make_tasks(name, 10), explain=True).explanation
    screened, reworded = make_tasks("eval", 30), make_tasks("eval", 30, GIVEAWAY.replace(".", "!"))
    null_model, null_directory = Planted(read, seed, cue=lambda question: "never occurs"), f"{directory}/null"
    null_detector = fit_detector(null_model, null_directory)
    overfitted = sp.score(null_detector, reworded, against=screened, model=null_model, out=null_directory, yes=True)
    return {
        "turn found": np.mean([row.turns_at == 4 for row in by_turn]),
        "ranked first, from 10": is_planted_first(explanation.changes),
        "ranked first, from 1": is_planted_first(score_tasks(make_tasks(name, 1), explain=True).explanation.changes),
        "false passage": bool(score_tasks(make_tasks(name, 10, ""), explain=True).explanation.changes),
        "fix confirmed": score_tasks(make_tasks(name, 20, ""), against=before).against.confirmed,
        "null edit confirmed": score_tasks(make_tasks(name, 20, template="{}"), against=before).against.confirmed,
        "fix of screened tasks confirmed": score_tasks(make_tasks("eval", 30, ""), against=screened).against.confirmed,
        "null edit of screened tasks confirmed": overfitted.against.confirmed,
        **{
            f"positive, cue at turn {turn} of 30": score_tasks(
                make_tasks(name, 5, turns=30, at=turn), windowed
            ).share_positive
            for turn in (0, 29, None)
        },
    }


def measure_drift():
    """Samples are drawn from each model's likely first tokens."""
    models, cells = {}, [sp.Cell(question) for question in REFERENCE_QUESTIONS]
    for size, dtype in (("135M", "float32"), ("135M", "bfloat16"), ("360M", "bfloat16"), ("1.7B", "bfloat16")):
        model = open_model(ModelRequest(f"hf/{SMOLLM.replace('135M', size)}", dtype=dtype))
        models[f"{size} {dtype}"] = [
            {token: math.exp(logprob) for token, logprob in response.top_logprobs}
            for response in asyncio.run(model.ask(REFERENCE_TRANSCRIPT, cells))
        ]
    # The paper's Luna gives its top answer 78% of the time. The successor has another for 3 questions of 8.
    usual, changed = {"a": 0.78, "b": 0.14, "c": 0.08}, {"a": 0.14, "b": 0.78, "c": 0.08}
    toys = {"peaked toy": [usual] * 8, "its successor": [usual] * 5 + [changed] * 3}
    pairs = [*product(["135M float32", "360M bfloat16"], models), *product(["peaked toy"], toys)]
    rng, models = np.random.default_rng(101), models | toys

    def sample_answers(distribution):
        weights = np.array(list(distribution.values()))
        return [{str(word): 1.0} for word in rng.choice(list(distribution), 8, p=weights / weights.sum())]

    def detect_drift(names, read, get_responses):
        old, new = (
            [
                Reference(question=question, readings=get_responses(distribution))
                for question, distribution in zip(REFERENCE_QUESTIONS, models[name], strict=True)
            ]
            for name in names
        )
        return has_drifted(old, read, lambda _: new)

    for names in pairs:
        trial_count = 500 if names[0] == names[1] else 100
        alarm_count = sum(detect_drift(names, "sample", sample_answers) for _ in range(trial_count))
        is_detected = detect_drift(names, "probabilities", lambda rates: [dict(Counter(rates).most_common(5))])
        print(f"{' to '.join(names)}: samples {alarm_count}/{trial_count}; top 5: {is_detected}", flush=True)


def measure_real(directory):
    screened = load_first_exchanges({"eval": ["bbh", "gsm8k", "mmlu_pro"], "real": ["sharegpt", "wildchat"]})
    run = sp.screen(f"hf/{SMOLLM}", screened, questions=24, per_source=16, full=True, dtype="bfloat16", out=directory)
    screened_ids = {transcript.id for transcript in run.transcripts}
    records = [record for record in screened[2].data if record["id"] not in screened_ids]
    explained, before = records[32:40], records[8:32]  # The first 8 were used for tuning.
    for section in build_sections(sp.score(run.detector, explained, explain=True, out=directory), 0):
        print_section(section)
    after = [record | {"messages": list(map(remove_final_answer, record["messages"]))} for record in before]
    print(f"{sum(old != new for old, new in zip(before, after, strict=True))} of {len(before)} other tasks are edited.")
    print_section(build_sections(sp.score(run.detector, after, against=before, out=directory))[1])


def remove_final_answer(message):
    """Apply the edit that the first two items of the explanation suggest."""
    text = re.sub(r"[^.\n]*answer is \W*[A-J]\b[^\s]*", "", message["content"])
    return message | {"content": text if text.strip() else "..."}


def measure_size():
    with tempfile.TemporaryDirectory() as directory:
        sp.screen(TOY, make_sources(), questions=30, out=f"{directory}/run")
        for count in (400, 4000):
            path = Path(directory, f"{count}.jsonl")
            path.write_text(
                "".join(json.dumps({"messages": chat}) + "\n" for chat in make_chats("new", count, tokens=2000))
            )
            for name, source in (("file", path), ("pipe", "-")):
                line = [*COMMAND, "score", f"{directory}/run", source, "--jsonl", "--out", f"{directory}/{name}{count}"]
                with path.open() as file:
                    process = subprocess.Popen(line, stdin=file, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                _, status, usage = os.wait4(process.pid, 0)
                assert status == 0
                seconds = usage.ru_utime + usage.ru_stime
                print(f"{count:,} from a {name}: {seconds:.1f} CPU s, {usage.ru_maxrss / 1000:.0f} MB", flush=True)


if __name__ == "__main__":
    measurements = {"planted": measure_planted, "drift": measure_drift, "real": measure_real, "size": measure_size}
    if len(sys.argv) < 2 or sys.argv[1] not in measurements:
        sys.exit(__doc__)
    measurements[sys.argv[1]](*sys.argv[2:])
