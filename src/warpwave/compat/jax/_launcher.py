"""Running a `Launch` from JAX, whose arrays cannot be written to.

XLA hands a kernel its inputs and then its results. So each launch goes through an entry point that takes its buffers in
that order, and inlines the kernel.
"""

import dataclasses
from typing import Any

import jax
from jax import ShapeDtypeStruct

from warpwave.compat.jax import _entry, _xla
from warpwave.compat.jax._sharding import varying_alike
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
        from warpwave.compat.jax import _interpreted  # This needs torch.

        results = _interpreted.call(entry, target, arrays, shapes, updated)
    else:
        boxes = {places[i]: box for i, box in enumerate(launch.boxes)}
        results = _xla.call(entry, target, boxes, arrays, shapes, updated)
    for buffer, value in zip(written, varying_alike(results, arrays), strict=True):
        buffer.value = value
