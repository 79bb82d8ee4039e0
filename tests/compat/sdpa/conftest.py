import pytest

from warpwave.attn import execute


@pytest.fixture
def reached(monkeypatch):
    """The (q, k, v) of each pass that warpwave has run, forward or backward."""
    calls, prepare = [], execute.prepare
    monkeypatch.setattr(execute, "prepare", lambda *args: (calls.append(args[:3]), prepare(*args))[1])
    return calls
