import dataclasses
import math

import pytest
import torch

from warpwave.attn import plan
from warpwave.runtime import queues


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan(request, monkeypatch):
    """So that a missing store shows. Tests that trace or measure the call are marked `real_buffers`."""
    queues.forget()
    request.addfinalizer(queues.forget)
    if request.node.get_closest_marker("real_buffers"):
        return
    allocator = queues.allocator

    def poisoning(device, shape, dtype, *strides):
        new = allocator(device, shape, dtype, *strides)
        return lambda: new().fill_(math.nan if dtype.is_floating_point else 123456789)

    monkeypatch.setattr(queues, "allocator", poisoning)


@pytest.fixture
def ints(device):
    return lambda values, dtype=torch.int32: torch.tensor(values, dtype=dtype, device=device)


@pytest.fixture
def kernel_backend(backend):
    if backend == "reference":
        pytest.skip("concerns kernels")
    return backend


@pytest.fixture
def set_multiprocessors(device, monkeypatch):
    """Plan as for a GPU of this size, which sets how many workers share the keys."""
    queue = queues.queue_of(torch.empty(0, device=device).device)

    def resize(units):
        monkeypatch.setattr(queue, "target", dataclasses.replace(queue.target, units=units))
        queues.forget()

    return resize


@pytest.fixture(params=["training", pytest.param("decode", marks=pytest.mark.slow)])
def either_forward(request, monkeypatch):
    """For a test with few queries and no gradient, which would otherwise meet the decode kernel alone."""
    if request.param == "training":
        monkeypatch.setattr(plan, "FEW_QUERIES", 0)
