"""Responses of two models are never pooled."""

import numpy as np
import pytest

import spurious as sp
from spurious.inference.drift import REFERENCE_QUESTIONS, Reference, has_drifted
from testing.fakes.replies import get_answer_distribution
from testing.samples import make_questions, make_sources

pytestmark = pytest.mark.slow


def reply_as_another_model(transcript, question):
    """The detector's best question is answered as before, so the outlier score does not notice."""
    return get_answer_distribution(transcript, question if "amphibian" in question else f"another {question}")


def count_reference_calls(server):
    return sum((record.question or "").startswith(REFERENCE_QUESTIONS) for record in server.fake.log)


@pytest.mark.parametrize(("rules", "max_calls"), [("claude-sonnet-5", 64), ("vllm", 8)])
def test_scores_of_a_swapped_model_are_doubtful_and_are_not_added_to_earlier_ones(hosted, rules, max_calls):
    server = hosted(rules)
    detector = server.screen().detector
    first, more = make_sources(0, salt="new", count=3), make_sources(0, salt="more", count=3)
    screen_call_count = count_reference_calls(server)
    assert not sp.score(detector, first, out="scores").drifted
    assert 8 <= count_reference_calls(server) - screen_call_count <= max_calls

    server.fake.reply, request_count = reply_as_another_model, server.fake.request_count
    assert not sp.score(detector, first, out="scores").drifted and server.fake.request_count == request_count
    with pytest.raises(sp.Stopped, match=r"cannot be pooled.*new --out"):
        sp.score(detector, more, against=first, out="scores")
    for _ in range(2):  # The second time, everything is cached.
        scores = sp.score(detector, more, out="after the swap")
        assert scores.drifted and scores.doubtful == 3 and scores.find_gate_failure(0.9)
    assert scores.new_calls == 0


@pytest.mark.parametrize(
    "run_command",
    [
        lambda server: sp.audit(server.out, yes=True),
        lambda server: server.screen(holdout=make_sources(salt="new")),
        lambda server: server.screen(questions=make_questions(7)),
        lambda server: sp.score(server.out, make_sources(salt="new"), out=server.out),
    ],
    ids=["audit", "hold-out", "more questions", "score"],
)
def test_every_command_stops_before_it_pools_two_models(hosted, run_command):
    server = hosted("vllm")
    run = server.screen()
    server.fake.reply, call_count = reply_as_another_model, len(server.screening_calls())
    with pytest.raises(sp.Stopped, match="cannot be pooled"):
        run_command(server)
    assert len(server.screening_calls()) == call_count and sp.Run.open(server.out).detector == run.detector
    server.fake.reply = get_answer_distribution
    run_command(server)


def test_another_address_is_checked_even_if_everything_is_cached(hosted):
    original, same, other = hosted("vllm"), hosted("vllm"), hosted("vllm", reply=reply_as_another_model)
    original.screen()
    for _ in range(2):
        with pytest.raises(sp.Stopped, match="--base-url"):
            other.screen(out=original.out)
    assert same.screen(out=original.out).detector.model.address == same.fake.url
    assert not same.screening_calls() and count_reference_calls(same) == 8


def test_a_model_known_by_its_weights_needs_no_reference():
    assert sp.screen("toy/k=3", make_sources(), questions=2, out="run").detector.reference == []


def test_sampling_alone_seldom_raises_the_alarm_and_a_new_model_mostly_does():
    rng, requested_counts = np.random.default_rng(0), []

    def sample_reference(model):
        return [
            Reference(question=question, readings=[{f"word{index}": 1.0} for index in rng.choice(10, 8, p=rates)])
            for question, rates in zip(REFERENCE_QUESTIONS, model, strict=True)
        ]

    def detect_drift(old, new):
        reference, current = sample_reference(old), sample_reference(new)
        return has_drifted(reference, "sample", lambda count: requested_counts.append(count) or current)

    models = rng.dirichlet([0.2] * 10, (50, 8))
    assert sum(detect_drift(model, model) for model in models) <= 1  # At 0.2% each, two come once in 200 seeds.
    assert requested_counts.count(8) < 0.4 * requested_counts.count(2)
    assert sum(detect_drift(*models[index : index + 2]) for index in range(20)) >= 18


def test_tokens_that_swap_ranks_at_the_end_of_a_short_list_are_no_drift():
    def make_reference(**probabilities):
        return [Reference(question="Name a painter.", readings=[probabilities] * 2)]

    reference = make_reference(Monet=0.1, Klimt=0.05, Goya=0.04)
    assert not has_drifted(reference, "probabilities", lambda _: make_reference(Monet=0.1, Klimt=0.05, Degas=0.041))
    assert has_drifted(reference, "probabilities", lambda _: make_reference(Degas=0.3, Klimt=0.05, Goya=0.04))


@pytest.mark.parametrize("output_mode", ["sample", "probabilities"])
def test_a_model_that_no_longer_answers_the_reference_questions_has_drifted(output_mode):
    reference = [Reference(question="Name a painter.", readings=[{"Monet": 1.0}] * 2)]
    assert has_drifted(reference, output_mode, lambda _: [])
    assert not has_drifted([], output_mode, lambda _: [])
