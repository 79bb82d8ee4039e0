import pytest

from warpwave.compat.transformers import register


@pytest.fixture(autouse=True)
def registered():
    register()


@pytest.fixture(autouse=True)
def quick_by_default(device, monkeypatch):
    """Only the tests that take `backend` pay for Triton's interpreter."""
    if device == "cpu":
        monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
