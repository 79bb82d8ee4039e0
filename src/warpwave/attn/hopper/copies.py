"""Copies between global and shared memory by the tensor memory accelerator (TMA), stopped at a sequence's end.

TMA knows only the bounds of a tensor's axes. So each tensor is described by five: (wrap, plane, end, row, dim).
`plane` picks the batch row and head. `end` and `row` both step by one row: `end` goes to the sequence's end, and `row`,
which is FAR long, counts up to it, so a copy runs off that axis exactly where the sequence stops. Past there loads
give zeros and stores write nothing. `wrap` takes the surplus FAR rows off again, by overflowing the 64-bit address.
Moving the origin back instead faults: for elements out of bounds the hardware reads the origin.
"""

import functools
import math
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from warpwave.attn.hopper import pieces
from warpwave.attn.operands import Strides
from warpwave.attn.problem import Axes
from warpwave.attn.tiles.sequence import Tile
from warpwave.runtime import pipeline
from warpwave.runtime.launch import Box
from warpwave.runtime.pipeline import Cursor, Ring
from warpwave.runtime.renamed import reinterpret, tma_add, tma_load, tma_store

FAR = gl.constexpr(2**30)
SLAB = gl.constexpr(64)
"""The columns of one copy: 128 bytes, as wide as the swizzle."""


class Planes(NamedTuple):
    """The steps along `plane` that one batch row and one head take."""

    batch: int
    head: int


class Tensor(NamedTuple):
    descriptor: gl.tensor
    planes: Planes


class Tailed(NamedTuple):
    """For `fetch`."""

    whole: Tensor
    tail: gl.tensor  # a descriptor of the same tensor with a narrow box, or None


class Source(NamedTuple):
    """One head of one sequence, in any tensor."""

    batch: gl.tensor
    head: gl.tensor
    start: gl.tensor
    length: gl.tensor


