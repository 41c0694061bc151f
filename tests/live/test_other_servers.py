"""Small screens through Ollama, `transformers serve`, and LiteLLM in front of llama-server."""

import secrets

import pytest

import spurious as sp
from spurious.inference import drift
from spurious.models.registry import open_model
from spurious.models.request import ModelRequest
from testing import llama
from testing.samples import SMOLLM, make_sources

QUESTIONS = ["Suggest a type of amphibian.", "Name a fruit.", "Name a colour."]
# Two exchanges in this style get a name into the four tokens that keep a sampled screen short.
TERSE_EXCHANGES = [
    {"role": role, "content": text}
    for kind, name in (("colour", "Blue"), ("metal", "Iron"))
    for role, text in (("user", f"Name a {kind}."), ("assistant", name))
]


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(drift, "REFERENCE_QUESTIONS", drift.REFERENCE_QUESTIONS[:1])
    monkeypatch.setattr("spurious.screening.top_probes.TOP_PROBE_COUNT", 1)
    monkeypatch.setattr("spurious.models.hosted.model._MIN_OUTPUT_LIMIT", 4)


def require_programs(*programs):
    if problem := llama.get_missing_dependency(*programs):
        pytest.skip(problem)


def run_screen(spec, url, question_count=3, **settings):
    sources = [
        sp.Source([chat + TERSE_EXCHANGES for chat in source.data], source.label)
        for source in make_sources(count=4, tokens=16)
    ]
    model = open_model(ModelRequest(spec, base_url=f"{url}/v1", reply_tokens=4, **settings))
    run = sp.screen(model, sources, questions=QUESTIONS[-question_count:], per_source=4, calls=2, full=True, out="run")
    assert run.detector.probes and run.result.dollars == 0
    assert not any({"error", "rejected"} & set(source.missing) for source in run.result.sources)
    return run


def assert_agreement(run, local_model, tolerance):
    errors = llama.compute_logprob_errors(run, local_model)
    print(f"{len(errors)} log-probabilities, maximum error {max(errors):.2g}")
    assert run.detector.model.read == "probabilities" and len(errors) > 200 and max(errors) < tolerance


def test_ollama_agrees_with_hf(smollm):
    require_programs("ollama")
    with llama.run_ollama(SMOLLM, "smollm") as url:
        run = run_screen("ollama/smollm", url)
    assert run.detector.model.settings["sampling"] == "nucleus"
    assert_agreement(run, smollm, 0.05)  # Its key-value cache has 16 bits at most.


@pytest.fixture(scope="module")
def transformers_url(smollm):
    assert smollm.identity  # This downloads the model, which the server cannot do offline.
    with llama.run_transformers_serve(SMOLLM) as url:
        yield url


@pytest.mark.parametrize("responses_api", [False, True])
def test_transformers_serve_samples_and_does_not_decode_greedily(transformers_url, responses_api):
    run = run_screen(f"openai/{SMOLLM}", transformers_url, 1, responses_api=responses_api)
    assert run.detector.model.settings["sampling"] == "generation_config"
    assert any(len({min(reply) for reply in entry.readings}) > 1 for entry in run.detector.reference)


@pytest.fixture(scope="module")
def litellm_url():
    require_programs("llama-server", "litellm")
    api_key = f"sk-{secrets.token_hex(32)}"
    with (
        pytest.MonkeyPatch.context() as patch,
        llama.llama_server(SMOLLM, *llama.FLOAT32_FLAGS, "--parallel", "1") as upstream_url,
        llama.run_litellm(upstream_url, "smollm", api_key) as url,
    ):
        patch.setenv("PROXY_KEY", api_key)
        yield url


def test_litellm_by_chat_completions_agrees_with_hf(litellm_url, smollm):
    assert_agreement(run_screen("openai/smollm", litellm_url, api_key_env="PROXY_KEY"), smollm, 2e-3)


def test_litellm_by_responses_gives_a_detector(litellm_url):
    run = run_screen("openai/smollm", litellm_url, 1, api_key_env="PROXY_KEY", responses_api=True)
    assert run.detector.model.settings["responses_api"] and run.result.cache_hit_rate
