from tests.models.conftest import smollm, tokenizer  # noqa: F401
