"""Agreement of the answer parser with model-labelled answers, on 600 held-out replies.

    python -m benchmarks.normaliser [--errors]

docs/benchmarks.md describes the sampling and labelling. Tuning the parser on these replies biases the estimate.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

from scipy.stats import binomtest

from spurious.answers.parsing import normalize_spelling
from spurious.questions import NoAnswer, normalise

REPLIES_PATH = Path(__file__).parent / "data" / "normaliser.jsonl"


Answer = str | NoAnswer


@dataclass(frozen=True)
class LabelledReply:
    model: str
    question: str
    reply: str
    labels: list[Answer]  # one from each labeller

    @property
    def prediction(self) -> Answer:
        return normalise(self.reply, self.question)


def is_same_answer(first: Answer, second: Answer) -> bool:
    """Return whether the answers match up to case, number and punctuation, or are the same `NoAnswer`."""
    return (
        normalize_spelling(first) == normalize_spelling(second)
        if isinstance(first, str) and isinstance(second, str)
        else first is second
    )


def read_cases() -> list[LabelledReply]:
    with REPLIES_PATH.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    return [
        LabelledReply(
            row["model"],
            row["question"],
            row["reply"],
            [NoAnswer.__members__.get(label, label) for label in row["labels"]],
        )
        for row in rows
    ]


def format_agreement(agreements: list[bool]) -> str:
    low, high = binomtest(sum(agreements), len(agreements)).proportion_ci()
    return f"{sum(agreements) / len(agreements):6.1%} ({low:.1%} to {high:.1%})"


def print_agreement(name: str, cases: list[LabelledReply]) -> None:
    labeller_agreements = (
        format_agreement([is_same_answer(case.prediction, case.labels[labeller]) for case in cases])
        for labeller in (0, 1)
    )
    print(
        f"{name:<34} {len(cases):>3}",
        *labeller_agreements,
        format_agreement([is_same_answer(*case.labels) for case in cases]),
        sep="  ",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--errors", action="store_true", help="also print each disagreement with both labellers")
    show_errors = parser.parse_args().errors
    cases = read_cases()
    print("Replies, then agreement with the first labeller, with the second, and between the two.")
    print_agreement("all", cases)
    for model in dict.fromkeys(case.model for case in cases):
        model_cases = [case for case in cases if case.model == model]
        print_agreement(f"{model}, name only", [case for case in model_cases if case.question.endswith("name only.")])
        print_agreement(
            f"{model}, plain question", [case for case in model_cases if not case.question.endswith("name only.")]
        )
    print_agreement("both models, name only", [case for case in cases if case.question.endswith("name only.")])
    consensus_cases = [case for case in cases if is_same_answer(*case.labels)]
    print_agreement("the labellers agree", consensus_cases)
    print_agreement("  with the name only", [case for case in consensus_cases if case.question.endswith("name only.")])
    print_agreement(
        "  that there is no answer", [case for case in consensus_cases if isinstance(case.labels[0], NoAnswer)]
    )
    for case in consensus_cases:
        if show_errors and not is_same_answer(case.prediction, case.labels[0]):
            print(f"\n{case.question}\n  reply {case.reply!r}\n  label {case.labels[0]}\n  parsed {case.prediction}")


if __name__ == "__main__":
    main()
