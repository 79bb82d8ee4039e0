import pytest
import torch

from warpwave.attn import plan
from warpwave.runtime import queues

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """cuDNN rounds float32 to TF32, which would swamp the differences that these tests measure."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.fixture
def backend(backend, monkeypatch):
    """Each backend in turn, forced on every attention call that a model makes."""
    monkeypatch.setenv("WARPWAVE_BACKEND", backend)
    if backend == "hopper":  # The variable is only a limit, and few queries would go to the decode kernel of portable.
        monkeypatch.setattr(plan, "FEW_QUERIES", 0)
    queues.forget()
    yield backend
    queues.forget()


@pytest.fixture
def quick_backend(backend, device):
    """As `backend`, for cases too many or too long for Triton's interpreter."""
    if backend == "portable" and device == "cpu":
        pytest.skip("too slow in the interpreter")
    return backend


@pytest.fixture
def on_reference(monkeypatch):
    """For tests of the translation alone, whose many variants would each compile a kernel."""
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    queues.forget()
    yield
    queues.forget()
