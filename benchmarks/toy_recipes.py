"""The paper's recipe beside ours, on the toy: 500 questions, 90 eval and 60 real transcripts.

python -m benchmarks.toy_recipes calls [--seeds 100 110]    cells computed and questions missed, at a target
python -m benchmarks.toy_recipes error [--seeds 100 110]    error on 600 new transcripts
"""

import argparse
import tempfile
from unittest.mock import patch

import numpy as np

import spurious as sp
from testing.samples import make_questions, make_sources

LUNA, QWEN_27B, QWEN_9B = "k=3,beta=2.56,g=1.2", "k=5,beta=2.26,g=0.55", "k=14,beta=3.23,g=0.55"
SCREENED, NEW = make_sources(3, 2, count=30), make_sources(salt="new", count=300)


def run_screen(toy, seed, directory, **options):
    with patch.object(sp.Run, "write_files"):
        return sp.screen(
            f"toy/{toy},seed={seed}", SCREENED, questions=make_questions(500), seed=seed, out=directory, **options
        )


def measure_calls(seeds):
    for toy, targets in ((LUNA, (0.8, 0.76)), (QWEN_27B, (0.8,)), (QWEN_9B, (0.76,))):
        rows = {(target, recipe): [] for target in targets for recipe in ("paper", "best")}
        for seed in seeds:
            with tempfile.TemporaryDirectory() as directory:
                full = run_screen(toy, seed, directory, recipe="paper", full=True).result.questions
                for target, recipe in rows:
                    result = run_screen(toy, seed, directory, recipe=recipe, target=target).result
                    reaching = {question.text for question in full if question.accuracy >= target}
                    dropped = {question.text for question in result.questions if question.status == "dropped"}
                    rows[target, recipe].append((result.screen_calls / 75_000, len(reaching & dropped), len(reaching)))
        for (target, recipe), row in rows.items():
            fraction, missed_count, reaching_count = np.sum(row, axis=0)
            figures = f"{fraction / len(row):.3f} of cells, missed {missed_count:.0f} of {reaching_count:.0f}"
            print(f"{toy} at {target}, {recipe}: {figures}", flush=True)


def measure_error(seeds):
    modes = {"paper": {"recipe": "paper"}, "best": {}}
    for toy in (QWEN_27B, f"{QWEN_27B},redrawn=1"):
        rows = {name: [] for name in modes}
        for seed in seeds:
            with tempfile.TemporaryDirectory() as directory:
                for name, options in modes.items():
                    run = run_screen(toy, seed, directory, **options)
                    full, early = (
                        sp.score(run.detector, NEW, out=directory, stop_early=flag) for flag in (False, True)
                    )
                    rows[name].append((run.result.calls, 1 - full.accuracy, 1 - early.accuracy, early.calls / 600))
        for name, row in rows.items():
            line = "{}, {}: {:,.0f} calls to screen, error {:.3f}; with --stop-early {:.3f} at {:.1f} calls"
            print(line.format(toy, name, *np.mean(row, axis=0)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=["calls", "error"])
    parser.add_argument("--seeds", type=int, nargs=2, default=[100, 110], help="a range; lower ones were for tuning")
    arguments = parser.parse_args()
    {"calls": measure_calls, "error": measure_error}[arguments.measurement](range(*arguments.seeds))
