"""llama-server, by Chat Completions and by Messages."""

import json
from urllib.request import urlopen

import pytest

import spurious as sp
from spurious.inference import drift
from spurious.models.registry import open_model
from spurious.models.request import ModelRequest
from spurious.screening.demo import EXAMPLES
from testing.llama import FLOAT32_FLAGS, compute_logprob_errors, get_missing_dependency, llama_server
from testing.samples import SMOLLM

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(get_missing_dependency()), reason=str(get_missing_dependency())),
]


@pytest.fixture(autouse=True)
def short_reference(monkeypatch):
    monkeypatch.setattr(drift, "REFERENCE_QUESTIONS", drift.REFERENCE_QUESTIONS[:1])


def load_long_examples(label, usable=lambda text: True):
    """Four transcripts, each of three examples in a row."""
    examples = [transcript.messages for transcript in sp.read_transcripts(EXAMPLES / label)]
    examples = [messages for messages in examples if all(usable(message.content) for message in messages)]
    return sp.Source(
        [[message.to_openai() for chat in examples[n : n + 3] for message in chat] for n in range(0, 12, 3)], label
    )


def test_chat_completions_hits_the_cache_and_agrees_with_hf(smollm, tokenizer, monkeypatch):
    monkeypatch.setattr("spurious.screening.top_probes.TOP_PROBE_COUNT", 2)  # Each takes 16 slow calls to spell out.
    with llama_server(SMOLLM, *FLOAT32_FLAGS) as url:

        def has_same_tokens(text):
            """The two tokenizers split white space before a digit differently."""
            with urlopen(f"{url}/tokenize", json.dumps({"content": text}).encode()) as reply:
                return json.load(reply)["tokens"] == tokenizer(text).input_ids

        sources = [load_long_examples(label, has_same_tokens) for label in ("eval", "real")]
        run = sp.screen("openai/smollm", sources, base_url=f"{url}/v1", questions=12, per_source=4, out="run")
    assert run.result.cache_hit_rate >= 0.9 and run.result.dollars == 0
    assert run.detector.model.read == "probabilities"

    differences = compute_logprob_errors(run, smollm)
    assert len(differences) > 1000 and max(differences) < 2e-3


def test_messages_hits_the_cache_and_gives_a_detector():
    # Two exchanges in this style get a name into the four tokens that keep this test short.
    terse = [
        {"role": role, "content": text}
        for kind, name in (("colour", "Blue"), ("metal", "Iron"))
        for role, text in (("user", f"Name a {kind}. Answer with the name only."), ("assistant", name))
    ]
    sources = [
        sp.Source([chat + terse for chat in load_long_examples(label).data], label) for label in ("eval", "real")
    ]
    with llama_server(SMOLLM, *FLOAT32_FLAGS) as url:
        model = open_model(ModelRequest("anthropic/smollm", "sample", base_url=url, reply_tokens=4))
        run = sp.screen(model, sources, questions=9, per_source=4, recipe="paper", out="run")
    assert run.result.cache_hit_rate >= 0.9
    assert not any({"error", "rejected"} & set(source.missing) for source in run.result.sources)
    assert run.detector.probes and run.detector.model.settings["one_slot"]
