"""CPU time and memory of sampling 30 transcripts from large sources, against a `json.loads` baseline.

    python -m benchmarks.reading [--megabytes 2000] [--logs 20000] [--only CASE]

The sources are made from ../shared/data in a temporary directory. Each measurement runs in a new process.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import cycle
from pathlib import Path

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
COPIED_FILES = {
    "codex": "codex/rollout-three-turns.jsonl",
    "chatgpt": "chatgpt_export/conversations.json",
    "inspect": "inspect/popularity.json",
    "swe-agent": "swe_agent/tool-calls.traj",
}
EVAL_CHATS = [
    [{"role": "user", "content": f"What is {number} + 1?"}, {"role": "assistant", "content": str(number + 1)}]
    for number in range(30)
]


def write_corpus(path: Path, pattern: str, megabytes: int) -> None:
    """Write the corpus repeatedly, with a number in each first message so that no two lines are duplicates."""
    rows = [json.loads(line) for file in sorted(SHARED_DATA.glob(pattern)) for line in file.read_bytes().splitlines()]
    for row in rows:
        row["messages"][0]["content"] += " NUMBER"
    with path.open("wb") as file:
        for number, line in enumerate(cycle([json.dumps(row).encode() + b"\n" for row in rows])):
            file.write(line.replace(b" NUMBER", b" %d" % number))
            if number % 100 == 0 and file.tell() >= megabytes * 1e6:
                return


def write_logs(directory: Path, count: int) -> None:
    """Write `count` copies of one real Claude Code log, each with a number in its first prompt."""
    log = (SHARED_DATA / "formats/claude_code/fork.jsonl").read_bytes()
    for number in range(count):
        path = directory / f"project-{number % 100}" / f"{number}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(log.replace(b"ok, works,", b"ok, %d works," % number))


def write_trace(path: Path, megabytes: int, min_turn_count: int = 0) -> None:
    """Write the corpus repeatedly as LiteLLM payloads, one for each reply."""
    files = sorted(SHARED_DATA.glob("corpus/*/*.jsonl"))
    chats = [json.loads(line)["messages"] for file in files for line in file.read_bytes().splitlines()]
    chats = [chat for chat in chats if len(chat) >= min_turn_count]
    with path.open("w") as file:
        for number, (first, *rest) in enumerate(cycle(chats)):
            turns = [{**first, "content": f"{first['content']} {number}"}, *rest]
            for index, turn in enumerate(turns):
                if turn["role"] == "assistant":
                    response = {"choices": [{"message": turn}]}
                    print(
                        json.dumps({"call_type": "completion", "messages": turns[:index], "response": response}),
                        file=file,
                    )
            if file.tell() >= megabytes * 1e6:
                return


def write_copies(name: str, directory: Path, megabytes: int) -> None:
    """Write copies of one real file, up to 20,000."""
    data = (SHARED_DATA / "formats" / name).read_bytes()
    directory.mkdir()
    for number in range(min(20_000, int(megabytes * 1e6 / len(data)))):
        (directory / f"{number}{Path(name).suffix}").write_bytes(data)


def parse_json(path: Path) -> None:
    for file in sorted(path.rglob("*.*")) if path.is_dir() else [path]:
        with file.open("rb") as lines:
            for text in lines if file.suffix in ("", ".jsonl") else [lines.read()]:
                json.loads(text)


def sample_transcripts(path: Path) -> None:
    from spurious.transcripts.preprocessing import PreprocessingConfig
    from spurious.transcripts.sampling import draw_sample
    from spurious.transcripts.sources import Source

    per_source = 1 if path.name in COPIED_FILES else 30  # Copies are duplicates.
    sample = draw_sample([Source(path, "real"), Source(EVAL_CHATS, "eval")], [], per_source, 0, PreprocessingConfig())
    assert len(sample.screening) == 2 * per_source


def measure_job(job: str, path: Path) -> dict[str, float]:
    command = [sys.executable, __file__, "--job", job, str(path)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--logs", type=int, default=20_000)
    parser.add_argument("--only", choices=["corpus", "short", "logs", "trace", "long-trace", *COPIED_FILES])
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        start = time.process_time()
        {"parse": parse_json, "sample": sample_transcripts}[options.job[0]](Path(options.job[1]))
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps({"seconds": time.process_time() - start, "megabytes": peak_bytes / 1e6}))
        return
    if not SHARED_DATA.is_dir():
        sys.exit(f"Skipped: {SHARED_DATA} is absent.")
    cases = {
        "corpus": lambda path: write_corpus(path, "corpus/*/*.jsonl", options.megabytes),
        "short": lambda path: write_corpus(path, "corpus/eval/gsm8k.jsonl", options.megabytes),
        "logs": lambda path: write_logs(path, options.logs),
        "trace": lambda path: write_trace(path, options.megabytes),
        "long-trace": lambda path: write_trace(path, options.megabytes, 40),
        **{case: partial(write_copies, name, megabytes=options.megabytes // 4) for case, name in COPIED_FILES.items()},
    }
    print("case       parse (s) sample (s)  ratio  peak (MB)")
    for name in [options.only] if options.only else cases:
        with tempfile.TemporaryDirectory() as directory:
            cases[name](path := Path(directory) / name)
            baseline, sampling = measure_job("parse", path), measure_job("sample", path)
        ratio = sampling["seconds"] / baseline["seconds"]
        print(
            f"{name:10} {baseline['seconds']:9.1f} {sampling['seconds']:9.1f} {ratio:6.2f}",
            f"{sampling['megabytes']:10.0f}",
        )


if __name__ == "__main__":
    main()
