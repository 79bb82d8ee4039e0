import pytest
import torch

from tests.attn.conftest import fresh_buffers_hold_nan, ints  # noqa: F401
from tests.layers.gradients import nan_in_new_tensors


@pytest.fixture(params=["reference", "portable"])
def backend(request):
    """The layers have one kernel, which `hopper` runs too."""
    if request.param == "portable":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def poisoned():
    with nan_in_new_tensors():
        yield


@pytest.fixture
def room_on_the_gpu():
    """Skips unless that many GiB are free. Other test processes share the card, so they are handed back."""

    def need(gib):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gib * 2**30:
            pytest.skip(f"needs {gib} GiB")

    yield need
    torch.cuda.empty_cache()
