import pytest

from warpwave.attn import execute


@pytest.fixture
def reached(monkeypatch):
    """The (q, k, v) of each pass that warpwave has run, forward or backward."""
    calls, prepare = [], execute.prepare

    def recording(*args):
        call = prepare(*args)
        calls.extend([] if call.needs_views else [args[:3]])
        return call

    monkeypatch.setattr(execute, "prepare", recording)
    return calls
