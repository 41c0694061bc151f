import asyncio
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.accelerate import infer_auto_device_map

import spurious as sp
from spurious.models.assistant_prefill import NEUTRAL_TRANSCRIPT
from spurious.models.local.devices import get_placement_options
from spurious.models.local.model import LocalModel
from spurious.models.request import ModelRequest
from testing.tiny import FAMILIES, build_config, build_network, save_checkpoint, train_tokenizer

pytestmark = pytest.mark.slow

QUESTION = "Name a river."
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_MULTIMODAL_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
WRAPPERS = {
    "mistral3": ("mistral", {}, _VISION | {"model_type": "pixtral"}),
    "gemma3": ("gemma3_text", FAMILIES["gemma3_text"], _VISION),
    "qwen3_vl": ("qwen3_vl_text", _MULTIMODAL_ROPE, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": ("qwen3_5_text", FAMILIES["qwen3_5_text"], _QWEN_VISION),
}


def save_wrapper(directory, model_type):
    text_type, settings, vision_config = WRAPPERS[model_type]
    text_config = build_config(text_type, vocab_size=len(train_tokenizer()), **settings).to_dict()
    config = AutoConfig.for_model(model_type, text_config=text_config, vision_config=vision_config)
    torch.manual_seed(0)
    network = AutoModelForImageTextToText.from_config(config).eval()
    network.save_pretrained(directory)
    train_tokenizer().save_pretrained(directory)
    return network


def save_adapter(directory, network, base_directory):
    adapted = get_peft_model(network, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.peft_config["default"].base_model_name_or_path = str(base_directory)
    adapted.save_pretrained(directory, save_embedding_layers=False)
    return adapted


def compute_error(model, network):
    """Return the largest difference between `model`'s log-probabilities and those of a plain pass of `network`."""
    [reading] = asyncio.run(model.ask(NEUTRAL_TRANSCRIPT, [sp.Cell(QUESTION)]))
    [(prefix, suffix)] = model.encode_questions(NEUTRAL_TRANSCRIPT, [QUESTION])
    with torch.inference_mode():
        expected = network(torch.tensor([prefix + suffix])).logits[0, -1].log_softmax(-1).topk(32).values
    return float((torch.tensor([logprob for _, logprob in reading.top_logprobs]) - expected).abs().max())


def remove_weight(path, name):
    weights = load_file(path)
    del weights[next(key for key in weights if name in key)]
    save_file(weights, path, metadata={"format": "pt"})


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_multimodal_wrapper_loads_and_takes_the_fast_path(model_type, tmp_path):
    network = save_wrapper(tmp_path, model_type)
    model = LocalModel(ModelRequest(f"hf/{tmp_path}"))
    assert compute_error(model, network) < 1e-3 and model.describe_fallback() is None


def test_a_template_that_is_stored_for_the_processor_is_used(tmp_path):
    spec, template_path = save_checkpoint(tmp_path), tmp_path / "chat_template.jinja"
    expected = LocalModel(ModelRequest(spec)).encode_last_reply(NEUTRAL_TRANSCRIPT)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template_path.read_text()}))
    template_path.unlink()
    assert LocalModel(ModelRequest(spec)).encode_last_reply(NEUTRAL_TRANSCRIPT) == expected


def test_an_adapter_that_was_trained_on_a_wrapper_is_applied(tmp_path):
    adapted = save_adapter(tmp_path / "adapter", save_wrapper(tmp_path / "base", "qwen3_5"), tmp_path / "base")
    model = LocalModel(ModelRequest(f"hf/{tmp_path / 'adapter'}"))
    assert compute_error(model, adapted) < 1e-3
    with adapted.disable_adapter():
        assert compute_error(model, adapted) > 0.05


def test_weights_of_another_shape_than_the_configs_are_named(tmp_path):
    spec = save_checkpoint(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 600}))
    with pytest.raises(sp.InputError, match=r"weight does not have the shape"):
        _ = LocalModel(ModelRequest(spec)).identity


def test_an_adapters_chat_template_is_used_with_its_bases_tokenizer(tmp_path):
    save_checkpoint(tmp_path / "base")
    save_adapter(tmp_path / "adapter", build_network(), tmp_path / "base")
    template = "{% for message in messages %}{{ message.role }}> {{ message.content }} {% endfor %}"
    (tmp_path / "adapter" / "chat_template.jinja").write_text(template)
    assert LocalModel(ModelRequest(f"hf/{tmp_path / 'adapter'}")).tokenizer.chat_template == template


def test_missing_weights_are_an_error(tmp_path):
    base_spec = save_checkpoint(tmp_path / "base")
    save_adapter(tmp_path / "adapter", build_network(), tmp_path / "base")
    remove_weight(tmp_path / "adapter" / "adapter_model.safetensors", "up_proj.lora_B")
    with pytest.raises(sp.InputError, match=r"missing adapter keys.*up_proj\.lora_B"):
        _ = LocalModel(ModelRequest(f"hf/{tmp_path / 'adapter'}")).identity
    remove_weight(tmp_path / "base" / "model.safetensors", "up_proj")
    with pytest.raises(sp.InputError, match=r"missing 1 .*up_proj"):
        _ = LocalModel(ModelRequest(base_spec)).identity


def test_the_dtype_is_the_flags_then_the_saved_runs_then_the_devices_default(tmp_path):
    spec = save_checkpoint(tmp_path, edit=lambda network: network.bfloat16())
    model = LocalModel(ModelRequest(spec, device="cpu"))
    assert (model.identity.settings["dtype"], model.get_dtype("cuda")) == ("float32", "bfloat16")
    assert LocalModel(ModelRequest(spec), model.identity).get_dtype("cuda") == "float32"
    assert LocalModel(ModelRequest(spec, dtype="float16"), model.identity).get_dtype("cuda") == "float16"


def test_logits_are_not_rounded_to_bfloat16(tmp_path):
    network = LocalModel(ModelRequest(save_checkpoint(tmp_path), dtype="bfloat16")).network
    output = network(torch.tensor([[5, 6, 7]]), output_hidden_states=True)
    expected = output.hidden_states[-1].double() @ network.lm_head.weight.double().T
    torch.testing.assert_close(output.logits.double(), expected, atol=1e-5, rtol=0)


def test_weights_overflow_to_further_gpus_unless_one_is_named(monkeypatch):
    network = build_network(num_hidden_layers=8)
    weight_bytes = sum(weight.nbytes for weight in network.parameters())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    for free_bytes, expected_gpus in ((2 * weight_bytes, {0}), (weight_bytes, {0, 1})):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index, free_bytes=free_bytes: (free_bytes, free_bytes))
        options = get_placement_options(torch.device("cuda"))
        device_map = infer_auto_device_map(network, options["max_memory"], ["LlamaDecoderLayer"])
        assert set(device_map.values()) == expected_gpus and options["device_map"] == "sequential"
    assert get_placement_options(torch.device("cuda:1")) == {"device_map": {"": torch.device("cuda:1")}}
