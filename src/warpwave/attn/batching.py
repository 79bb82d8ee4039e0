"""The vmap rule of both attention ops: the mapped axis joins the heads, which works in every layout."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn.problem import Indices


def mapped(
    op: Callable[..., Any], size: int, in_dims: Sequence[int | None], args: Sequence[Any], inputs: str, outputs: str
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """Run `op` on `size` problems; returns its results and the mapped axis of each.

    `inputs` and `outputs` have a letter a tensor: "x" for one in the call's layout, "r" for one shaped like the LSE.
    The inputs are followed by the `Indices` and then the layout.
    """
    count = len(inputs)
    if size == 0:
        raise ValueError("vmap cannot map attention over an axis of size 0")
    if any(dim is not None for dim in in_dims[count:]):  # Heads cannot differ in their sequences or masks.
        picked = (
            [x if dim is None else x.select(dim, i) for x, dim in zip(args, in_dims, strict=True)] for i in range(size)
        )
        results = zip(*(op(*one) for one in picked), strict=True)
        return tuple(map(torch.stack, results)), (0,) * len(outputs)

    layout = args[count + len(Indices._fields)]
    head_axis = {"x": layout.find("h"), "r": 0 if layout == "thd" else 1}

    def fold(x: Tensor, dim: int | None, axis: int) -> Tensor:
        x = x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        return x.movedim(0, axis).flatten(axis, axis + 1)

    folded = (
        x if x is None else fold(x, dim, head_axis[kind]) for x, dim, kind in zip(args, in_dims, inputs, strict=False)
    )
    axes = tuple(head_axis[kind] for kind in outputs)
    return tuple(x.unflatten(axis, (size, -1)) for x, axis in zip(op(*folded, *args[count:]), axes, strict=True)), axes
