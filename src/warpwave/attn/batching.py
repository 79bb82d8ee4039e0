"""The vmap rule of both attention ops: the mapped axis joins the heads, which works in every layout."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn.problem import Indices
from warpwave.layers.mapping import one_at_a_time


def mapped(
    op: Callable[..., Any],
    size: int,
    in_dims: Sequence[Any],
    args: Sequence[Any],
    inputs: str,
    outputs: str,
    one_by_one: bool,
) -> tuple[list[Tensor], list[int]]:
    """Run `op` on `size` problems; returns its results and the mapped axis of each.

    `inputs` and `outputs` have a letter a tensor: "x" for one in the call's layout, "r" for one shaped like the LSE.
    The inputs are followed by the `Indices`, the extras and the layout. Problems go `one_by_one` if anything depends
    on the number of a head, and also if they differ in their `Indices`.
    """
    count = len(inputs)
    if size == 0:
        raise ValueError("vmap cannot map attention over an axis of size 0")
    if one_by_one or any(dim is not None for dim in in_dims[count : count + len(Indices._fields)]):
        results = [op(*one) for one in one_at_a_time(args, in_dims, size)]
        return [torch.stack(x) for x in zip(*results, strict=True)], [0] * len(results[0])

    layout = args[count + len(Indices._fields) + 1]
    head_axis = {"x": layout.find("h"), "r": 0 if layout == "thd" else 1}

    def fold(x: Tensor, dim: int | None, axis: int) -> Tensor:
        x = x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        return x.movedim(0, axis).flatten(axis, axis + 1)

    folded = (
        x if x is None else fold(x, dim, head_axis[kind]) for x, dim, kind in zip(args, in_dims, inputs, strict=False)
    )
    axes = [head_axis[kind] for kind in outputs]
    return [x.unflatten(axis, (size, -1)) for x, axis in zip(op(*folded, *args[count:]), axes, strict=True)], axes
