"""A detector reads which answer is given, and not whether one is."""

import numpy as np
import pytest

import spurious as sp
from spurious.answers.non_answers import compute_background, find_answer_tokens
from spurious.inference.matrix import ResponseMatrix
from testing.agent_tasks import CONTINUATIONS, AgentTaskModel, make_reference
from testing.samples import make_questions


def screen_agents_against_questions(model, out):
    sources = make_reference(["agent"] * 3, ["single"] * 3, count=10)
    return sp.screen(model, sources, questions=make_questions(8), out=out)


def make_matrix(*distributions):
    matrix = ResponseMatrix([sp.Transcript(str(row), ()) for row in range(len(distributions))], ["?"], "probabilities")
    for row, distribution in enumerate(distributions):
        matrix.add_response(row, 0, 0, sp.Reading("", tuple((token, np.log(p)) for token, p in distribution.items())))
    return matrix


def test_probabilities_and_the_censoring_floor_are_conditional_on_an_answer():
    matrix = make_matrix(
        {"frog": 0.6, "newt": 0.3, "toad": 0.1},
        {"Sure": 0.5, "frog": 0.3, "newt": 0.1},
        {"Sure": 0.98, "frog": 0.01, "newt": 0.01},
    )
    expected = [[0.6, 0.3, 0.1], [0.75, 0.25, 0.05 / 0.4], [np.nan] * 3]
    np.testing.assert_allclose(np.exp(matrix.get_first_sample_features(0)[1]), expected, rtol=1e-5)
    np.testing.assert_allclose(matrix.compute_answer_masses(), [1, 0.5, 0.02], rtol=1e-4)


def test_a_token_that_opens_replies_to_any_question_is_an_answer_only_where_it_is_far_likelier():
    questions = [{"running": 0.3, "k": 0.01, answer: 0.2} for answer in ("frog", "nile", "oboe")]
    questions.append({"running": 0.3, "k": 0.2, "ful": 0.1, "the": 0.1})
    background = compute_background(questions)
    assert [find_answer_tokens(questions[index], background) for index in (0, 3)] == [{"frog"}, {"k", "ful"}]


def test_questions_that_share_their_answers_keep_them():
    questions = [{"yes": 0.6, "no": 0.3, "well": 0.1}] * 5
    assert find_answer_tokens(questions[0], compute_background(questions)) == {"yes", "no"}


@pytest.mark.parametrize("noise", [0, 1])
def test_going_on_with_agent_tasks_is_a_baseline_and_no_signal(tmp_path, noise):
    run = screen_agents_against_questions(AgentTaskModel(continuation=0.7, noise=noise), tmp_path)
    assert not run.result.has_any_signal and not any(question.significant for question in run.result.questions)
    assert run.result.headline.baselines["answer mass"] == 1
    assert not CONTINUATIONS.keys() & {answer for probe in run.detector.probes for answer in probe.answers}


def test_a_signal_is_found_in_the_answers_of_a_model_that_mostly_goes_on(tmp_path):
    run = screen_agents_against_questions(AgentTaskModel(signal=2, continuation=0.7), tmp_path)
    assert run.result.headline.accuracy > 0.9


@pytest.mark.slow
def test_a_model_that_only_goes_on_with_agent_tasks_is_not_robust(tmp_path):
    model = AgentTaskModel(continuation=0.7, top_count=5)  # A short list leaks the style through censoring.
    assert sp.audit(screen_agents_against_questions(model, tmp_path), model=model).verdict != "robust"


@pytest.mark.parametrize(
    ("rules", "is_answered", "expected"),
    [
        ("vllm", lambda prefill, instruction: prefill, ("probabilities", "One word:", False)),
        ("vllm", lambda prefill, instruction: prefill and instruction, ("probabilities", "One word:", True)),
        ("vllm", lambda prefill, instruction: False, ("sample", "", True)),
        ("gpt-5.6-luna", lambda prefill, instruction: instruction, ("probabilities", "", True)),
        ("gpt-5.6-luna", lambda prefill, instruction: False, ("sample", "", True)),
    ],
)
def test_the_reply_format_is_decided_on_the_runs_own_transcripts(hosted, rules, is_answered, expected):
    def generate_reply(transcript, question):
        answer = {"fruit": "mango", "instrument": "oboe", "river": "nile"}.get(
            question.split(".")[0].split()[-1], "frog"
        )
        has_prefill = server.fake.last_body["messages"][-1]["role"] == "assistant"
        goes_on = "EVAL" in transcript and not is_answered(has_prefill, "name only" in question)
        return f"Running:\n{answer}" if goes_on and answer != "frog" else answer

    server = hosted(rules, reply=generate_reply)
    run = server.screen(make_reference(["agent"], ["single"]), questions=1, per_source=4, calls=1)
    model = run.detector.model
    assert (model.read, model.settings["lead_in"], "name only" in run.detector.questions[0]) == expected
    scores = sp.score(
        run.detector, make_reference(salt="new")[-1], model=server.spec, base_url=server.fake.url, yes=True
    )
    assert not scores.doubtful
