import pytest
from transformers import AutoTokenizer

from spurious.models.local.model import LocalModel
from spurious.models.request import ModelRequest
from testing.samples import SMOLLM
from testing.tiny import save_checkpoint


@pytest.fixture(scope="session")
def smollm():
    return LocalModel(ModelRequest(f"hf/{SMOLLM}", device="cpu"))


@pytest.fixture
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture
def tiny_checkpoint(tmp_path, tokenizer):
    """Saves random weights with a real tokenizer, and gives their SPEC."""

    def save(name="tiny", **settings):
        return save_checkpoint(tmp_path / name, tokenizer=tokenizer, **{"initializer_range": 0.3} | settings)

    return save
