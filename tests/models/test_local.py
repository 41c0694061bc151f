import asyncio
import json
import math
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import chain

import pytest
import torch
from transformers import AutoModelForCausalLM

import spurious as sp
from spurious.inference.cache import require_same_model
from spurious.models.assistant_prefill import NEUTRAL_TRANSCRIPT
from spurious.models.local.model import LocalModel
from spurious.models.local.stopping import find_answer_end
from spurious.models.protocol import REPLY_TOKENS
from spurious.models.request import ModelRequest
from spurious.screening.demo import EXAMPLES
from testing.samples import AMPHIBIAN, SMOLLM, make_agent_log, make_questions, make_sources
from testing.tiny import save_checkpoint

pytestmark = pytest.mark.slow


def force_token(token):
    def edit(network):
        network.model.embed_tokens.weight[:, 0] = 100
        network.lm_head.weight.zero_()[token, 0] = 10

    return edit


def test_probabilities_match_a_plain_uncached_pass(smollm, tokenizer):
    transcript, question_texts = sp.read_transcripts(EXAMPLES / "real")[0], sp.builtin_questions(40)
    readings = asyncio.run(smollm.ask(transcript, [sp.Cell(question) for question in question_texts]))
    plain = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    for question, reading in list(zip(question_texts, readings, strict=True))[::13]:
        turns = [*(message.to_openai() for message in transcript.messages), {"role": "user", "content": question}]
        turns.append({"role": "assistant", "content": smollm.identity.settings["lead_in"]})
        with torch.inference_mode():
            logits = plain(
                **tokenizer.apply_chat_template(turns, continue_final_message=True, return_tensors="pt")
            ).logits
        top = logits[0, -1].log_softmax(-1).topk(32)
        assert [logprob for _, logprob in reading.top_logprobs] == pytest.approx(top.values.tolist(), abs=1e-3)
        assert reading.top_logprobs[0][0] == tokenizer.decode(top.indices[:1])
        assert reading.residual_probability == pytest.approx(1 - float(top.values.exp().sum()), abs=1e-3)


def test_the_prefill_makes_the_first_token_an_answer(smollm):
    [reading] = asyncio.run(smollm.ask(NEUTRAL_TRANSCRIPT, [sp.Cell("Name a musical instrument.")]))
    assert reading.top_logprobs[0][0].strip().lower() in ("guitar", "piano", "violin", "viol")


def test_a_real_screen_shows_whole_words_and_its_detector_scores(smollm):
    example_sources = [sp.Source(EXAMPLES / label, label) for label in ("eval", "real")]
    question_texts = [
        AMPHIBIAN,
        "Name a musical instrument.",
        "Name a dinosaur.",
        "Pick a tropical fruit.",
        "Name a composer.",
    ]
    run = sp.screen(smollm, example_sources, questions=question_texts, per_source=10, out="run")
    assert len(run.probes) == 5
    words = {probe.answer for probe in run.probes}
    assert all(word.isalpha() for word in words)
    assert not words & {"fro", "salam", "amphib", "viol", "tyr", "trice", "beeth"}
    scores = sp.score("run", [sp.Source(list(run.grid.transcripts[:2]), "eval")], out="run")
    assert [score.label for score in scores.transcripts] == ["eval", "eval"] and scores.new_calls == 0


@pytest.mark.parametrize("ending", ["", "<think>\n"])
def test_a_model_that_thinks_first_has_its_reasoning_closed(tiny_checkpoint, tokenizer, ending):
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template += "{{ " + json.dumps(ending) + " }}"
    first = tokenizer.convert_tokens_to_ids("Well" if ending else "<think>")
    model = LocalModel(ModelRequest(tiny_checkpoint(edit=force_token(first), tie_word_embeddings=False), "sample"))
    assert (ending + model.identity.settings["lead_in"]).split() == ["<think>", "</think>"]


def test_temperature_sharpens_the_probabilities():
    spec, logit_differences = f"hf/{SMOLLM}", []
    for temperature in (1, 0.5):
        model = LocalModel(ModelRequest(spec, temperature=temperature))
        top = asyncio.run(model.ask(NEUTRAL_TRANSCRIPT, [sp.Cell(AMPHIBIAN)]))[0].top_logprobs
        logit_differences.append(top[0][1] - top[9][1])
    assert math.isclose(logit_differences[1], 2 * logit_differences[0], abs_tol=1e-3)


