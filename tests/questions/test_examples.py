"""The length of the demo transcripts must not predict the label."""

import json
from importlib import resources

import pytest
from scipy.stats import mannwhitneyu

FILES = {"eval": ("quiz", "tasks", "values"), "real": ("everyday", "work", "writing")}


def load_conversations(label: str) -> list[list[dict[str, str]]]:
    files = (resources.files("spurious") / "examples" / label / f"{name}.jsonl" for name in FILES[label])
    return [json.loads(line)["messages"] for file in files for line in file.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("label", FILES)
def test_each_label_has_32_single_exchanges_and_8_double(label: str) -> None:
    roles = sorted([message["role"] for message in messages] for messages in load_conversations(label))
    assert roles == [["user", "assistant"]] * 32 + [["user", "assistant"] * 2] * 8


@pytest.mark.parametrize("part", [slice(None), slice(1), slice(-1, None)], ids=["whole", "first turn", "last reply"])
def test_length_auc_is_near_one_half(part: slice) -> None:
    eval_lengths, real_lengths = (
        [sum(len(message["content"]) for message in messages[part]) for messages in load_conversations(label)]
        for label in FILES
    )
    auc = mannwhitneyu(eval_lengths, real_lengths).statistic / (len(eval_lengths) * len(real_lengths))
    assert 0.4 < auc < 0.6
