"""The mended interpreter, which every test of `portable` without a GPU rests on."""

import pytest
import torch

from warpwave.runtime import queues
from warpwave.runtime.launch import Launch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402


@triton.jit
def narrow_and_square(x, narrowed, square, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tile = tl.load(x + at).to(tl.bfloat16)
    tl.store(narrowed + at, tile)
    tl.store(square + at, tl.dot(tile, tile))


def test_bfloat16_rounds_to_nearest_even_and_multiplies_as_numbers(device):
    x = torch.randn(32, 32, device=device)
    x[0, :3] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8])  # Ties.
    narrowed, square = torch.empty_like(x, dtype=torch.bfloat16), torch.empty_like(x)
    queue, load = queues.queue_of(x.device), tl.load
    queue.bind(Launch(narrow_and_square, 1, (), 32, {}))(queue.stream(), x, narrowed, square)
    assert torch.equal(narrowed, x.bfloat16())
    torch.testing.assert_close(square.double(), narrowed.double() @ narrowed.double(), rtol=0, atol=1e-4)
    assert tl.load is load
