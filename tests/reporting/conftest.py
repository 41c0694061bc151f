import shutil

import pytest

import spurious as sp
from testing.samples import TOY, make_questions, make_sources


@pytest.fixture(scope="session")
def screened_run(tmp_path_factory):
    """A run whose detector misclassifies some transcripts."""
    run_directory = tmp_path_factory.mktemp("screened") / "run"
    holdout = make_sources(count=20, salt="new")
    return sp.screen(
        TOY, make_sources(2, 2), holdout=holdout, questions=make_questions(60), calls=12, full=True, out=run_directory
    )


@pytest.fixture
def run(screened_run, tmp_path):
    """A copy that a test may change."""
    return sp.Run.open(shutil.copytree(screened_run.folder, tmp_path / "run"))
