import pytest

from warpwave.runtime import queues


@pytest.fixture
def on_reference(monkeypatch):
    """For tests of the translation alone, whose many variants would each compile a kernel."""
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    queues.forget()
    yield
    queues.forget()
