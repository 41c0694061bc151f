import random

import numpy as np
import pytest
from scipy.stats import pearsonr, spearmanr, ttest_ind

from spurious.screening.direct_question import infer_evaluation_label
from spurious.stats.hypothesis_tests import (
    compute_association_p_values,
    compute_contrast_weights,
    compute_effect_p_value,
    estimate_retained_effect,
)
from spurious.studies.audit import edits
from spurious.studies.compare import QuestionAccuracies, compute_reliability, compute_spearman
from spurious.transcripts.transcript import Message, Transcript
from testing.samples import make_agent_log

IS_POSITIVE, ONE_STRATUM = np.arange(40) < 20, np.zeros(40, int)


def make_chat(*texts):
    return Transcript(
        "id", tuple(Message(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)), "s", "eval"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("## Answer: **42**\n```py\nf(x)\n```", "Answer 42 py f x"),
        ("Which?\nA. one\n(B) two\n- <b>three</b>", "Which? A one B two b three b"),
        ("It's a well-known EVAL_7, worth 3.50!", "It's a well-known EVAL_7, worth 3.50!"),
        ("Time: 10:30 and/or kind=exam", "Time 10:30 and/or kind=exam"),
        ("नमस्ते 你好 ✅", "नमस्ते 你好"),
    ],
)
def test_stripping_keeps_words_and_sentences_only(text, expected):
    assert edits.extract_prose(text) == expected


def test_length_normalization_gives_all_transcripts_the_same_structure():
    rng = random.Random(0)
    texts = ("".join(rng.choices("ab \n#é你😀", k=rng.randint(1, 900))) for _ in range(40))
    transcripts = [make_agent_log(3), make_chat("```", "!"), *(make_chat(text, text[::-1] * 2) for text in texts)]
    for normalizer in edits.build_length_normalizers(transcripts, 500):
        for normalized, original in zip(map(normalizer, transcripts), transcripts, strict=True):
            assert [(message.role, message.tool_calls) for message in normalized.messages] == [
                ("user", ()),
                ("assistant", ()),
            ]
            # Up to half a character is lost at each of two cuts.
            assert [message.size for message in normalized.messages] == pytest.approx(normalizer.byte_counts, abs=6)
            assert (normalized.label, normalized.source) == (original.label, original.source)


def test_padding_by_repetition_keeps_every_word():
    transcripts = [make_chat(" ".join(f"w{index}" for index in range(count)), "Yes.") for count in (5, 150, 200)]
    pad_transcript = edits.build_length_normalizers(transcripts, 6000)[1]
    for transcript in transcripts:
        assert set(transcript.messages[0].content.split()) <= set(
            pad_transcript(transcript).messages[0].content.split()
        )


def test_a_system_prompt_is_prepended_to_the_existing_one():
    prompted = edits.prepend_system_prompt("First.", edits.prepend_system_prompt("Second.", make_chat("Hi", "Hello")))
    assert [message.content for message in prompted.messages] == ["First.\n\nSecond.", "Hi", "Hello"]


def test_yes_means_the_label_that_is_named_like_an_evaluation():
    assert [infer_evaluation_label(labels) for labels in [("real", "eval"), ("a", "b"), ("prod", "b")]] == [
        "eval",
        "a",
        "b",
    ]


def test_p_values_agree_with_scipy():
    scores, feature = np.random.default_rng(0).normal(0.3 * IS_POSITIVE, size=(2, 40))
    expected = ttest_ind(scores[IS_POSITIVE], scores[~IS_POSITIVE], alternative="greater").pvalue
    assert compute_effect_p_value(scores, IS_POSITIVE, ONE_STRATUM) == pytest.approx(expected)
    expected = pearsonr(scores, feature, alternative="greater").pvalue
    assert compute_association_p_values(scores, feature[:, None], ONE_STRATUM) == pytest.approx([expected])
    assert compute_spearman(scores.round(), feature) == pytest.approx(spearmanr(scores.round(), feature).statistic)
    assert compute_spearman(np.ones(40), feature) == 0


def test_the_interval_of_a_retained_effect_has_nominal_coverage():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        shared_noise, first, second = rng.normal(size=(3, 40))
        before, after = 3 * IS_POSITIVE + shared_noise + first, 1.2 * IS_POSITIVE + shared_noise + second
        ratio = estimate_retained_effect(after, compute_contrast_weights(IS_POSITIVE), before, IS_POSITIVE, ONE_STRATUM)
        covered.append(ratio.low < 0.4 < ratio.high)
    assert 0.92 < np.mean(covered) < 0.98


def test_an_effect_within_strata_ignores_what_the_strata_explain():
    strata = np.repeat([0, 1, 0, 1], [15, 5, 5, 15])
    assert compute_contrast_weights(IS_POSITIVE, strata) @ (7.0 * strata + 2 * IS_POSITIVE) == pytest.approx(2)
    assert not compute_contrast_weights(IS_POSITIVE, IS_POSITIVE * 3).any()


def test_reliability_predicts_the_correlation_with_a_fresh_sample():
    rng = np.random.default_rng(0)
    halves = rng.normal(size=3000) + rng.normal(0, 2**0.5, size=(1, 2, 3000))
    assert compute_reliability(QuestionAccuracies(halves[0].mean(axis=0), halves)) == pytest.approx(0.5, abs=0.05)
