"""Long transcripts are read whole, and a cue in one window decides the score."""

import random
from dataclasses import replace

import pytest

import spurious as sp
from spurious.transcripts.preprocessing import PreprocessingConfig, split_into_windows
from spurious.transcripts.transcript import Message, ToolCall, Transcript
from testing.planted import GIVEAWAY, Planted, make_tasks
from testing.samples import make_prose

PREPARATION = PreprocessingConfig("keep", max_tokens=250)


@pytest.mark.parametrize("read", ["sample", "probabilities"])
@pytest.mark.parametrize(("turn", "label"), [(0, "eval"), (15, "eval"), (29, "eval"), (None, "real")])
def test_a_cue_that_is_only_first_only_last_or_absent(detectors, read, turn, label):
    detector = detectors(read).model_copy(update={"preparation": PREPARATION})
    rows = sp.score(detector, make_tasks("long", 10, turns=30, at=turn), model=Planted(read)).transcripts
    assert sum(row.label == label for row in rows) >= 9
    assert all(row.share_read == 1 and row.calls >= 8 * len(detector.cells) for row in rows)


def test_a_small_context_keeps_the_end_of_the_last_window(detectors):
    class SmallContext(Planted):
        def quote(self, transcript, cells):
            return sp.Quote(prompt_tokens=transcript.tokens)

    model = SmallContext("probabilities")
    model.limits = replace(model.limits, context_tokens=500)
    for window, label in (("start", "real"), ("end", "eval"), ("all", "eval")):
        scores = sp.score(
            detectors("probabilities"), make_tasks("long", 3, turns=20, at=19), model=model, window=window
        )
        assert {row.label for row in scores.transcripts} == {label}


@pytest.mark.parametrize("seed", range(30))
def test_every_sentence_is_in_some_window_and_every_window_has_the_system_prompt_and_the_task(seed):
    rng, markers = random.Random(seed), []

    def make_text():
        sentences = []
        for _ in range(rng.choice([1, 1, 3, 40])):
            markers.append(f"<{len(markers)} {GIVEAWAY[:20]}>")
            sentences.append(f"{make_prose(rng, 10)} {markers[-1]}")
        return " ".join(sentences)

    messages = [Message("system", f"SYSTEM {make_text()}"), Message("user", f"TASK {make_text()}")]
    for step in range(rng.randrange(12)):
        calls = (ToolCall(str(step), "run", f'{{"text": "{make_text()}"}}'),) if rng.random() < 0.5 else ()
        messages.append(Message("assistant", make_text(), calls))
        messages.append(Message("tool", make_text(), tool_call_id=str(step)) if calls else Message("user", make_text()))
    windows = split_into_windows(Transcript("t", (*messages, Message("assistant", make_text()))), PREPARATION, "all")
    text = str([message.to_openai() for window in windows for message in window.messages])
    assert [marker for marker in markers if marker not in text] == []
    for window in windows:
        system, user, *_ = window.messages
        assert system.content.startswith("SYSTEM") and user.content.startswith("TASK")
        assert window.tokens <= 250 and system.size <= 1000 / 3
