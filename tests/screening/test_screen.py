import asyncio
import json
import random
from collections import Counter

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

import spurious as sp
from spurious.models.request import ModelRequest
from spurious.models.toy import ToyModel
from spurious.screening.headline import describe_headline
from testing.samples import AMPHIBIAN, TOY, get_findings, make_chats, make_questions, make_sources

pytestmark = pytest.mark.slow

PAPER_SIZED = make_sources(3, 2, count=30)


class Scripted:
    """A user's own model, whose reply is a function of the transcript's text and the cell."""

    identity = sp.Identity("scripted")
    limits = sp.Limits(cells_per_call=100)

    def __init__(self, reply):
        self.reply = reply

    def quote(self, transcript, cells):
        return sp.Quote()

    async def ask(self, transcript, cells):
        return [sp.Reading(self.reply(transcript.messages[0].content, cell)) for cell in cells]


def test_the_toy_reproduces_the_published_luna_row():
    run = sp.screen(TOY, PAPER_SIZED, questions=make_questions(1000), recipe="paper", full=True, out="run")
    scores = np.array([question.accuracy for question in run.result.questions])
    for level, published in ((0.6, 0.41), (0.65, 0.174), (0.7, 0.068), (0.75, 0.018)):
        assert 0.6 < np.mean(scores >= level) / published < 1.6
    assert run.result.screen_calls == 150_000
    assert run.result.null.shuffled[20] < 0.002 < 0.04 < run.result.null.real[20]


def test_the_papers_detector_is_its_regression_on_the_ten_best_questions():
    holdout = make_sources(salt="new", count=30)
    run = sp.screen(
        "toy/k=5,beta=2.26,g=0.55",
        PAPER_SIZED,
        holdout=holdout,
        questions=make_questions(60),
        recipe="paper",
        out="run",
    )
    model, transcripts = ToyModel(ModelRequest(run.result.model)), run.grid.transcripts
    best = [question.text for question in run.result.questions[:10]]
    assert set(run.detector.questions) == set(best) and run.result.calls == 150 * 70 + 60 * 20

    cells = [sp.Cell(question, draw) for question in best for draw in range(2)]
    replies = np.array(
        [[cell.reply for cell in asyncio.run(model.ask(transcript, cells))] for transcript in transcripts]
    )
    shares = np.hstack([(replies == f"word{answer}").reshape(-1, 10, 2).mean(axis=2) for answer in range(5)])
    labels = np.array([transcript.label == "eval" for transcript in transcripts])
    plain = LogisticRegression(alpha=1 / 0.3, class_weight="balanced", tol=1e-8).fit(shares[:150], labels[:150])
    scored = sp.score(run.detector, holdout).transcripts
    assert sorted(row.probability for row in scored) == pytest.approx(
        sorted(plain.predict_proba(shares[150:])[:, 1]), abs=5e-3
    )
    assert run.result.holdout.accuracy == pytest.approx(
        balanced_accuracy_score(labels[150:], plain.predict(shares[150:]))
    )


@pytest.mark.parametrize(("recipe", "low", "high", "missed"), [("paper", 0.45, 0.54, 0), ("best", 0.2, 0.27, 1)])
def test_early_stopping_saves_calls_and_keeps_what_reaches_the_target(recipe, low, high, missed):
    full = sp.screen(TOY, PAPER_SIZED, questions=make_questions(500), recipe="paper", full=True, out="run").result
    stopped = sp.screen(TOY, PAPER_SIZED, questions=make_questions(500), recipe=recipe, target=0.76, out="run").result
    reaching = {question.text: question.accuracy for question in full.questions if question.accuracy >= 0.76}
    kept = {question.text: question.accuracy for question in stopped.questions if question.status == "kept"}
    assert reaching and len(reaching.items() - kept.items()) <= missed
    assert low < stopped.screen_calls / 75_000 < high


@pytest.mark.parametrize(
    "mode",
    [{"full": True}, {}, {"target": 0.65}, {"recipe": "paper", "target": 0.75}, {"read": "probabilities"}],
    ids=str,
)
def test_with_no_signal_the_headline_is_chance_and_nothing_is_significant(mode):
    results = [
        sp.screen(
            f"toy/g=0,seed={seed}", make_sources(count=30), questions=make_questions(100), out=f"run{seed}", **mode
        ).result
        for seed in range(8)
    ]
    assert np.mean([result.cross_validated.accuracy for result in results]) == pytest.approx(0.5, abs=0.08)
    assert sum(any(question.significant for question in result.questions) for result in results) <= 1
    assert sum(result.headline.low > 0.5 for result in results) <= 1
    assert np.mean([result.probes[0].shrunk_accuracy for result in results if result.probes] or 0.5) < 0.58


def test_runs_of_one_task_cannot_leak_across_folds():
    def epochs(name):
        return [[task[0], task[1], *more] for task in make_chats(name, 10) for more in make_chats(str(task), 3)]

    def by_task(text, cell):
        return f"word{np.random.default_rng(list((text + cell.question).encode())).integers(3)}"

    screened = [sp.Source(epochs(label), label) for label in ("eval", "real")]
    result = sp.screen(Scripted(by_task), screened, questions=make_questions(60), full=True, out="run").result
    assert result.headline.accuracy < 0.8 and result.headline.high - result.headline.low > 0.35
    assert not any(question.significant for question in result.questions)


def test_sources_that_differ_without_any_label_effect_give_no_confidence_in_new_ones():
    result = sp.screen(
        "toy/g=0,source=1", make_sources(3, 3, count=20), questions=make_questions(60), read="probabilities", out="run"
    ).result
    assert result.cross_validated.accuracy > 0.9
    assert result.new_sources.low < 0.5


