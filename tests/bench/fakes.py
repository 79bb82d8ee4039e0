"""Stand-ins that let the benchmarks run on a CPU."""

from functools import partial

import torch

import warpwave as ww
from warpwave.bench.attention.grid import Grid
from warpwave.bench.meter import Meter

TINY_LLAMA = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.11,  # Gives scores as wide as the full-size model has.
}
TINY_GRID = Grid(
    dims=(16,),
    lengths=(64,),
    tokens=128,
    width=32,
    paired_lengths=(16,),
    plain_dims=(64, 128),
    edge_lengths=(16,),
    large_lengths=(16,),
    large_batch=(2, 3),
    blas_sizes=(64,),
)


class FakeMeter(Meter):
    """Runs the work once and gives fixed readings."""

    def __init__(self):
        self.device = torch.device("cpu")
        self.timed = []  # What each piece of timed work returned.

    def device_seconds(self, work, calls=None):
        self.timed.append(work())
        return [1e-6]

    host_seconds = wall_seconds = device_seconds

    def graph(self, work):
        return work

    def replay_seconds(self, replay, calls):
        return [1e-6]

    def memory_bytes(self, work):
        work()
        return 2**30, 3 * 2**30


def replace_attention(monkeypatch, change):
    """Pass every output of `ww.attention` through `change`."""
    real = ww.attention
    monkeypatch.setattr(ww, "attention", lambda *args, **options: change(real(*args, **options)))


def flex_on_the_cpu(monkeypatch):
    """Traced by Dynamo as on a GPU, but run without Inductor, which has no backward for it on a CPU."""
    from torch.nn.attention import flex_attention

    from warpwave.bench.mods import flex

    torch._dynamo.reset()
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(flex, "_compiled", flex._compiled.__wrapped__)
