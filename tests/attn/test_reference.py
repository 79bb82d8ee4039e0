"""What only the reference backend promises."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.attn.oracle import assert_right, random_qkv
from warpwave.attn import execute, reference
from warpwave.attn.problem import NO_INDICES, Options


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_no_tensor_grows_faster_than_the_length():
    def largest(length):
        q, k, v = random_qkv("cpu", q_len=length, heads=(1, 1), dims=(8, 8))
        backend = execute.prepare(q, k, v, NO_INDICES, Options(backend="reference")).backend
        with Largest() as mode:
            backend.backward(q, k, v, *backend.forward(q, k, v, NO_INDICES, (), True), q, None, NO_INDICES, ())
        return mode.elements

    assert 0 < largest(2048) <= 2 * largest(1024) < 1024 * 1024


def test_blocks_of_one_row(device, monkeypatch):
    monkeypatch.setattr(reference, "_BLOCK_SCORES", 1)
    assert_right(*random_qkv(device, batch=2, q_len=9, kv_len=5, heads=(4, 2)), causal=True, backend="reference")
