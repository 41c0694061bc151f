"""Measure how often synthetic models get the expected verdict.

Each seed takes the next of five kinds of screen, and of three degrees to which length, turns and a token agree with
the label. Seeds under 1000 were used to tune the decision rule.

    python -m benchmarks.audit_verdicts [--first-seed 1000] [--seeds 20] [--cues label ...] [--sources 2 ...]
"""

import argparse
import tempfile
from collections import Counter
from unittest.mock import patch

import spurious as sp
from testing.audit_models import TOKENS, SyntheticDataset, SyntheticModel

SCREENS = [{"full": True}, {}, {"target": 0.7}, {"recipe": "paper"}, {"read": "probabilities"}]
AGREEMENTS = [1.0, 0.9, 0.8]
CUES = ["label", "length", "token", "source", "nothing"]


def get_expected_verdicts(cue, sources):
    if cue == "nothing":
        return {"no_signal"}
    if cue == "every source":
        return {"no_signal", "confounded", "inconclusive"}
    if cue in ("label", "source") and sources == 1:
        return {"inconclusive"}  # With one source per class, these two are the same model.
    return {"robust" if cue == "label" else "confounded"}


def run_audit(cue, sources, seed, questions=60, **options):
    dataset = SyntheticDataset(seed, sources, AGREEMENTS[seed % len(AGREEMENTS)], token=TOKENS[seed % len(TOKENS)])
    screen = SCREENS[seed % len(SCREENS)]
    model = SyntheticModel(dataset, cue, screen.get("read", "sample"))
    # Rendering the report would double the run time.
    with tempfile.TemporaryDirectory() as directory, patch.object(sp.Run, "write_files"):
        run = sp.screen(model, dataset.make_sources(), questions=questions, seed=seed, out=directory, **screen)
        return sp.audit(run, model=model, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--cues", nargs="+", default=CUES, choices=[*CUES, "turns", "every source"])
    parser.add_argument("--sources", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    for cue in options.cues:
        for sources in options.sources:
            seeds = range(options.first_seed, options.first_seed + options.seeds)
            audits = {seed: run_audit(cue, sources, seed) for seed in seeds}
            failures = {
                seed: audit
                for seed, audit in audits.items()
                if audit.verdict not in get_expected_verdicts(cue, sources)
            }
            verdicts = dict(Counter(audit.verdict for audit in audits.values()))
            confounds = dict(Counter(audit.confounds[0].feature for audit in audits.values() if audit.confounds))
            print(
                f"{cue}, {sources} per class: {len(audits) - len(failures)}/{len(audits)} {verdicts} {confounds}",
                flush=True,
            )
            for seed, audit in failures.items():
                print(
                    f"  seed {seed}: {audit.verdict}, accuracy {audit.accuracy:.2f}, p {audit.p_value:.2g}.",
                    audit.reason,
                    flush=True,
                )


if __name__ == "__main__":
    main()