def describe(shape: Axes, strides: Strides, rows: int, width: int, bits: int = 16) -> tuple[Box, Planes]:
    """For copies of [rows, width] blocks. `strides` count in eights."""
    plane = math.gcd(strides.batch, strides.head) or 1
    planes = Planes(strides.batch // plane, strides.head // plane)
    count = (shape.batch - 1) * planes.batch + (shape.head - 1) * planes.head + 1
    if count >= 2**31:
        raise NotImplementedError(
            f"hopper cannot address a tensor with strides this large: {shape}; try backend='portable'"
        )
    far, row = FAR.value, 8 * strides.row
    extents, steps = (far + 1, count, shape.row + 1, far, shape.dim), (2**64 // far - row, 8 * plane, row, row, 1)
    return Box(extents, steps, (1, 1, 1, rows, width), _layout(bits)), planes


@functools.cache
def _layout(bits: int) -> Any:
    return gl.NVMMASharedLayout(128, bits, rank=5)


@gluon.jit
def queries_of(tile: Tile, head: gl.tensor) -> Source:
    return Source(tile.batch, head, tile.q_start, tile.q_len)


@gluon.jit
def keys_of(tile: Tile, head: gl.tensor) -> Source:
    return Source(tile.batch, head, tile.kv_start, tile.kv_len)


@gluon.jit
def load(tensor: Tensor, source: Source, first: gl.tensor, block: gl.tuple, ring: Ring, at: Cursor) -> None:
    """Start to copy a block from position `first`. Columns past the head dim are zeros too."""
    for i in gl.static_range(len(block)):
        corner, full = _corner(tensor, source, first, i * block[i].shape[1]), ring.full.index(at.slot)
        tma_load(tensor.descriptor, corner, full, _as_block(block[i], tensor.descriptor))


@gluon.jit
def fetch(
    tensor: Tailed,
    source: Source,
    first: gl.tensor,
    buffers: gl.tensor,
    ring: Ring,
    at: Cursor,
    WIDTH: gl.constexpr,
    TAIL: gl.constexpr,
) -> None:
    """Acquire a slot and `load` it. Unless `TAIL` is 0, the last copy has only that many columns.

    TMA takes as long over a zero as over a value, and longer where the two meet inside 32 bytes. So the columns past
    the head dim are left as `clear_tails` made them.
    """
    ROWS: gl.constexpr = buffers.shape[1]
    EACH: gl.constexpr = buffers.shape[2] // SLAB
    pipeline.acquire(ring, at)
    pipeline.expect(ring, at, 2 * ROWS * (WIDTH - SLAB + TAIL if TAIL else WIDTH))
    block = pieces.block(buffers, at.slot, WIDTH)
    if TAIL:
        for i in gl.static_range(WIDTH // SLAB):
            descriptor = tensor.tail if i == WIDTH // SLAB - 1 else tensor.whole.descriptor
            slabs = reinterpret(block[i // EACH], descriptor.dtype, [EACH, 1, 1, 1, ROWS, SLAB], descriptor.layout)
            corner = _corner(tensor.whole, source, first, i * SLAB)
            tma_load(descriptor, corner, ring.full.index(at.slot), slabs.index(i % EACH))
    else:
        load(tensor.whole, source, first, block, ring, at)


@gluon.jit
def clear_tails(buffers: gl.tensor, WIDTH: gl.constexpr) -> None:
    """For `fetch`, ahead of the roles."""
    ROWS: gl.constexpr = buffers.shape[1]
    zeros = gl.zeros([ROWS, SLAB], buffers.dtype, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
    for slot in range(buffers.shape[0] * buffers.shape[2] // WIDTH):
        pieces.cut(pieces.block(buffers, slot, WIDTH), WIDTH - SLAB, SLAB).store(zeros)
    fence_async_shared()


@gluon.jit
def store(tensor: Tensor, source: Source, first: gl.tensor, block: gl.tuple, x: gl.tuple) -> None:
    """Start to write `x` at position `first`. `block` is busy until `tma.store_wait`."""
    for i in gl.static_range(len(x)):
        _store_part(tensor, source, first, block[pieces.before(x.type, i) // block[0].shape[1]], x, i)


@gluon.jit
def store_through(tensor: Tensor, source: Source, first: gl.tensor, buffer: gl.tensor, x: gl.tuple) -> None:
    """Like `store`, but through one buffer, which may be narrower than `x` and is then used again and again."""
    if x[0].shape[1] > buffer.shape[1]:
        halves: gl.tuple = ()
        for i in gl.static_range(len(x)):
            halves += pipeline.halves(x[i]) if x[i].shape[1] > buffer.shape[1] else (x[i],)
        store_through(tensor, source, first, buffer, halves)
    else:
        for i in gl.static_range(len(x)):
            if i > 0 and pieces.before(x.type, i) % buffer.shape[1] == 0:
                tma.store_wait(0)
                tl.debug_barrier()  # Only the thread that started the copy has waited for it.
            _store_part(tensor, source, first, buffer, x, i)


@gluon.jit
def _store_part(
    tensor: Tensor, source: Source, first: gl.tensor, buffer: gl.tensor, x: gl.tuple, PART: gl.constexpr
) -> None:
    """The copy starts with the buffer's last part. What no part fills lies past the head dim, so is not copied."""
    INSIDE: gl.constexpr = pieces.before(x.type, PART) % buffer.shape[1]
    pieces.cut((buffer,), INSIDE, x[PART].shape[1]).store(x[PART].to(buffer.dtype))
    if len(x) == PART + 1 or INSIDE + x[PART].shape[1] == buffer.shape[1]:
        fence_async_shared()
        corner = _corner(tensor, source, first, pieces.before(x.type, PART) - INSIDE)
        tma_store(tensor.descriptor, corner, _as_block(buffer, tensor.descriptor))


@gluon.jit
def add(tensor: Tensor, source: Source, first: gl.tensor, column: gl.tensor, buffer: gl.tensor, x: gl.tensor) -> None:
    """Like `store`, but adds atomically."""
    pieces.cut((buffer,), 0, x.shape[1]).store(x)
    fence_async_shared()
    tma_add(tensor.descriptor, _corner(tensor, source, first, column), _as_block(buffer, tensor.descriptor))


@gluon.jit
def _corner(tensor: Tensor, source: Source, first: gl.tensor, column: gl.tensor) -> gl.tuple:
    plane = source.batch * tensor.planes.batch + source.head * tensor.planes.head
    return gl.to_tensor(FAR), plane, source.start + source.length, FAR - source.length + first, gl.to_tensor(column)


@gluon.jit
def _as_block(buffer: gl.tensor, descriptor: gl.tensor) -> gl.tensor:
    return reinterpret(buffer, descriptor.dtype, descriptor.block_shape, descriptor.layout)
