"""A block that treats each row alone, such as an MLP, run in tiles of rows and computed again in the backward.

Only its input is kept, and what lies inside it exists for one tile at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.layers.autocast import dtype_followed
from warpwave.layers.first_order import first_order
from warpwave.layers.pieces import Gradients, Replay, pieces


class Block(NamedTuple):
    """Both functions take (rows, width) and give (rows, `outputs`), in x's dtype or autocast's."""

    forward: Callable[[Tensor], Tensor]
    graph: Callable[[Tensor], Tensor]  # The same, but it may leave the result's values out.
    trained: Callable[[], Sequence[Tensor]]  # the tensors that it uses and that need gradients
    outputs: int


def tiled(block: Block, x: Tensor, most_rows: int) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    tiles, shape = pieces(len(rows), most_rows), (*x.shape[:-1], block.outputs)
    # The values come after the graph. A checkpoint that is recomputing stops once x is saved, and so never makes them.
    out = _Tiled.apply(block, tiles, shape, rows, *(block.trained() if torch.is_grad_enabled() else ()))
    with torch.no_grad():
        results = out.data.view(len(rows), block.outputs)
        for tile in tiles:
            results[tile] = block.forward(rows[tile])
    return out


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: Block, tiles: list[slice], shape: Sequence[int], x: Tensor, *trained: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x)
        if any(ctx.needs_input_grad):
            ctx.block, ctx.tiles, ctx.replay = block, tiles, Replay(x.device, trained)
        return x.new_empty(shape, dtype=dtype_followed(x))

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), trained = ctx.saved_tensors, ctx.block.trained()
        gradients, given = Gradients(x, ctx.needs_input_grad[3], trained), grad.reshape(len(x), ctx.block.outputs)
        with ctx.replay(trained):
            for tile in ctx.tiles:
                gradients.add(tile, ctx.block.graph, lambda rows, _: given[rows])
        return None, None, None, gradients.dx, *gradients.sums
