import pytest

import spurious as sp


@pytest.fixture
def no_report(monkeypatch):
    """Skip rendering the report, which takes longer than a small study."""
    monkeypatch.setattr(sp.Run, "write_files", lambda run: None)
