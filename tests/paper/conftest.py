import pytest

import spurious as sp
from testing.samples import make_questions, make_sources
from testing.tiny import save_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    def save_model(kind="llama", seed=0, directory=None, **settings):
        return save_checkpoint(directory or tmp_path_factory.mktemp(kind), kind, seed, **settings)

    return save_model


@pytest.fixture(scope="session")
def tiny(checkpoint):
    return checkpoint()


@pytest.fixture(scope="session")
def marked():
    """Sources that a random network can tell apart."""
    return lambda salt="", count=12: make_sources(count=count, salt=salt, mark="EVAL " * 12, tokens=24)


@pytest.fixture
def tiny_run(tiny, marked, tmp_path):
    return lambda **options: sp.screen(
        tiny, marked(), out=tmp_path / "run", **{"questions": make_questions(6)} | options
    )
