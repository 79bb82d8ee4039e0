"""The op that maps a mask function: one byte of `SEEN` and `HIDDEN` for each square cell of scores."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import execute
from warpwave.attn.mods.evaluate import Evaluation
from warpwave.attn.mods.graph import Graph
from warpwave.attn.mods.limits import validate_limits
from warpwave.attn.mods.program import Program, compose
from warpwave.attn.operands import CELL, HIDDEN, SEEN, cdiv
from warpwave.attn.variant import Array, Extent, Variant, validate_extras
from warpwave.runtime import backends, queues

_CELLS_AT_ONCE = 64


@torch.library.custom_op(
    "warpwave::classify_cells",
    mutates_args=(),
    schema="(Tensor on, Tensor[] tensors, str text, SymInt[] ints, float[] floats, SymInt[] shape) -> Tensor",
)
def classify(
    on: Tensor, tensors: list[Tensor], text: str, ints: Sequence[int], floats: Sequence[float], shape: Sequence[int]
) -> Tensor:
    """(batch, heads, cells of queries, cells of keys), on the device of `on`; 1 along an axis that is not read."""
    cells, arrays = _new_cells(on, tensors, text, ints, floats, shape), tuple(map(execute.array, tensors))
    variant = Variant(" ".join(["mask_fn"] * len(arrays)), mask=text, mask_ints=(*ints,), mask_floats=(*floats,))
    if cells.numel():
        _prepare(variant, arrays, Extent(*cells.shape[:2], *shape[2:]), on.device, backends.setting())(cells, tensors)
    return cells


def _new_cells(on: Tensor, tensors: list[Tensor], text: str, ints: Any, floats: Any, shape: Sequence[int]) -> Tensor:
    for x in tensors:
        if x.device != on.device:
            raise ValueError(f"a tensor captured by mask_fn is on device {x.device}; it must be on {on.device}")
    graph = Graph()
    read = graph.reads(graph.parse(text, graph.argument("score"), (0, 0, 0), [execute.array(x).dtype for x in tensors]))
    planes = (shape[0] if "b" in read else 1, shape[1] if "h" in read else 1)
    return on.new_empty((*planes, *((n + CELL - 1) // CELL for n in shape[2:])), dtype=torch.uint8)


classify.register_fake(_new_cells)


@queues.cached
def _prepare(
    variant: Variant, arrays: tuple[Array, ...], extent: Extent, device: torch.device, setting: object
) -> Callable[[Tensor, Sequence[Tensor]], None]:
    validate_extras(variant, arrays, extent, str(device))
    program, queue = compose(variant, arrays), queues.queue_of(device)
    validate_limits(program, variant, arrays, extent)
    if not backends.runs_kernels(None, queue.target):
        return functools.partial(_in_torch, program, extent)
    from warpwave.attn.tiles.lists import cells_launch  # Needs Triton.

    run = queue.bind(cells_launch(program, arrays, extent))

    def launch(cells: Tensor, tensors: Sequence[Tensor]) -> None:
        if (stream := queue.stream()) is not None:
            return run(stream, cells, tuple(tensors) or None)
        with torch.cuda.device(device):
            return launch(cells, tensors)

    return launch


def _in_torch(program: Program, extent: Extent, cells: Tensor, tensors: Sequence[Tensor]) -> None:
    assert program.mask is not None and extent.q_idx is not None and extent.kv_idx is not None
    columns = min(cells.shape[3], _CELLS_AT_ONCE)
    steps = (1, 1, max(min(_CELLS_AT_ONCE // columns, cdiv(cells.shape[2], 16)), 1), columns)
    for corner in itertools.product(*(range(0, size, step) for size, step in zip(cells.shape, steps, strict=True))):
        part = cells[tuple(slice(at, at + step) for at, step in zip(corner, steps, strict=True))][0, 0]
        b, h = (cells.new_full((1,), at, dtype=torch.int64) for at in corner[:2])
        # Positions past the end repeat the last, which changes no cell.
        q_idx, kv_idx = (
            torch.arange(at * CELL, (at + count) * CELL, device=cells.device).clamp(max=length - 1).view(count, CELL)
            for at, count, length in zip(corner[2:], part.shape, (extent.q_idx, extent.kv_idx), strict=True)
        )
        arguments = {"b": b, "h": h, "q_idx": q_idx[:, None, :, None], "kv_idx": kv_idx[:, None, :]}
        seen = Evaluation(program, tensors, arguments)[program.mask].expand(*part.shape, CELL, CELL)
        part.copy_(seen.any((2, 3)) * SEEN + ~seen.all((2, 3)) * HIDDEN)
