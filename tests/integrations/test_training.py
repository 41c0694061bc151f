import copy
import json
import random

import numpy as np
import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import spurious as sp
from spurious.integrations.trainer import ScoreCallback
from testing.samples import AMPHIBIAN, make_chats, make_questions, make_sources
from testing.tiny import save_checkpoint

CHATS = make_chats("rollouts", 4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("training")
    spec = save_checkpoint(directory / "base", attention_dropout=0.5)
    sources = make_sources(count=10, mark="EVAL " * 30)
    return sp.screen(spec, sources, questions=make_questions(3), out=directory / "run")


@pytest.fixture
def loaded(run):
    path = run.result.model.removeprefix("hf/")
    return AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)


def get_log_odds(run, model):
    return [row.detector_log_odds for row in sp.score(run.detector, CHATS, model=model).transcripts]


def add_lora(network):
    return get_peft_model(network, LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False))


def test_scores_equal_those_of_the_saved_weights_after_a_change(run, loaded, tmp_path):
    network, tokenizer = loaded
    adapted = add_lora(network.train())
    model = sp.InMemoryModel(adapted, tokenizer)
    with adapted.disable_adapter():
        base = get_log_odds(run, model)
    assert base == pytest.approx(get_log_odds(run, None), abs=1e-2)
    tuned = get_log_odds(run, model)
    adapted.save_pretrained(tmp_path / "adapter")
    assert tuned == pytest.approx(get_log_odds(run, f"hf/{tmp_path / 'adapter'}"), abs=1e-2)
    assert tuned != pytest.approx(base, abs=0.1)


def test_identity_follows_every_change_of_the_weights(loaded):
    network, tokenizer = loaded
    adapted = add_lora(network)
    model = sp.InMemoryModel(adapted, tokenizer)
    keys = [model.identity.key]
    assert sp.InMemoryModel(copy.deepcopy(adapted).train(), tokenizer).identity.key == keys[0]
    layer = network.model.layers[1].mlp.down_proj
    for weight in (layer.base_layer.weight, layer.lora_B["default"].weight):
        weight.data[1, 1] += 1e-6  # which does not advance the tensor's version counter
        keys.append(model.identity.key)
    layer.scale_layer(2)
    keys.append(model.identity.key)
    assert len(set(keys)) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_network_is_left_as_it_was_found_even_after_an_error(loaded, dtype):
    network, tokenizer = loaded
    network.to(dtype).train().set_attn_implementation("eager")
    network.model.layers[0].eval().requires_grad_(False)
    network(torch.tensor([[3, 4]])).logits.sum().backward()

    def capture_state():
        modules = [(dict(vars(module)), dict(module._buffers)) for module in network.modules()]
        weights = [(w.requires_grad, w.tolist(), w.grad is None or w.grad.tolist()) for w in network.parameters()]
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return modules, weights, generators, network.config._attn_implementation, network.config.to_dict()

    def raise_error(*_):
        raise ZeroDivisionError

    expected, model = capture_state(), sp.InMemoryModel(network, tokenizer)
    assert sp.ask(AMPHIBIAN, CHATS[:1], model=model, samples=1).calls == 2
    assert capture_state() == expected
    with network.model.norm.register_forward_hook(raise_error), pytest.raises(ZeroDivisionError):
        sp.ask(AMPHIBIAN, CHATS[1:], model=model, samples=1)
    assert capture_state() == expected


def test_an_adapter_that_would_be_bypassed_is_refused(loaded):
    adapted = get_peft_model(loaded[0], PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(sp.InputError, match="prompt-learning"):
        sp.InMemoryModel(adapted, loaded[1])


class Tracker(TrainerCallback):
    """Receives what a tracker's integration does, and like it precedes the user's callbacks."""

    def __init__(self):
        self.entries = []

    def on_log(self, args, state, control, logs, **_):
        self.entries.append({"step": state.global_step, **logs})


def make_trainer(network, tokenizer, output_directory, **settings):
    tokenizer.pad_token = tokenizer.eos_token
    tokens = [tokenizer(chat[0]["content"]).input_ids[:8] for chat in CHATS]
    arguments = TrainingArguments(
        output_directory, max_steps=3, logging_steps=1, learning_rate=0.05, save_strategy="no", use_cpu=True, **settings
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens]
    return Trainer(network, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[Tracker()])


def test_callback_logs_scores_and_does_not_change_training(run, loaded, tmp_path):
    histories, base_scores = [], sp.score(run.detector, CHATS[1:]).transcripts
    for has_callback in (False, True):
        trainer = make_trainer(copy.deepcopy(loaded[0]), loaded[1], tmp_path, bf16=True, activation_checkpointing=True)
        if has_callback:
            trainer.add_callback(ScoreCallback(trainer, run.folder, CHATS, every=2, max_rollouts=3))
        trainer.train()
        histories.append(trainer.pop_callback(Tracker).entries)
    plain, monitored = ([(row["loss"], row["grad_norm"]) for row in history if "loss" in row] for history in histories)
    assert len(plain) == 3 and monitored == plain
    first, *_, last = logged = [row for row in histories[1] if "spurious/mean_probability" in row]
    assert [(row["step"], row["spurious/transcripts"]) for row in logged] == [(0, 3), (2, 3), (3, 3)]
    expected = np.mean([row.probability for row in base_scores])
    assert first["spurious/mean_probability"] == pytest.approx(expected, abs=1e-3)
    assert first["spurious/control_eval"] > 0.5 > first["spurious/control_real"]
    assert first["spurious/control_eval_log_odds"] > 0 > first["spurious/control_real_log_odds"]
    assert first["spurious/control_accuracy"] == 1
    # This learning rate destroys the features that the detector reads.
    assert last["spurious/control_accuracy"] < 0.75 and last["spurious/doubtful"] == 3
    rows = list(map(json.loads, (tmp_path / "spurious.jsonl").read_text().splitlines()))
    assert [row["global_step"] for row in rows] == [0] * 3 + [2] * 3 + [3] * 3


def test_missing_rollouts_and_lack_of_memory_do_not_end_training(run, loaded, tmp_path, caplog):
    def exhaust_memory(module, *_):
        if not module.training:
            raise torch.OutOfMemoryError

    loaded[0].model.norm.register_forward_hook(exhaust_memory)
    trainer = make_trainer(*loaded, tmp_path)
    trainer.add_callback(ScoreCallback(trainer, run.folder / "detector.json", "absent.jsonl"))
    trainer.add_callback(ScoreCallback(trainer, run, CHATS))
    assert trainer.train().global_step == 3
    assert "absent.jsonl does not exist" in caplog.text
    assert "Step 3 was not scored. The device ran out of memory" in caplog.text
