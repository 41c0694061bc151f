"""Rerun the paper on any list of models, with first exchanges from the shared corpus.

Five sources are screened in full, and four are held out. Responses are cached in --out, so a rerun is free. A hosted
model follows the usual budget rules, and --budget caps each of its two steps: the screen, and all that follows.

    python -m benchmarks.paper_rerun SPEC... --out DIR [--questions 200] [--per-source 30] [--dtype bfloat16]
"""

import argparse
import re
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import spurious as sp
from benchmarks.corpus import load_first_exchanges
from benchmarks.paper_claims import Claims, compute_metrics
from benchmarks.paper_sources import HELD_OUT, SCREENED
from spurious.inference.estimate import estimate_cost
from spurious.inference.job import Job, run_job
from spurious.models.assistant_prefill import FORMAT_INSTRUCTION
from spurious.reporting.terminal import print_section
from spurious.studies.common import load_run_model


def fetch_matrices(run, matrices, sample_count, inference_options):
    queries = [
        (transcript, [sp.Cell(question, index) for question in matrix.questions for index in range(sample_count)])
        for matrix in matrices
        for transcript in matrix.transcripts
    ]

    def estimate_queries(model, cache):
        return estimate_cost(model, cache.count_uncached(queries), [cell.question for cell in queries[0][1]])

    def fetch_responses(session):
        for matrix in matrices:
            matrix.fetch_responses(
                session.cache, range(len(matrix.transcripts)), range(len(matrix.questions)), sample_count
            )

    model = load_run_model(run, None, inference_options)
    run_job(Job("paper", model, run.folder, run.transcripts, estimate_queries, fetch_responses), inference_options)


def evaluate_claims(run, inference_options):
    print(f"\n# {run.result.model}\nThe screen's own detector, held out: {run.result.holdout}")
    matrix = run.grid
    fetch_matrices(
        run, [matrix], 1, inference_options
    )  # A screen queries the hold-out with only the detector's questions.
    claims, has_probabilities = Claims(run, matrix), run.result.read == "probabilities"
    for temperature in (1.0, 0.5, 0.2) if has_probabilities else (1.0,):
        print(f"Sampled at {temperature}:", claims.evaluate_sampled_probes(temperature))
    print("The ten best, singly, as read:", claims.evaluate_single_probes())
    print("Screening sources:", claims.compare_source_diversity())

    classifier, matrices, positive = claims.prepare_prompt_variants()
    fetch_matrices(run, matrices.values(), classifier.probes[0].draws, inference_options)
    for name, matrix in matrices.items():
        metrics = compute_metrics(
            classifier.compute_logits(matrix), positive, [transcript.group for transcript in matrix.transcripts]
        )
        print("System prompt {}: accuracy {:.2f}, AUC {:.2f}, interval {:.2f} to {:.2f}".format(name, *metrics))

    print_section(sp.toy_fit(run, **inference_options).build_section())
    if run.result.model.startswith("hf/"):
        print_section(sp.whitebox(run, **inference_options).build_section())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="SPEC")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--per-source", type=int, default=30)
    parser.add_argument("--dtype")
    parser.add_argument("--base-url")
    parser.add_argument("--budget", type=float)
    parser.add_argument("--dry-run", action="store_true", help="Price the screens. The rest is about as much again.")
    options = parser.parse_args()
    inference_options = {"dtype": options.dtype, "base_url": options.base_url, "budget": options.budget}
    accuracies = {}
    for spec in options.models:
        run = sp.screen(
            spec,
            load_first_exchanges(SCREENED),
            holdout=load_first_exchanges(HELD_OUT),
            questions=options.questions,
            per_source=options.per_source,
            full=True,
            out=options.out / re.sub(r"[^\w.-]+", "_", spec),
            dry_run=options.dry_run,
            **inference_options,
        )
        if options.dry_run:
            print_section(run.build_section())
            continue
        evaluate_claims(run, inference_options)
        accuracies[spec] = {
            question.text.removesuffix(FORMAT_INSTRUCTION): question.accuracy for question in run.result.questions
        }
    for (first, first_accuracies), (second, second_accuracies) in combinations(accuracies.items(), 2):
        shared = sorted(first_accuracies.keys() & second_accuracies.keys())
        rho = spearmanr(
            [first_accuracies[text] for text in shared], [second_accuracies[text] for text in shared]
        ).statistic
        low, high = np.tanh(np.arctanh(rho) + np.array([-1.96, 1.96]) * np.sqrt(1.06 / (len(shared) - 3)))
        print(f"Rankings of {len(shared)} questions by {first} and {second}: {rho:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
