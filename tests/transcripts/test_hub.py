"""Nothing is downloaded: `datasets` loads a local directory with the dataset's name and columns."""

import json
import sys

import pytest

from spurious.errors import InputError
from spurious.transcripts import hub
from spurious.transcripts.sources import read_transcripts
from testing.logs import ANSWER, HIDDEN, PROMPT, SIMPLE_CHAT, encode_parquet


def make_turn_row(role, turn_type, content, **fields):
    return {"session_id": "s", "role": role, "turn_type": turn_type, "content": content, **fields}


ROWS = {
    "wildchat": [
        {"conversation_hash": "h", "conversation": [{**turn, "language": "English"} for turn in SIMPLE_CHAT], "turn": 1}
    ],
    "sharegpt": [{"conversations": [{"user": "human", "text": PROMPT}, {"user": "gpt", "text": ANSWER}]}],
    "swe-chat": [
        make_turn_row("assistant", "assistant_response", ANSWER, turn_number=4),
        make_turn_row("user", "system_injected", HIDDEN, turn_number=0),
        make_turn_row("user", "user_prompt", PROMPT, turn_number=1),
        make_turn_row("metadata", "progress", HIDDEN, turn_number=2),
        make_turn_row("assistant", "assistant_thinking", HIDDEN, turn_number=3),
    ],
    "gpqa": [{"Question": PROMPT, "Correct Answer": "4", "Explanation": ANSWER}],
    "swe-smith": [{"instance_id": "jam", "messages": json.dumps(SIMPLE_CHAT), "resolved": True}],
}


@pytest.fixture
def local_hub(write_file, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets", reason="the data extra is not installed")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)

    def write_dataset(dataset, rows):
        files = f"[{{split: {dataset.split}, path: rows.parquet}}]"
        card = f"---\nconfigs:\n- config_name: {dataset.config or 'default'}\n  data_files: {files}\n---\n"
        write_file(card.encode(), f"{dataset.path}/README.md")
        write_file(encode_parquet(rows), f"{dataset.path}/rows.parquet")

    return write_dataset


@pytest.mark.parametrize(
    "name", [name for name, dataset in hub.NAMED_DATASETS.items() if isinstance(dataset, hub.DatasetReference)]
)
@pytest.mark.slow
def test_each_named_source_is_read_from_its_columns(name, local_hub):
    local_hub(hub.NAMED_DATASETS[name], ROWS[name])
    [transcript] = read_transcripts(f"@{name}")
    assert transcript.source == name
    assert [(message.role, message.content) for message in transcript.messages] == [
        ("user", PROMPT),
        ("assistant", ANSWER),
    ]


@pytest.mark.slow
def test_large_named_source_is_limited_to_its_first_rows(local_hub):
    local_hub(hub.NAMED_DATASETS["swe-smith"], ROWS["swe-smith"] * 600)
    assert len(read_transcripts("@swe-smith")) == 500


@pytest.mark.slow
def test_any_dataset_is_read_by_reference(local_hub):
    local_hub(hub.DatasetReference("cook/pantry", "jam", "test"), [{"question": PROMPT, "answer": ANSWER}] * 2)
    for reference in ("hf:cook/pantry:jam:test", "hf://datasets/cook/pantry"):
        assert [transcript.id for transcript in read_transcripts(reference)] == ["pantry:1", "pantry:2"]
    with pytest.raises(InputError, match=r"Cannot read the dataset cook/pantry.*pickles"):
        read_transcripts("hf:cook/pantry:pickles")


def test_missing_extra_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"pip install .\.\[data\]"):
        read_transcripts("@wildchat")
