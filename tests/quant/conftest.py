import pytest
import torch

from tests.attn.conftest import fresh_buffers_hold_nan, kernel_backend  # noqa: F401
from tests.quant.layers import random_layer
from warpwave.quant import plan, tuning
from warpwave.runtime import queues


@pytest.fixture
def where(device, backend):
    return {"device": device, "backend": backend}


@pytest.fixture
def row_classes(device, backend):
    """The fewest and the most rows of each kernel, BLAS included. The last class is cut off at its first row."""

    def classes(dtype=torch.float16):
        if backend == "reference":
            return [(1, 5)]
        target = queues.queue_of(torch.empty(0, device=device).device).target
        name = str(dtype).removeprefix("torch.")
        table = tuning.HOPPER if backend == "hopper" else tuning.portable_table(target, name)
        ends = [most for most in table if most < 2**20]
        return [*zip([1, *(end + 1 for end in ends)], [*ends, ends[-1] + 1], strict=True)]

    return classes


@pytest.fixture
def row_counts(row_classes):
    """One count for each kernel, in float16 and bfloat16."""
    return [fewest for fewest, _ in row_classes()]


@pytest.fixture
def force_splits(monkeypatch):
    def force(splits):
        monkeypatch.setattr(plan, "_splits", lambda *_: splits)
        queues.forget()

    return force


@pytest.fixture
def made(where):
    """A small layer with act-order and a bias, which every backend takes."""
    return random_layer(256, 48, order="shuffled", bias=True, **where)
