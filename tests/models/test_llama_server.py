"""One small screen of a real server. `make test-live` runs the others, in tests/live."""

import pytest

import spurious as sp
from spurious.inference import drift
from testing.llama import FLOAT32_FLAGS, compute_logprob_errors, get_missing_dependency, llama_server
from testing.samples import SMOLLM, make_questions, make_sources

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(get_missing_dependency()), reason=str(get_missing_dependency())),
]


def test_chat_completions_hits_the_cache_and_agrees_with_hf(smollm, monkeypatch):
    monkeypatch.setattr(drift, "REFERENCE_QUESTIONS", drift.REFERENCE_QUESTIONS[:1])
    monkeypatch.setattr("spurious.screening.top_probes.TOP_PROBE_COUNT", 1)  # Each takes 16 slow calls to spell out.
    sources, questions = make_sources(count=4, tokens=40), make_questions(3)
    with llama_server(SMOLLM, *FLOAT32_FLAGS) as url:
        run = sp.screen("openai/smollm", sources, base_url=f"{url}/v1", questions=questions, per_source=4, out="run")
    assert run.result.cache_hit_rate >= 0.5 and run.result.dollars == 0
    errors = compute_logprob_errors(run, smollm)
    assert len(errors) > 200 and max(errors) < 2e-3
