"""From tensors to results: checking and choosing a backend once for each signature, then running it."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpwave.layers.layout import axes
from warpwave.layers.rotary import checks, problem, reference
from warpwave.layers.rotary.problem import NO_EXTENTS, PADDING, Extents, Setting
from warpwave.layers.rows import may_read_values
from warpwave.runtime import backends, queues

Rotation = Callable[[Tensor, Tensor, Tensor, Tensor, Extents, Setting], tuple[Tensor, Tensor]]
_slot: Callable[..., list[Rotation]] = queues.slots()


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, extents: Extents, setting: Setting) -> tuple[Tensor, Tensor]:
    """New contiguous tensors. This is on every call's path, so it only builds a flat cache key."""
    kinds = (
        None if extents is NO_EXTENTS else tuple([x if x is None else (x.shape, x.dtype, x.device) for x in extents])
    )
    known = _slot(
        setting, kinds, backends.setting(),
        q.shape, q.stride(), q.dtype, q.device, q.data_ptr() % 16,
        k.shape, k.stride(), k.dtype, k.device, k.data_ptr() % 16,
        cos.shape, cos.stride(), cos.dtype, cos.device, cos.data_ptr() % 16,
        sin.shape, sin.stride(), sin.dtype, sin.device, sin.data_ptr() % 16,
    )  # fmt: skip
    if not known:
        known.append(_prepare(q, k, cos, sin, extents, setting))
    if kinds is not None and not setting.transposed and may_read_values(q.device):
        _check_values(q, k, len(cos), extents, setting)
    return known[0](q, k, cos, sin, extents, setting)


def validate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, extents: Extents, setting: Setting) -> None:
    """Serves fake tensors with symbolic shapes too."""
    if not checks.fits(q, k, extents, setting.layout):
        shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)}"
        raise ValueError(f"{shapes} and their sequences do not fit each other in layout {setting.layout!r}")
    checks.check_tables(cos, sin, q.shape[-1], q.device)


def _prepare(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, extents: Extents, setting: Setting) -> Rotation:
    validate(q, k, cos, sin, extents, setting)
    q_shape, k_shape = axes(setting.layout, q.shape), axes(setting.layout, k.shape)
    problem.check_known_positions(len(cos), q_shape, k_shape, extents, setting)
    sequences = problem.count_sequences(*extents[:2]) if setting.layout == "thd" else q_shape.batch
    if not backends.runs_kernels(setting.backend, queues.queue_of(q.device).target):
        return reference.rotate
    if 0 in (q.numel(), k.numel(), cos.numel(), sequences):  # There is nothing to launch on.
        return reference.rotate
    return _fused(q, k, cos, sin, sequences if any(x is not None for x in extents) else None, setting)


def _fused(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sequences: int | None, setting: Setting) -> Rotation:
    """One launch, and before it one more if there are `sequences` to find positions in."""
    from warpwave.layers.rotary.portable import rotate_launch  # These need Triton.
    from warpwave.layers.rotary.positions import positions_launch

    device, queue = q.device, queues.queue_of(q.device)
    q_array, k_array, cos_array, sin_array = ((tuple(x.shape), x.stride()) for x in (q, k, cos, sin))
    turn = queue.bind(rotate_launch(q_array, k_array, cos_array, sin_array, setting, queue.target))
    new_q, new_k = (queues.allocator(device, tuple(x.shape), x.dtype) for x in (q, k))
    if sequences is not None:
        q_shape, k_shape = axes(setting.layout, q.shape), axes(setting.layout, k.shape)
        number = queue.bind(positions_launch(q_shape, k_shape, sequences, setting))
        new_positions = queues.allocator(device, (q_shape.batch, q_shape.row + k_shape.row), torch.int64)

    def run(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, extents: Extents, _: Setting) -> tuple[Tensor, Tensor]:
        stream = queue.stream()
        if stream is None:
            with torch.cuda.device(device):
                return run(q, k, cos, sin, extents, setting)
        positions, results = None, (new_q(), new_k())
        if sequences is not None:
            positions = new_positions()
            number(stream, positions, *[x if x is None else x.contiguous() for x in extents])
        turn(stream, q, k, *results, cos, sin, positions)
        return results

    return run


def _check_values(q: Tensor, k: Tensor, table_rows: int, extents: Extents, setting: Setting) -> None:
    q_positions, k_positions = reference.positions(q, k, extents, setting)
    for what, positions in (("key", k_positions), ("query", q_positions)):
        real = positions[positions != PADDING]
        if len(real):
            problem.check_positions(table_rows, what, int(real.min()), int(real.max()))
