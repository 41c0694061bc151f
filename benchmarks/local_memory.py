"""Peak CPU memory of a local model beyond its weights, libraries included, on 6,000-token transcripts.

python -m benchmarks.local_memory [--shape gpt-oss] [--read sample] [--questions 500]
"""

import argparse
import resource

from benchmarks.local_models import QUESTIONS, ask_questions, build_network, build_transcript, wrap_network


def get_peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="smollm2-135m")
    parser.add_argument("--read", default="probabilities")
    parser.add_argument("--questions", type=int, default=500)
    parser.add_argument("--tokens", type=int, nargs="+", default=[6000], help="in ascending order")
    options = parser.parse_args()
    model = wrap_network(build_network(options.shape), read=options.read)
    weight_gigabytes = sum(parameter.nbytes for parameter in model.network.parameters()) / 1e9
    for token_count in options.tokens:
        ask_questions(model, [build_transcript(token_count, model.tokenizer, seed=0)], QUESTIONS[: options.questions])
        print(f"{token_count} tokens: peak {get_peak_gigabytes() - weight_gigabytes:.2f} GB beyond the weights")


if __name__ == "__main__":
    main()
