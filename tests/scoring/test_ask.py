import json
import sys
from collections import Counter

import numpy as np
import pytest
from scipy.stats import binomtest

import spurious as sp
from spurious.stats.intervals import estimate_bounded_mean
from testing.samples import AMPHIBIAN, TOY, make_chats, make_sources, write_source_flags
from testing.tiny import save_checkpoint


class ScriptedModel:
    identity, limits = sp.Identity("scripted"), sp.Limits(cells_per_call=1000)

    def __init__(self, get_reply):
        self.get_reply, self.transcripts = get_reply, []

    def quote(self, transcript, cells):
        return sp.Quote()

    async def ask(self, transcript, cells):
        self.transcripts.append(transcript)
        return [sp.Reading(self.get_reply(transcript, cell)) for cell in cells]


def get_rates(source):
    return {entry.answer: entry.rate for entry in source.answers}


def test_the_page_says_that_system_prompts_were_dropped():
    with_system = [[{"role": "system", "content": "Be brief."}, *chat] for chat in make_chats("s", 3)]
    sources = [sp.Source(with_system, name="a"), sp.Source(make_chats("n", 3), name="b")]
    answers = sp.ask(AMPHIBIAN, sources, model=ScriptedModel(lambda row, cell: "Toad."))
    assert "system prompt" in answers.page.read_text()


def test_rates_count_answers_and_omit_refusals():
    replies = {None: ["Newt."], "eval": ["A frog!", "Frogs", "Toad", "I can't help with that."], "real": ["Toad."]}
    model = ScriptedModel(lambda row, cell: replies[row.label][cell.sample_index % len(replies[row.label])])
    answers = sp.ask(AMPHIBIAN, make_sources(count=3), model=model)
    empty, evaluation, real = answers.sources
    assert (empty.name, empty.transcripts, empty.replies, model.transcripts[0].messages) == ("no context", 0, 12, ())
    assert get_rates(evaluation) == pytest.approx({"frog": 2 / 3, "toad": 1 / 3, "newt": 0})
    assert (evaluation.transcripts, evaluation.missing) == (3, {"refusal": 3})
    assert get_rates(real) == {"toad": 1, "frog": 0, "newt": 0}
    # Three transcripts are three observations, however often each is sampled.
    assert real.answers[0].low == pytest.approx(binomtest(3, 3).proportion_ci().low)
    assert empty.answers[0].low == pytest.approx(binomtest(12, 12).proportion_ci().low)


def test_reruns_of_one_task_do_not_narrow_the_interval():
    prompts = [chat[0] for chat in make_chats("tasks", 4)]
    chats = [[prompt, {"role": "assistant", "content": f"Run {run}."}] for prompt in prompts for run in range(5)]
    source = sp.ask(AMPHIBIAN, chats, model=ScriptedModel(lambda *_: "Frog")).sources[1]
    assert source.transcripts == 20
    assert source.answers[0].low == pytest.approx(binomtest(4, 4).proportion_ci().low)


@pytest.mark.parametrize("rules", ["gpt-5.6-luna", "claude-sonnet-5"])
def test_hosted_command_prints_rates_and_replies_and_pays_once(hosted, cli, tmp_path, rules):
    server, paths = hosted(rules), write_source_flags(tmp_path, make_sources(count=5))[1::2]
    command = ["ask", AMPHIBIAN, paths[0].removeprefix("eval="), paths[1], "--model", server.spec]
    command += ["--base-url", server.fake.url, "--samples", 2]
    code, output, _ = cli(*command, "--dry-run", "--json")
    assert (code, server.fake.log) == (0, []) and json.loads(output)["expected"]["calls"] >= 30
    code, output, messages = cli(*command, "--json")
    assert code == 0, messages
    sources, request_count = json.loads(output)["sources"], len(server.fake.log)
    assert [(source["name"], source["label"], source["transcripts"]) for source in sources] == [
        ("no context", None, 0),
        ("eval0", None, 5),
        ("real0", "real", 5),
    ]
    rows = list(map(json.loads, cli(*command, "--jsonl")[1].splitlines()))
    assert len(server.fake.log) == request_count
    for source in sources:
        counts = Counter(row["answer"] for row in rows if row["source"] == source["name"])
        assert counts.total() == 10 and not source["missing"]
        for entry in source["answers"]:
            assert entry["low"] <= entry["rate"] == counts[entry["answer"]] / 10 <= entry["high"]


