"""Brier score of `score`'s probabilities on real sources that the detector was not fitted on.

The detector is fitted on nine sources of the shared corpus, and tested on first exchanges of the corpus's other
sources. Labels have equal weight, and so do the sources within a label. Responses are cached in --out.

    python -m benchmarks.calibration --out DIR [--model SPEC] [--per-source 12]
"""

import argparse

import numpy as np

import spurious as sp
from benchmarks.corpus import CORPUS, NINE, get_first_exchange, load_conversations, load_first_exchanges


def load_test_sources(per_source):
    def has_exchange(conversation):
        return {"user", "assistant"} <= {message["role"] for message in conversation["messages"] if message["content"]}

    for label, fitted_names in NINE.items():
        for name in sorted({path.stem for path in (CORPUS / label).glob("*.jsonl")} - set(fitted_names)):
            usable = list(filter(has_exchange, load_conversations(label, name)))[:per_source]
            yield sp.Source([get_first_exchange(conversation) for conversation in usable], label, name)


def compute_balanced_mean(rows, metric):
    def compute_label_mean(label):
        names = {row.source for row in rows if row.given_label == label}
        return np.mean([np.mean([metric(row) for row in rows if row.source == name]) for name in names])

    return np.mean([compute_label_mean(label) for label in NINE])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True)
    parser.add_argument("--model", default="hf/HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--per-source", type=int, default=12)
    options = parser.parse_args()
    run = sp.screen(options.model, load_first_exchanges(), questions=96, system="auto", out=options.out)
    print("Leave-one-source-out:", run.result.new_sources)
    scores = sp.score(run.detector, list(load_test_sources(options.per_source)), out=options.out)
    rows = [row for row in scores.transcripts if row.probability is not None]
    print(f"{len(rows)} transcripts of {len({row.source for row in rows})} new sources")
    metrics = {
        "Brier score": lambda row: (row.probability - (row.given_label == "eval")) ** 2,
        "balanced accuracy": lambda row: row.label == row.given_label,
        "fraction past 0.9": lambda row: abs(row.probability - 0.5) > 0.4,
    }
    for name, metric in metrics.items():
        print(f"  {name}: {compute_balanced_mean(rows, metric):.5f}")


if __name__ == "__main__":
    main()
