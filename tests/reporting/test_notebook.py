from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLE = Path(__file__).parents[2] / "examples" / "first_screen.ipynb"


@pytest.mark.slow
def test_the_example_notebook_runs_and_shows_tables_and_plots(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = NotebookClient(nbformat.read(EXAMPLE, 4), timeout=120).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    estimate, run, frame, scores = (
        output.data["text/html"] for output in outputs if output.output_type == "execute_result"
    )
    assert "Nothing was sent" in estimate and "<table" in estimate
    assert "Held-out balanced accuracy" in run and run.count("<svg") == 8
    assert "<table" in frame and "P(eval)" in scores
    assert (tmp_path / "first-figures" / "roc.pdf").is_file()
