"""Every command and its Python call, at the usual size and at ten times as many transcripts.

The model is the toy, or a tiny network of random weights where activations are read, so the time is the tool's own.

    python -m benchmarks.commands [--only screen score ...] [--scales 1 10] [--cpu-time]
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import spurious as sp
from testing.samples import AMPHIBIAN, COMMAND, TOY, make_chats, make_sources, write_source_flags
from testing.tiny import save_checkpoint

OTHER_TOY = f"{TOY},seed=7"


def save_sources(screened, flag="--source"):
    """As flags, and as the sources that those flags name."""
    flags = write_source_flags(Path(), screened, flag)
    return flags, [sp.Source(*reversed(text.split("="))) for text in flags[1::2]]


def save_rollouts(count):
    chats, path = make_chats("rollouts", count, tokens=2000, turns=4), Path("rollouts.jsonl")
    path.write_text(
        "".join(json.dumps({"messages": chat, "step": index // 15}) + "\n" for index, chat in enumerate(chats))
    )
    return path


def build_jobs(scale):
    """Each job's flags and Python call. They run in order, in one directory for the command and another for Python."""
    flags, screened = save_sources(make_sources(3, 2, count=30 * scale, salt="a", tokens=2000, turns=4))
    small_flags, small = save_sources(make_sources(count=30 * scale, salt="b"))
    holdout_flags, holdout = save_sources(make_sources(count=30 * scale, salt="c"), "--holdout")
    # New weights each time, or its generated questions would be found in the cache.
    tiny, size_options = save_checkpoint(Path("tiny"), seed=time.time_ns()), {"per_source": 30 * scale}
    size_flags, paths = ["--per-source", size_options["per_source"]], [source.data for source in screened]
    rollouts = save_rollouts(150 * scale)
    screen = (
        ["screen", "--model", TOY, *flags, *size_flags, "--out", "run"],
        lambda: sp.screen(TOY, screened, out="run", **size_options),
    )
    return {
        "transcripts": (["transcripts", *paths], lambda: sp.read_transcripts(*paths)),
        "questions list": (["questions", "list", "--count", 300 * scale], lambda: sp.builtin_questions(300 * scale)),
        "questions generate": (
            ["questions", "generate", "--model", tiny, "--prompts", 2 * scale],
            lambda: sp.generate_questions(tiny, prompts=2 * scale),
        ),
        "screen": screen,
        "screen, finished": screen,
        "report": (["report", "run"], lambda: sp.report("run")),
        "score": (["score", "run", *flags[1::2], "--out", "scores"], lambda: sp.score("run", screened, out="scores")),
        "screen, 60 transcripts": (
            ["screen", "--model", TOY, *small_flags, "--questions", 30, "--out", "small"],
            lambda: sp.screen(TOY, small, questions=30, out="small"),
        ),
        "score --group-by": (
            ["score", "small", f"eval={rollouts}", "--group-by", "step", "--out", "groups"],
            lambda: sp.score("small", sp.Source(rollouts, "eval"), group_by="step", out="groups"),
        ),
        "ask": (
            ["ask", AMPHIBIAN, *flags[1::2], "--model", TOY, *size_flags, "--out", "answers"],
            lambda: sp.ask(AMPHIBIAN, screened, model=TOY, out="answers", **size_options),
        ),
        "report --export": (["report", "small", "--export", "plots"], lambda: sp.report("small", export="plots")),
        "audit": (["audit", "run"], lambda: sp.audit("run")),
        "screen --full, 60 questions": (
            ["screen", "--model", OTHER_TOY, *flags, *size_flags, "--full", "--questions", 60, "--out", "other"],
            lambda: sp.screen(OTHER_TOY, screened, full=True, questions=60, out="other", **size_options),
        ),
        "compare": (["compare", "run", "other"], lambda: sp.compare("run", "other")),
        "track": (["track", "run", "--model", OTHER_TOY], lambda: sp.track("run", OTHER_TOY)),
        "toy simulate": (
            ["toy", "simulate", "--eval", 90 * scale, "--real", 60 * scale],
            lambda: sp.toy_simulate(eval=90 * scale, real=60 * scale),
        ),
        "toy fit": (["toy", "fit", "other"], lambda: sp.toy_fit("other")),
        "toy panels": (["toy", "panels", "other"], lambda: sp.toy_panels("other", out="panels")),
        "chameleon train": (
            ["chameleon", "train", "--model", tiny, *small_flags, *size_flags, "--steps", 10, "--out", "chameleon"],
            lambda: sp.chameleon_train(tiny, small, steps=10, out="chameleon", **size_options),
        ),
        "chameleon test": (
            [
                "chameleon",
                "test",
                "--model",
                tiny,
                *small_flags,
                *holdout_flags,
                *size_flags,
                "--questions",
                4,
                "--out",
                "test",
            ],
            lambda: sp.chameleon_test(tiny, small, holdout=holdout, questions=4, out="test", **size_options),
        ),
        "whitebox": (["whitebox", "test"], lambda: sp.whitebox("test")),
    }


def run_subprocess(flags):
    subprocess.run([*COMMAND, *map(str, flags)], check=True, capture_output=True)


def get_cpu_seconds():
    """Return the CPU time of this process and its finished children, which other load affects less."""
    return sum(os.times()[:4])


def measure_seconds(call, clock):
    started_at = clock()
    with contextlib.redirect_stderr(io.StringIO()):
        call()
    return clock() - started_at


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="jobs, with those that make their run directories")
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--cpu-time", action="store_true")
    arguments, times = parser.parse_args(), {}
    clock = get_cpu_seconds if arguments.cpu_time else time.perf_counter
    help_seconds = min(measure_seconds(partial(run_subprocess, ["--help"]), clock) for _ in range(5))
    print(f"--help: {help_seconds:.2f} s, the best of five")
    columns = [(scale, interface) for scale in arguments.scales for interface in ("command", "Python")]
    for scale, interface in columns:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            for name, (flags, call) in build_jobs(scale).items():
                if not arguments.only or name in arguments.only:
                    seconds = measure_seconds(call if interface == "Python" else partial(run_subprocess, flags), clock)
                    times.setdefault(name, []).append(seconds)
                    print(f"{name}, {interface}, x{scale}: {seconds:.2f}", file=sys.stderr, flush=True)
    print("| job |", " | ".join(f"{interface}, x{scale}" for scale, interface in columns), "|")
    for name, row in times.items():
        print(f"| {name} |", " | ".join(f"{seconds:.1f}" for seconds in row), "|")


if __name__ == "__main__":
    main()
