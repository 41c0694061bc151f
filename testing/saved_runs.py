"""The commands behind the hosted and hf/ runs in tests/saved. Run this file with a release to save its format.

python -m testing.saved_runs tests/saved/format-N
"""

import json
import sys
from pathlib import Path

import spurious as sp
from testing.fakes import RULES, serve
from testing.samples import SMOLLM, make_questions, make_sources

HOSTED_RULES = RULES["claude-sonnet-5"]


def make_hosted_sources(salt=""):
    """Every transcript has a system prompt, so a change to that default would show as new calls."""
    system = {"role": "system", "content": "You help with gardening."}
    return [
        sp.Source([[system, *messages] for messages in source.data], source.label, source.name)
        for source in make_sources(2, 2, count=10, salt=salt, tokens=16)
    ]


def screen_hosted(url, out, **options):
    spec = f"anthropic/{HOSTED_RULES.model}"
    return sp.screen(
        spec, make_hosted_sources(), questions=make_questions(3), base_url=url, budget=5, out=out, **options
    )


def screen_local(out):
    return sp.screen(f"hf/{SMOLLM}", make_sources(count=10, tokens=16), questions=3, out=out)


def save_fixtures(output_directory):
    with serve(HOSTED_RULES) as server:
        hosted = screen_hosted(server.url, output_directory / "hosted")
        audit = sp.audit(hosted, max_calls=2000, budget=5)
        (hosted.folder / "audit.json").write_text(audit.model_dump_json())
    local = screen_local(output_directory / "hf")
    new_sources = make_sources(salt="new", count=2, tokens=16)
    probabilities = [row.probability for row in sp.score(local.detector, new_sources, out=local.folder).transcripts]
    (local.folder / "probabilities.json").write_text(json.dumps(probabilities))
    for run in (hosted, local):
        for name in ("report.html", "run.lock", ".gitignore"):
            (run.folder / name).unlink(missing_ok=True)


if __name__ == "__main__":
    save_fixtures(Path(sys.argv[1]))
