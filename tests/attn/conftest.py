import math

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan(request, monkeypatch):
    """So that a missing store shows. Tests that trace or measure the call are marked `real_buffers`."""
    if request.node.get_closest_marker("real_buffers"):
        return
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        x = new_empty(self, *args, **kwargs)
        return x.fill_(math.nan if x.is_floating_point() else 123456789) if x.numel() else x

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def ints(device):
    return lambda values, dtype=torch.int32: torch.tensor(values, dtype=dtype, device=device)


@pytest.fixture
def kernel_backend(backend):
    if backend == "reference":
        pytest.skip("concerns kernels")
    return backend
