"""How often stopping a reply at a complete answer changes that answer, on the normaliser's 600 real replies.

python -m benchmarks.local_stopping [--errors]
"""

import argparse
import json
from pathlib import Path

from spurious.models.local.stopping import find_answer_end
from spurious.questions import normalise

REPLIES = Path(__file__).parent / "data" / "normaliser.jsonl"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--errors", action="store_true", help="print each reply whose answer changes")
    options = parser.parse_args()
    rows = list(map(json.loads, REPLIES.read_text(encoding="utf-8").splitlines()))
    stopped_count = changed_count = kept_characters = 0
    for row in rows:
        reply, question = row["reply"], row["question"]
        truncated = reply[: find_answer_end(reply, question)]
        stopped_count += truncated != reply
        kept_characters += len(truncated)
        answers = [normalise(text, question) for text in (truncated, reply)]
        changed_count += answers[0] != answers[1]
        if options.errors and answers[0] != answers[1]:
            print(question, answers, repr(reply))
    kept_fraction = kept_characters / sum(len(row["reply"]) for row in rows)
    print(f"{stopped_count} of {len(rows)} replies stop early, and {kept_fraction:.0%} of the text remains")
    print(f"{changed_count} answers change")


if __name__ == "__main__":
    main()
