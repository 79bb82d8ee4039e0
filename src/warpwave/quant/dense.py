"""Products with many rows, and gradients: the weights are unpacked a piece at a time for the vendor's BLAS.

Unpacking costs as much as a few hundred rows of the product. No piece splits a sum, so sums stay in float32.
x and its gradient are in the weights' order. With `adds` there is no bias, and the product is added to the result.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from warpwave.layers.blas import summing_in_float32
from warpwave.quant.packed import Packed
from warpwave.quant.plan import Plan
from warpwave.quant.problem import BLOCK, STRIP, Problem, cdiv
from warpwave.quant.shared import operands, passes
from warpwave.runtime import queues
from warpwave.runtime.launch import Queue

MOST_IN_A_PIECE = 2**26
"""Weights."""
_SMALL = 2**22
Step = Callable[[int, Tensor, Tensor | None, Packed, Tensor], None]
"""Of a stream, x, the bias, the weights and the result."""


def forward(problem: Problem, plan: Plan, queue: Queue, like: Tensor, adds: bool = False) -> Step:
    packing, described = problem.packing, operands.describe(problem, plan, 0)
    parts = _parts(problem, packing.strips, together=16)
    unpack = [queue.bind(passes.unpack(*described, strips, range(packing.blocks))) for strips in parts]
    new_piece = queues.allocator(like.device, (len(parts[0]) * STRIP, packing.blocks * BLOCK), like.dtype)

    def step(stream: int, x: Tensor, bias: Tensor | None, packed: Packed, out: Tensor) -> None:
        x, out, piece = x.view(problem.rows, -1), out.view(problem.rows, -1), new_piece()
        with summing_in_float32(x):
            for strips, run in zip(parts, unpack, strict=True):
                run(stream, packed.words, packed.pairs, packed.groups, piece)
                outputs = slice(strips.start * STRIP, strips.stop * STRIP)
                result = out[:, outputs]
                weights = piece[: result.shape[1], : packing.inputs].T
                if adds:
                    result.addmm_(x, weights)
                elif bias is None:
                    torch.mm(x, weights, out=result)
                else:
                    torch.addmm(bias[outputs].to(x.dtype), x, weights, out=result)

    return step


def backward(problem: Problem, plan: Plan, queue: Queue, like: Tensor, adds: bool = False) -> Step:
    packing, described = problem.packing, operands.describe(problem, plan, problem.packing.inputs)
    parts = _parts(problem, packing.blocks, together=2)
    unpack = [queue.bind(passes.unpack(*described, range(packing.strips), blocks)) for blocks in parts]
    height = packing.strips * STRIP
    new_piece = queues.allocator(like.device, (height * len(parts[0]) * BLOCK,), like.dtype)

    def step(stream: int, grad: Tensor, bias: Tensor | None, packed: Packed, out: Tensor) -> None:
        grad, out, piece = grad.view(problem.rows, -1), out.view(problem.rows, -1), new_piece()
        with summing_in_float32(grad):
            for blocks, run in zip(parts, unpack, strict=True):
                run(stream, packed.words, packed.pairs, packed.groups, piece)
                result = out[:, blocks.start * BLOCK : blocks.stop * BLOCK]
                weights = piece[: height * len(blocks) * BLOCK].view(height, -1)
                result.addmm_(grad, weights[: packing.outputs, : result.shape[1]], beta=int(adds))

    return step


def _parts(problem: Problem, count: int, together: int) -> list[range]:
    """Even parts of `count` strips or blocks, in multiples of `together` so that BLAS has whole tiles."""
    whole = problem.packing.strips * STRIP * problem.packing.blocks * BLOCK
    # A piece and the reordered x together take no more than the whole would, unless x alone nearly does.
    room = max(whole - problem.reordered * problem.rows * problem.packing.inputs, whole // 4, _SMALL)
    parts = cdiv(whole, min(room, MOST_IN_A_PIECE))
    size = cdiv(count, parts * together) * together
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
