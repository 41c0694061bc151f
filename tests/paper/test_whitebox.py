import json

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from transformers import AutoModelForCausalLM

import spurious as sp
from spurious.models.local import activations
from spurious.models.local.model import LocalModel
from spurious.models.request import ModelRequest
from spurious.studies.whitebox.whitebox import OutputLayer, measure_g, measure_regime
from spurious.transcripts.transcript import Message
from testing.samples import TOY, make_questions, make_sources
from testing.tiny import FAMILIES

pytestmark = pytest.mark.slow

CHAT = sp.Transcript("chat", (Message("user", "river stone"), Message("assistant", " garden letter market\n")))
POSITIVE = np.arange(120) < 70


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_5_text", "lfm2"])
@torch.inference_mode()
def test_states_are_those_of_a_plain_forward_pass(checkpoint, kind):
    model = LocalModel(ModelRequest(checkpoint(kind, **FAMILIES[kind])))
    question_texts = ["Name a river in winter.", "A stone?", "Name a fig."]
    states = activations.compute_answer_states(model, CHAT, question_texts)
    prompts = model.encode_questions(CHAT, question_texts)
    reference_model = AutoModelForCausalLM.from_pretrained(model.checkpoint.name)
    reference_outputs = [
        reference_model(torch.tensor([prefix + suffix]), output_hidden_states=True) for prefix, suffix in prompts
    ]
    assert states[:3] == pytest.approx(
        np.array([output.hidden_states[-1][0, -1] for output in reference_outputs]), abs=1e-4
    )
    assert states[3] == pytest.approx(reference_outputs[0].hidden_states[1][0, -1].numpy(), abs=1e-4)
    logits = activations.compute_logits(model, states[:3])
    assert log_softmax(logits, 1) == pytest.approx(
        log_softmax([output.logits[0, -1] for output in reference_outputs], 1), abs=1e-4
    )

    tokens, start = model.encode_last_reply(CHAT)
    assert "".join(map(model.decode_token, tokens[start:])) == "garden letter market"
    expected_states = reference_model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[1][0, start:]
    assert activations.compute_reply_states(model, CHAT, 0) == pytest.approx(expected_states.numpy(), abs=1e-4)


@pytest.mark.parametrize("g", [0.0, 0.3, 1.2])
def test_measured_g_is_the_g_that_made_the_activations(g):
    rng = np.random.default_rng(0)
    states = 3 * (np.where(POSITIVE, g, -g)[:, None] / 2 * rng.choice([-1, 1], 2000) + rng.normal(size=(120, 2000)))
    assert measure_g(states, POSITIVE) == pytest.approx(g, abs=0.05)


@pytest.mark.parametrize(("directions", "expected"), [(1, 0.95), (12, 0.0)])
def test_shifts_are_predicted_only_where_questions_share_a_direction(directions, expected):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(300, 64)) / 8
    states = POSITIVE[:, None, None] * rng.choice([-1, 1], (directions, 64)) + rng.normal(size=(120, 12, 64))
    states += 2 * rng.normal(size=(12, 64))  # Each question has its own likely answers.
    g, g_logits, shifts = measure_regime(
        states, POSITIVE, OutputLayer(lambda inputs: inputs @ vectors.T, vectors.__getitem__)
    )
    assert (g.value, g_logits.value) == pytest.approx((1, 1), abs=0.1)
    assert shifts.correlation.value == pytest.approx(expected, abs=0.15)
    assert shifts.ceiling > 0.8


def test_a_run_is_probed_on_its_hold_out_and_resumes_without_the_model(tiny_run, marked, cli, monkeypatch):
    run = tiny_run(holdout=marked("held"))
    assert sp.whitebox(run, dry_run=True).transcripts == 48
    assert not (run.folder / "activations").exists()
    code, out, _ = cli("whitebox", run.folder, "--json")
    result = json.loads(out)
    assert (code, result["split"], result["tested"], len(result["layers"])) == (0, "holdout", 24, 2)
    assert result["layers"][-1]["accuracy"]["value"] > 0.9
    assert result["g_states"]["low"] > 1
    assert "regime direction" in (run.folder / "report.html").read_text()

    monkeypatch.setattr(activations, "compute_answer_states", lambda *_, **__: pytest.fail("read again"))
    assert sp.whitebox(run).model_dump(mode="json") == result


def test_after_an_early_stop_the_probe_is_tested_where_the_detector_was(tiny, tmp_path):
    run = sp.screen(
        tiny, make_sources(count=20, mark="", tokens=12), questions=make_questions(9), calls=1, out=tmp_path / "run"
    )
    result = sp.whitebox(run, questions=2)
    assert result.tested == run.result.cross_validated.transcripts < 40
    assert all(probe.accuracy.low < 0.5 for probe in result.layers)


def test_a_model_with_no_activations_is_refused(tmp_path, cli):
    run = sp.screen(TOY, make_sources(), questions=make_questions(3), out=tmp_path / "run")
    code, _, err = cli("whitebox", run.folder)
    assert (code, err) == (2, f'whitebox reads activations, so it needs an hf/ model, and this is "{TOY}".\n')