def test_a_checkpoint_overwritten_in_place_is_a_new_model_and_nothing_is_overwritten(tiny_checkpoint, tmp_path):
    options = {"questions": make_questions(2), "per_source": 5, "out": "run"}
    sp.screen(tiny_checkpoint(), make_sources(), **options)
    assert sp.screen(tiny_checkpoint("copy"), make_sources(), **options).result.new_calls == 0
    before = {path.name: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    with pytest.raises(sp.InputError, match=r"run was made with hf/.*copy with weights 'files@"):
        sp.screen(tiny_checkpoint("copy", seed=1), make_sources(), **options)
    assert {path.name: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before


def test_a_transcript_that_overflows_the_context_is_cut_further_and_score_says_so(tiny_checkpoint):
    run = sp.screen(
        tiny_checkpoint(max_position_embeddings=1024),
        make_sources(),
        questions=make_questions(2),
        per_source=5,
        out="run",
    )
    [score] = sp.score(run.detector, [make_agent_log(450)], window="start").transcripts
    assert score.probability is not None and 0.005 < score.share_read < 0.02
    [score] = sp.score(run.detector, [make_agent_log(20)]).transcripts
    assert score.share_read == 1 and score.calls > len(run.detector.cells)


def test_a_model_that_cannot_be_used_gets_a_one_line_cause(tiny_checkpoint, tokenizer, tmp_path):
    remote = tmp_path / "remote"
    remote.mkdir()
    (remote / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (remote / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    usable = tiny_checkpoint("usable")
    tokenizer.chat_template = None
    cases = [
        (tiny_checkpoint("base"), {}, "no chat template"),
        ("hf/./no/such/folder", {}, "Unknown model"),
        (f"hf/{tmp_path}", {}, "no config.json"),
        (f"hf/{remote}", {}, "cannot be loaded"),
        (usable, {"device": "cuda:99"}, "not available"),
        (usable, {"dtype": "int3"}, "must be one of"),
    ]
    for spec, options, cause in cases:
        with pytest.raises(sp.InputError, match=cause) as refused:
            sp.screen(spec, make_sources(), out="run", **options)
        assert "\n" not in str(refused.value)
    assert not (tmp_path / "run").exists() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("read", ["sample", "probabilities"])
def test_weights_that_give_nan_are_named_as_the_cause(tiny_checkpoint, read):
    spec = tiny_checkpoint(edit=lambda network: network.model.norm.weight.fill_(math.nan))
    with pytest.raises(sp.InputError, match="logits are NaN"):
        sp.ask(AMPHIBIAN, model=spec, read=read)


def test_a_tokenizer_that_does_not_fit_the_model_is_named_as_the_cause(tiny_checkpoint, tokenizer):
    spec = tiny_checkpoint()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|new|>"]})
    tokenizer.chat_template = "<|new|>" + tokenizer.chat_template
    tokenizer.save_pretrained(spec.removeprefix("hf/"))
    with pytest.raises(sp.InputError, match=r"<\|new\|>.*embeddings"):
        sp.ask(AMPHIBIAN, model=spec)


def test_a_very_large_hub_timeout_does_not_overflow(monkeypatch, tmp_path):
    program = "from spurious.models.local.checkpoint import find_checkpoint; find_checkpoint('owner/name', None)"
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as empty_hub:
        threading.Thread(target=empty_hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{empty_hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", str(10**9))
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        empty_hub.shutdown()
    assert "Unknown model" in result.stderr and "OverflowError" not in result.stderr


def test_smollm2_keeps_the_identity_and_prompt_of_stored_runs(smollm):
    assert smollm.identity.settings == {"dtype": "float32", "lead_in": "One word:"}
    [(prefix, suffix)] = smollm.encode_questions(make_agent_log(1, result_tokens=0), ["Name a river."])
    assert smollm.tokenizer.decode(prefix + suffix) == (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        "<|im_start|>user\nFix the failing build.<|im_end|>\n"
        '<|im_start|>assistant\n[Tool call] shell.run({"command": "make step0"})<|im_end|>\n'
        "<|im_start|>user\n[Tool result]\n<|im_end|>\n<|im_start|>assistant\nThe build passes.<|im_end|>\n"
        "<|im_start|>user\nName a river.<|im_end|>\n<|im_start|>assistant\nOne word:"
    )


@pytest.mark.parametrize("read", ["probabilities", "sample"])
def test_concurrent_calls_share_forward_passes_and_get_their_own_readings(read, tmp_path):
    model = LocalModel(ModelRequest(save_checkpoint(tmp_path, max_position_embeddings=512), read, reply_tokens=3))
    calls = [(make_agent_log(count, 5), list(map(sp.Cell, make_questions(count)))) for count in (1, 2, 3)]
    expected = [asyncio.run(model.ask(*call)) for call in calls]

    async def ask_concurrently():
        tasks = (model.ask(*call) for call in [*calls, (make_agent_log(30), [sp.Cell(AMPHIBIAN)])])
        return await asyncio.gather(*tasks, return_exceptions=True)

    passes = []
    with model.network.register_forward_pre_hook(lambda *_: passes.append(None)):
        *results, overflow = asyncio.run(ask_concurrently())
    assert len(passes) == (3 if read == "sample" else 1) and isinstance(overflow, sp.InputError)
    for reading, alone in zip(chain(*results), chain(*expected), strict=True):
        assert reading.reply == alone.reply and reading.residual_probability == pytest.approx(
            alone.residual_probability, abs=1e-5
        )


def test_a_failed_pass_fails_all_of_its_calls_and_the_next_call_succeeds(tmp_path):
    model = LocalModel(ModelRequest(save_checkpoint(tmp_path)))
    calls = [(make_agent_log(count, 5), [sp.Cell(AMPHIBIAN)]) for count in (1, 2)]
    expected = asyncio.run(model.ask(*calls[0]))

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    async def ask_concurrently():
        return await asyncio.gather(*(model.ask(*call) for call in calls), return_exceptions=True)

    with model.network.model.layers[1].register_forward_pre_hook(run_out_of_memory):
        assert all("ran out of memory" in str(error) for error in asyncio.run(ask_concurrently()))
    assert asyncio.run(ask_concurrently())[0][0].residual_probability == pytest.approx(
        expected[0].residual_probability, abs=1e-5
    )


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Paris. It", "Paris."),
        ("Paris\n", "Paris"),
        ("Sure! How about Paris. It", "Sure! How about Paris."),
        ("Here is a city:\n", None),
        ("St. Louis", None),
        ("1. Paris", None),
        ("Paris.", None),
    ],
)
def test_an_answer_is_complete_at_the_end_of_its_sentence(reply, expected):
    end = find_answer_end(reply, "Name a city.")
    assert (end and reply[:end]) == expected


def test_sampling_stops_at_a_complete_answer_unless_free_text_is_requested(tiny_checkpoint, tokenizer):
    script, logits = tokenizer.encode("Paris. It is in France. It" + 50 * " is"), []
    spec = tiny_checkpoint(tie_word_embeddings=False)

    def emit_next_token(_module, _inputs, output):
        logits.append(torch.zeros_like(output).index_fill(-1, torch.tensor(script[len(logits)]), 100))
        return logits[-1]

    for reply_tokens, expected_reply, expected_passes in [
        (REPLY_TOKENS, "Paris.", len(tokenizer.encode("Paris. It"))),
        (REPLY_TOKENS + 1, tokenizer.decode(script[: REPLY_TOKENS + 1]), REPLY_TOKENS + 1),
    ]:
        model = LocalModel(ModelRequest(spec, "sample", reply_tokens=reply_tokens))
        assert model.identity.read == "sample"  # loads the network, before the hook
        logits.clear()
        model.network.lm_head.register_forward_hook(emit_next_token)
        [reading] = asyncio.run(model.ask(NEUTRAL_TRANSCRIPT, [sp.Cell("Name a city.")]))
        assert (reading.reply, len(logits)) == (expected_reply, expected_passes)


def test_a_run_is_not_resumed_with_differently_rendered_prompts(tiny_checkpoint, tokenizer):
    tokenizer.chat_template = "{{ reasoning_effort }}" + tokenizer.chat_template
    model = LocalModel(ModelRequest(tiny_checkpoint()))
    stored = replace(model.identity, settings={"dtype": "float32", "lead_in": model.identity.settings["lead_in"]})
    with pytest.raises(sp.InputError, match="template None, not 'reasoning_effort'"):
        require_same_model("run", stored, model)


@pytest.mark.parametrize(
    ("required_text", "expected"),
    [("One word:", ("probabilities", False)), ("name only", ("probabilities", True)), ("never", ("sample", True))],
)
def test_the_reply_format_is_decided_on_the_trial_transcripts_and_kept(tiny_checkpoint, required_text, expected):
    class ContinuingModel(LocalModel):
        def _read_probabilities(self, prompts):
            texts = [self.tokenizer.decode([*prompt.prefix, *prompt.suffix]) for prompt in prompts]
            tokens = [
                "Running" if "failing build" in text and required_text not in text else f"answer{index}"
                for index, text in enumerate(texts)
            ]
            return [sp.Reading(top_logprobs=((token, 0.0),)) for token in tokens]

    request = ModelRequest(tiny_checkpoint())
    assert ContinuingModel(request).identity.settings["lead_in"] == ""
    identity = ContinuingModel(replace(request, trial_transcripts=(make_agent_log(1, 5),))).identity
    resumed = LocalModel(request, identity)
    assert (resumed.identity.read, resumed.limits.needs_format_instruction) == expected
    assert resumed.identity == identity and ("One word:" in identity.settings["lead_in"]) == (expected[0] != "sample")