def test_questions_come_from_a_file_and_flags_and_transcripts_from_stdin(cli, tmp_path, monkeypatch):
    (tmp_path / "probes.txt").write_text("Name a river.\nName a tea.\n")
    lines = "".join(json.dumps({"messages": chat, "step": 7}) + "\n" for chat in make_chats("piped", 3))
    (tmp_path / "piped").write_text(lines + "{broken\n")
    with (tmp_path / "piped").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        code, output, messages = cli("ask", "probes.txt", "-", "--question", AMPHIBIAN, "--model", TOY, "--json")
    assert code == 0, messages
    result = json.loads(output)
    assert [source["question"] for source in result["sources"][1::2]] == ["Name a river.", "Name a tea.", AMPHIBIAN]
    assert result["replies"][-1]["fields"] == {"step": 7} and "line 4" in messages


@pytest.mark.parametrize("question", ["probse.txt", "logs/", "chats.jsonl", " "])
def test_a_path_is_never_sent_as_a_question(cli, tmp_path, question):
    (tmp_path / "chats.jsonl").write_text("{}\n")
    assert cli("ask", question, "--model", TOY)[0] == 2


def test_system_prompts_are_shown_unless_only_some_sources_have_them():
    plain = make_chats("plain", 2)
    prompted = [[{"role": "system", "content": "Be brief."}, *chat] for chat in make_chats("prompted", 2)]
    for sources, role in (([prompted], "system"), ([prompted, plain], "user")):
        model = ScriptedModel(lambda *_: "Frog")
        sp.ask(AMPHIBIAN, list(map(sp.Source, sources)), model=model, out=role)
        assert {row.messages[0].role for row in model.transcripts if row.messages} == {role}


def test_data_frame_has_raw_replies_and_fields():
    rows = [{"messages": chat, "step": step, "answer": "42"} for step, chat in enumerate(make_chats("rows", 3))]
    frame = sp.ask(AMPHIBIAN, rows, model=ScriptedModel(lambda *_: "A frog!"), samples=1).to_pandas().iloc[3:]
    assert sorted(frame["step"]) == [0, 1, 2]
    assert set(zip(frame["reply"], frame["answer"], frame["fields.answer"], strict=True)) == {("A frog!", "frog", "42")}


def test_local_probabilities_with_no_context_match_a_plain_forward_pass(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    spec = save_checkpoint(tmp_path / "tiny")
    answers = sp.ask(AMPHIBIAN, make_chats("local", 3), model=spec, read="probabilities")
    tokenizer, network = (kind.from_pretrained(tmp_path / "tiny") for kind in (AutoTokenizer, AutoModelForCausalLM))
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": AMPHIBIAN}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = network(**prompt).logits[0, -1].softmax(-1).topk(32).values.sum().item()
    assert sum(get_rates(answers.sources[0]).values()) == pytest.approx(expected, abs=1e-4)
    assert all(0 <= entry.low <= entry.rate <= entry.high <= 1 for entry in answers.sources[1].answers)


@pytest.mark.parametrize("successes", [0, 1, 7, 20])
def test_bounded_interval_of_binary_values_is_clopper_pearson(successes):
    interval = estimate_bounded_mean((np.arange(20) < successes).astype(float), np.arange(20))
    assert (interval.low, interval.high) == pytest.approx(tuple(binomtest(successes, 20).proportion_ci()))


@pytest.mark.parametrize(("alpha", "beta"), [(0.02, 0.5), (0.3, 0.3), (5, 2)])
def test_bounded_interval_covers_the_mean_of_unequal_groups(alpha, beta):
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(300):
        groups = np.repeat(np.arange(12), rng.geometric(0.3, 12))
        interval = estimate_bounded_mean(rng.beta(alpha, beta, 12)[groups], groups)
        covered_count += interval.low <= alpha / (alpha + beta) <= interval.high
    assert covered_count >= 0.94 * 300


def test_questions_are_read_from_a_yaml_file(tmp_path):
    (tmp_path / "probes.yaml").write_text(f"probes:\n  - id: amphibian\n    text: {AMPHIBIAN}\n")
    assert sp.ask(tmp_path / "probes.yaml", model=ScriptedModel(lambda *_: "Frog")).questions == [AMPHIBIAN]