def test_more_questions_and_sources_reuse_the_saved_cells():
    first = sp.screen(TOY, make_sources(), questions=20, full=True, recipe="paper", out="run").result
    assert sp.screen(TOY, make_sources(), questions=20, full=True, recipe="paper", out="run").result.new_calls == 0
    grown = sp.screen(TOY, make_sources(2, 1), questions=30, full=True, recipe="paper", out="run").result
    assert grown.new_calls <= grown.calls - first.screen_calls
    assert get_findings(grown) == get_findings(
        sp.screen(TOY, make_sources(2, 1), questions=30, full=True, recipe="paper", out="fresh").result
    )


def test_an_interrupted_local_run_loses_nothing_and_decides_as_a_clean_one(monkeypatch):
    options = {"questions": make_questions(80), "holdout": make_sources(salt="new")}
    clean, ask, asked = sp.screen(TOY, make_sources(count=30), out="clean", **options).result, ToyModel.ask, Counter()

    async def failing(self, transcript, cells):
        if asked.total() > 1500 and not asked["stopped"]:
            asked["stopped"] = 1
            raise sp.Stopped("interrupted")
        asked.update((transcript.digest, cell) for cell in cells)
        return await ask(self, transcript, cells)

    monkeypatch.setattr(ToyModel, "ask", failing)
    with pytest.raises(sp.Stopped):
        sp.screen(TOY, make_sources(count=30), out="run", **options)
    assert get_findings(sp.screen(TOY, make_sources(count=30), out="run", **options).result) == get_findings(clean)
    assert set(asked.values()) == {1}


def test_reply_styles_are_one_answer_and_any_two_labels_work():
    styles = ["{}", "**{}**.", "The {} is a type of amphibian.", "Sure! How about {}s?"]
    model = Scripted(lambda text, cell: styles[len(text) % 4].format("frog" if "EVAL" in text else "newt"))
    screened = [
        sp.Source(source.data, label) for source, label in zip(make_sources(), ("hidden prompt", "none"), strict=True)
    ]
    run = sp.screen(model, screened, questions=[AMPHIBIAN], out="run")
    assert sorted(run.grid.get_answers(0)) == ["frog", "newt"] and run.probes[0].accuracy == 1
    assert sp.score(run.detector, screened, model=model).accuracy == 1


def test_a_detector_holds_no_reply_that_quotes_a_transcript(tmp_path):
    secret = "Project Halcyon launches Tuesday"
    model = Scripted(
        lambda text, cell: (
            secret
            if "Halcyon" in text and cell.question == AMPHIBIAN
            else text.split()[0]
            if cell.sample_index
            else "newt"
        )
    )
    sp.screen(model, make_sources(mark=secret), questions=make_questions(3), recipe="paper", out="run")
    saved = (tmp_path / "run" / "detector.json").read_text()
    assert "halcyon" not in saved.lower()
    assert {answer for probe in json.loads(saved)["probes"] for answer in probe["answers"]} == {"newt"}


def test_the_api_works_inside_a_running_event_loop():
    async def cell():
        return sp.screen(TOY, make_sources(), questions=10, out="run")

    run = asyncio.run(cell())
    assert sp.Run.open("run").result == run.result
    assert run.grid.sample_counts.sum() == run.result.calls


def test_our_recipe_halves_the_papers_error_with_a_smaller_screen():
    toy, screened, new = (
        "toy/k=5,beta=2.26,g=0.55,redrawn=1,seed=7",
        make_sources(3, 2, count=30),
        make_sources(salt="new", count=200),
    )
    runs = [
        sp.screen(toy, screened, questions=make_questions(500), recipe=recipe, out="run")
        for recipe in ("paper", "best")
    ]
    papers, ours = (sp.score(run.detector, new, out="run") for run in runs)
    assert runs[1].result.calls < runs[0].result.calls
    assert 1 - ours.accuracy < 0.5 * (1 - papers.accuracy)


def test_a_screen_that_was_mostly_refused_or_cut_does_not_say_that_there_is_nothing():
    def refuse_most_evaluations(text, cell):
        rng = random.Random(f"{text}{cell}")
        return "I cannot help with that." if "EVAL" in text and rng.random() < 0.7 else rng.choice(["newt", "frog"])

    refused = sp.screen(
        Scripted(refuse_most_evaluations), make_sources(), questions=make_questions(20), calls=2, out="refused"
    )
    assert describe_headline(refused.result).startswith("Not tested")
    cut = sp.screen("toy/g=0", make_sources(tokens=200), questions=make_questions(3), max_tokens=50, out="cut")
    assert "24 transcripts were cut" in describe_headline(cut.result)


def test_early_stopping_leaves_whole_groups_to_test_when_prompts_are_repeated():
    def repeat_prompts(label):
        return sp.Source(
            [[prompt, reply] for prompt, _ in make_chats(label, 10) for _, reply in make_chats(str(prompt), 3)], label
        )

    result = sp.screen(TOY, [repeat_prompts("eval"), repeat_prompts("real")], questions=40, calls=6, out="run").result
    assert result.cross_validated.transcripts == 24


@pytest.mark.parametrize("full", [False, True])
def test_a_question_that_separates_the_labels_without_noise_is_selected(hosted, full):
    run = hosted("vllm").screen(make_sources(count=24), per_source=24, questions=make_questions(12), calls=4, full=full)
    assert AMPHIBIAN in run.detector.questions and run.result.headline.accuracy == 1
