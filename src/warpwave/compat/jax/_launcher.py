"""Running a `Launch` from JAX, whose arrays cannot be written to.

XLA hands a kernel its inputs and then its results. So each launch goes through an entry point that takes its buffers in
that order, and inlines the kernel.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct

from warpwave.compat.jax import _entry, _host, _xla
from warpwave.compat.jax._manual import varying_alike
from warpwave.runtime.interpreter import Interpreter
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target


@dataclasses.dataclass(eq=False)
class Buffer:
    """What launches write. One that has a value is updated in place, and one that has none starts uninitialised."""

    shape: tuple[int, ...]
    dtype: str
    value: Any = None


def run(launch: Launch, target: Target, *buffers: Any) -> None:
    """Each buffer is an array, which is only read, a `Buffer`, None, or a tuple of those."""
    leaves, tree = jax.tree.flatten(buffers)
    is_new = [isinstance(x, Buffer) and x.value is None for x in leaves]
    order = sorted(range(len(leaves)), key=is_new.__getitem__)
    given, new = ([leaves[i] for i in order if is_new[i] == wanted] for wanted in (False, True))
    updated = [i for i, x in enumerate(given) if isinstance(x, Buffer)]
    written = [*new, *(given[i] for i in updated)]

    places = jax.tree.unflatten(tree, [order.index(i) for i in range(len(leaves))])
    entry = dataclasses.replace(launch, kernel=_entry.entry(launch.kernel, places, len(launch.operands)), boxes=())
    arrays = varying_alike([x.value if isinstance(x, Buffer) else x for x in given])
    shapes = [ShapeDtypeStruct(x.shape, x.dtype) for x in written]
    if target.interpreted:
        results = _interpret(entry, target, arrays, shapes, updated)
    else:
        boxes = {places[i]: box for i, box in enumerate(launch.boxes)}
        results = _xla.call(entry, target, boxes, arrays, shapes, updated)
    for buffer, value in zip(written, varying_alike(results, arrays), strict=True):
        buffer.value = value


def _interpret(
    launch: Launch, target: Target, arrays: Sequence[Array], shapes: Sequence[ShapeDtypeStruct], updated: Sequence[int]
) -> Sequence[Array]:
    def interpret(*tensors: Any) -> list[Any]:
        import torch

        new = [torch.empty(x.shape, dtype=getattr(torch, x.dtype.name)) for x in shapes[: len(shapes) - len(updated)]]
        for x in new:
            x.view(torch.uint8).fill_(0xFF)  # NaN, so that what no launch writes cannot pass for a result.
        Interpreter(target).bind(launch)(0, *tensors, *new)
        return [*new, *(tensors[i] for i in updated)]

    return _host.in_torch(interpret, shapes, *arrays)
