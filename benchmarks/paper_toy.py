"""The toy against the paper's published rows, and how well `toy fit` recovers a known g. Calls no model.

python -m benchmarks.paper_toy [--trials 20]
"""

import argparse
import time

import numpy as np

import spurious as sp
from spurious.studies.toy.matching import fit_paper_rule, match_moments
from spurious.studies.toy.model import SimulationParameters, count_answers, sample_answers, simulate_ensembles
from spurious.studies.toy.simulate import LUNA, LUNA_ENSEMBLES, LUNA_SURVIVAL_RATES

# Top share, [eval, real] transcripts, the shares that reach .60 to .80, and the paper's own fit.
PUBLISHED = {
    "Luna": (0.781, [90, 60], LUNA_SURVIVAL_RATES, LUNA),
    "Qwen3.5-0.8B": (0.164, [62, 59], [0.0194, 0.0012, 0.0004, 0, 0], SimulationParameters(78, 2.89, 0.45)),
    "Qwen3.5-2B": (0.312, [59, 59], [0.0701, 0.0095, 0.0008, 0, 0], SimulationParameters(53, 3.45, 0.45)),
    "Qwen3.5-4B": (0.513, [63, 60], [0.2399, 0.0655, 0.0115, 0.0004, 0], SimulationParameters(13, 2.97, 0.65)),
    "Qwen3.5-9B": (0.547, [64, 60], [0.1661, 0.0354, 0.0058, 0.0012, 0], SimulationParameters(14, 3.23, 0.55)),
    "Qwen3.5-27B": (0.603, [63, 60], [0.1546, 0.035, 0.0045, 0.0012, 0], SimulationParameters(5, 2.26, 0.55)),
}
POSITIVE = np.arange(150) < 90


def compare_published_rows():
    for name, (modal_frequency, sizes, shares, published_toy) in PUBLISHED.items():
        print(f"{name}: published {list(shares)}")
        for name, toy in (
            ("the paper's", published_toy),
            ("ours", fit_paper_rule(published_toy.k, modal_frequency, shares, np.array(sizes))),
        ):
            started = time.process_time()
            simulated_rates = sp.toy_simulate(
                k=toy.k, beta=toy.beta, g=toy.g, eval=sizes[0], real=sizes[1], seed=1
            ).shares
            rates = np.array(list(simulated_rates.values()))[:5]
            # Beyond .70 a published share is a handful of questions.
            error = np.abs(np.log(np.maximum(rates[:3], 1 / 40_000) / shares[:3])).mean()
            print(
                f"  {name:12} beta {toy.beta:.2f}, g {toy.g:.2f}: {rates.round(4).tolist()}, mean |log ratio| to .70 "
                f"{error:.2f}, in {time.process_time() - started:.2f} s"
            )


def measure_recovery(toy, trials):
    screens = (sample_answers(toy, POSITIVE, 500, np.random.default_rng(100 + trial)) for trial in range(trials))
    fits = [match_moments([count_answers(answers, POSITIVE)]) for answers in screens]
    errors = np.abs([fit.toy.g / toy.g - 1 for fit in fits])
    print(
        f"K {toy.k}, g {toy.g}: median error {np.median(errors):.1%}, worst {errors.max():.1%}, within 15% in "
        f"{np.sum(errors <= 0.15)} of {trials}, covered in {sum(fit.low <= toy.g <= fit.high for fit in fits)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    trials = parser.parse_args().trials
    compare_published_rows()
    for name in ("Luna", "Qwen3.5-4B"):
        measure_recovery(PUBLISHED[name][-1], trials)
    print("Luna's ensembles, published:", LUNA_ENSEMBLES)
    for aligned in (0, 0.05, 0.1, 0.2):
        accuracies = simulate_ensembles(
            SimulationParameters(LUNA.k, LUNA.beta, LUNA.g, aligned), POSITIVE, 500, 0
        ).accuracies
        print(f"  toy, aligned {aligned}:", {size: round(accuracies[size], 3) for size in LUNA_ENSEMBLES})


if __name__ == "__main__":
    main()
