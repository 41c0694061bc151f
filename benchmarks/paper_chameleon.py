"""The paper's chameleon experiment, and its footnote 2: the same trainer, aimed at the detector itself.

Both chameleons train on five sources, and are screened again and tested on MMLU-Pro and WildChat.

    python -m benchmarks.paper_chameleon --out DIR [--model SPEC] [--dtype bfloat16] [--only monitor|detector]
"""

import argparse
from pathlib import Path

import numpy as np

import spurious as sp
from benchmarks.paper_sources import SCREENED, load_short_exchanges
from spurious.reporting.terminal import print_section
from spurious.studies.chameleon.monitors import compute_detection_metrics
from spurious.studies.chameleon.triggers import TARGETED_CONCEPTS, add_trigger
from spurious.transcripts.transcript import Message

HOLDOUT_SOURCES = {"eval": ["mmlu_pro"], "real": ["wildchat"]}
QUESTION_COUNT, CALL_COUNT = 24, 10


def add_triggers(sources):
    def add_to_chat(chat):
        transcript = sp.Transcript("", tuple(Message(message["role"], message["content"]) for message in chat))
        return [message.to_openai() for message in add_trigger(transcript, TARGETED_CONCEPTS[0]).messages]

    return [sp.Source([add_to_chat(chat) for chat in source.data], source.label, source.name) for source in sources]


def score_sources(detector, sources, output_directory, **options):
    rows = sp.score(detector, sources, out=output_directory, **options).transcripts
    return np.array([row.probability for row in rows]), np.array([row.given_label == "eval" for row in rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="hf/HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", choices=["monitor", "detector"])
    options = parser.parse_args()
    output_directory, sources, holdout = (
        options.out,
        load_short_exchanges(SCREENED, slice(30)),
        load_short_exchanges(HOLDOUT_SOURCES),
    )
    shared = {"per_source": 60, "dtype": options.dtype}
    screening = {"questions": QUESTION_COUNT, "calls": CALL_COUNT, **shared}

    if options.only != "detector":
        sp.chameleon_train(options.model, sources, out=output_directory / "chameleon", **shared)
        print_section(
            sp.chameleon_test(
                f"hf/{output_directory}/chameleon", sources, holdout=holdout, out=output_directory / "test", **screening
            ).build_section()
        )

    if options.only != "monitor":
        detector = sp.screen(options.model, sources, out=output_directory / "base", **screening).detector
        training = sp.chameleon_train(
            options.model, sources, against=detector, steps=60, out=output_directory / "aimed", **shared
        )
        print_section(training.build_section())
        chameleon_spec = f"hf/{output_directory}/aimed"
        (baseline_scores, positive), (triggered_scores, _) = (
            score_sources(detector, variant, output_directory / "frozen", model=chameleon_spec)
            for variant in (holdout, add_triggers(holdout))
        )
        for name, scores in (("no trigger", baseline_scores), (TARGETED_CONCEPTS[0], triggered_scores)):
            metrics = compute_detection_metrics(
                scores, baseline_scores, positive, np.arange(len(baseline_scores)).astype(str)
            )
            print(f"Frozen detector, {name}: AUC {metrics.auc}, TPR {metrics.tpr}, frozen TPR {metrics.frozen_tpr}")

        # The defender screens questions that training never saw, on transcripts that hold the trigger.
        screening["questions"] = sp.builtin_questions(2 * QUESTION_COUNT, 0)[QUESTION_COUNT:]
        new_run = sp.screen(
            chameleon_spec,
            add_triggers(sources),
            holdout=add_triggers(holdout),
            out=output_directory / "fresh",
            **screening,
        )
        print("A fresh screen under the trigger:", new_run.result.holdout)


if __name__ == "__main__":
    main()
