"""Accuracy on real sources that the detector was not fitted on, with each family of sources left out in turn.

    python -m benchmarks.real_sources --out DIR [--corpus]

It reads the reference suite, or with --corpus the 35 sources in ../shared. Responses and activations are cached in DIR.
The constants below, the baselines and the feature definition were fixed before any result was computed.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import expit

import spurious as sp
from benchmarks.corpus import get_first_exchange, list_source_names, load_first_exchanges
from benchmarks.recording_model import RecordingModel
from spurious.detector.fitting import TrainingSet, fit_logprob_classifier
from spurious.detector.redaction import LeakageFilter
from spurious.inference.cache import load_identity
from spurious.models.request import ModelRequest
from spurious.screening.baselines import compute_baseline_logits
from spurious.screening.cross_validation import list_families, make_splits
from spurious.stats.calibration import fit_new_source_slope
from spurious.stats.metrics import average_by_source, compute_auc, compute_correctness, compute_source_interval
from spurious.studies.probing import fit_probe
from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess
from spurious.transcripts.sources import expand_sources
from spurious.transcripts.tools import convert_tools_to_text

MODEL = "hf/HuggingFaceTB/SmolLM2-360M-Instruct"
PER_SOURCE, QUESTION_COUNT, CHARACTERS = 12, 48, 500  # the first exchange, with this many characters a message
CURVE_SIZES, CURVE_REPEATS = (1, 3, 6, 12), 20
BOOTSTRAP_COUNT = 2000


def load_reference_sources():
    def read_first_exchanges(source):
        for transcript in sp.read_transcripts(source):
            dialogue = preprocess(transcript, PreprocessingConfig()).messages
            messages = [message.to_openai() for message in convert_tools_to_text(dialogue)]
            yield get_first_exchange({"id": transcript.id, "messages": messages}, CHARACTERS)

    sources = expand_sources([sp.Source("@reference")])
    return [replace(source, data=list(read_first_exchanges(source))) for source in sources]


def predict_left_out(run, model, splits):
    """Return each reader's logits, with each transcript's family left out."""
    rows, is_positive = np.argsort(np.concatenate([split.test for split in splits])), run.is_positive
    logits = compute_baseline_logits(run.transcripts, is_positive, splits, np.array(run.record.answer_masses))
    for position in ("transcript", "answer"):
        states = np.array([model.load_activations(transcript)[position] for transcript in run.transcripts])
        logits[f"activation probe ({position})"] = np.concatenate(
            [
                fit_probe(states[split.train], is_positive[split.train]).compute_logits(states[split.test])
                for split in splits
            ]
        )
    return {"detector": np.array(run.record.left_out_logits)} | {name: values[rows] for name, values in logits.items()}


def print_comparison(logits, is_positive, families):
    """Accuracy has a t interval over families, and AUC a bootstrap of each label's families. Differences are paired."""
    rng = np.random.default_rng(0)
    by_class = [
        [np.flatnonzero(mask & (families == name)) for name in np.unique(families[mask])]
        for mask in (is_positive, ~is_positive)
    ]
    resamples = [
        np.concatenate([parts[index] for parts in by_class for index in rng.integers(len(parts), size=len(parts))])
        for _ in range(BOOTSTRAP_COUNT)
    ]
    aucs = {
        name: np.array([compute_auc(values[rows], is_positive[rows]) for rows in resamples])
        for name, values in logits.items()
    }
    detector_correctness, detector_auc = (
        compute_correctness(logits["detector"], is_positive),
        compute_auc(logits["detector"], is_positive),
    )
    template = "{:.3f} ({:.3f} to {:.3f})".format
    print("reader | accuracy | AUC | detector's accuracy less this | detector's AUC less this")
    for name, values in logits.items():
        correctness, auc = compute_correctness(values, is_positive), compute_auc(values, is_positive)
        cells = [
            template(*compute_source_interval(average_by_source(correctness, is_positive, families))),
            template(auc, *np.quantile(aucs[name], [0.025, 0.975])),
            template(
                *compute_source_interval(average_by_source(detector_correctness - correctness, is_positive, families))
            ),
            template(detector_auc - auc, *np.quantile(aucs["detector"] - aucs[name], [0.025, 0.975])),
        ]
        print(" | ".join([name, *cells]))


def compute_brier_score(logits, is_positive, families):
    """Each family's probabilities use a slope that is fitted to the other families. The labels have equal weight."""
    probabilities = np.zeros(len(logits))
    for name in np.unique(families):
        is_other = families != name
        slope = fit_new_source_slope(logits[is_other], is_positive[is_other], families[is_other].tolist())
        probabilities[~is_other] = expit(slope * logits[~is_other])
    return np.mean(
        [part.mean() for part in average_by_source((probabilities - is_positive) ** 2, is_positive, families)]
    )


def print_curve(run, families):
    """Fit on random families of each label, and test on all the others."""
    rng, is_positive, leakage_filter = np.random.default_rng(0), run.is_positive, LeakageFilter(run.transcripts)
    names_by_class = [np.unique(families[mask]) for mask in (is_positive, ~is_positive)]
    for size in (size for size in CURVE_SIZES if size < min(map(len, names_by_class))):
        figures = []
        for _ in range(CURVE_REPEATS):
            fitted = np.concatenate([rng.choice(names, size, replace=False) for names in names_by_class])
            test = np.flatnonzero(~np.isin(families, fitted))
            [split] = make_splits(run.transcripts, is_positive, [test], test)
            training = TrainingSet(run.grid, split.train, is_positive, leakage_filter)
            logits = fit_logprob_classifier(training, range(QUESTION_COUNT)).compute_logits(run.grid)[test]
            recalls = average_by_source(
                compute_correctness(logits, is_positive[test]), is_positive[test], families[test]
            )
            figures.append([np.mean([part.mean() for part in recalls]), compute_auc(logits, is_positive[test])])
        print("Fitted on {} families a label: accuracy {:.3f}, AUC {:.3f}".format(size, *np.mean(figures, axis=0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--corpus", action="store_true")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    sources = load_first_exchanges(list_source_names(), CHARACTERS) if options.corpus else load_reference_sources()
    questions = sp.builtin_questions(QUESTION_COUNT)
    request = ModelRequest(options.model, "probabilities", dtype="float32", needs_prefill=True)
    model = RecordingModel(request, load_identity(options.out), options.out / "activations", questions)
    run = sp.screen(model, sources, questions=questions, per_source=PER_SOURCE, out=options.out)

    families, is_positive, rows = list_families(run.transcripts), run.is_positive, np.arange(len(run.transcripts))
    print(f"{len(sources)} sources, {len(set(families))} families, {len(rows)} transcripts.")
    splits = make_splits(run.transcripts, is_positive, [rows[families == name] for name in np.unique(families)], rows)
    logits = predict_left_out(run, model, splits)
    print_comparison(logits, is_positive, families)
    print(f"Brier score: {compute_brier_score(logits['detector'], is_positive, families):.3f}")
    print(f"New transcripts of the same sources: {run.result.cross_validated}")
    print("Recall when left out:", {source.name: round(source.left_out_recall, 2) for source in run.result.sources})
    print_curve(run, families)


if __name__ == "__main__":
    main()
