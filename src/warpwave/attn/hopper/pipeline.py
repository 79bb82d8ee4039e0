"""Rings of shared-memory slots between warps, and the TMA copies that fill and drain them."""

from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from warpwave.attn.tiles.sequence import Tile

GROUP_ROWS = gl.constexpr(64)
"""Rows of the matrix products that a warpgroup makes."""


class Ring(NamedTuple):
    """Two barriers for each slot."""

    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Cursor(NamedTuple):
    """One role's place in a ring."""

    slot: gl.tensor
    phase: gl.tensor


class Source(NamedTuple):
    """One head of one sequence, in any tensor."""

    batch: gl.tensor
    head: gl.tensor
    start: gl.tensor
    length: gl.tensor


@gluon.constexpr_function
def accumulator(columns: gl.constexpr) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def left_operand(columns: gl.constexpr) -> gl.DotOperandLayout:
    """For a product whose result has this many columns."""
    return gl.DotOperandLayout(0, accumulator(columns), 2)


@gluon.jit
def buffers(dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(dtype, [SLOTS, ROWS, COLUMNS], gl.NVMMASharedLayout(128, dtype.primitive_bitwidth))


@gluon.jit
def ring(SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=WRITERS)
        mbarrier.init(free.index(slot), count=READERS)
    return Ring(full, free)


@gluon.jit
def start() -> Cursor:
    return Cursor(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def advance(ring: Ring, at: Cursor) -> Cursor:
    wraps = at.slot == ring.full.shape[0] - 1
    return Cursor(gl.where(wraps, 0, at.slot + 1), at.phase ^ wraps.to(gl.int32))


@gluon.jit
def acquire(ring: Ring, at: Cursor) -> None:
    """A writer waits until every reader has let the slot go."""
    mbarrier.wait(ring.free.index(at.slot), at.phase ^ 1)


@gluon.jit
def _arrive(barrier: gl.tensor) -> None:
    gl.thread_barrier()  # One thread arrives for the whole role, so the other warps must have got here too.
    mbarrier.arrive(barrier)


@gluon.jit
def publish(ring: Ring, at: Cursor) -> None:
    _arrive(ring.full.index(at.slot))


@gluon.jit
def wait(ring: Ring, at: Cursor) -> None:
    mbarrier.wait(ring.full.index(at.slot), at.phase)


@gluon.jit
def release(ring: Ring, at: Cursor) -> None:
    _arrive(ring.free.index(at.slot))


@gluon.jit
def skip(ring: Ring, at: Cursor) -> None:
    """Let a slot go unread. The wait keeps this reader from arriving twice in one phase."""
    wait(ring, at)
    release(ring, at)


@gluon.jit
def queries_of(tile: Tile, head: gl.tensor) -> Source:
    return Source(tile.batch, head, tile.q_start, tile.q_len)


@gluon.jit
def keys_of(tile: Tile, head: gl.tensor) -> Source:
    return Source(tile.batch, head, tile.kv_start, tile.kv_len)


@gluon.jit
def _corner(tensor: gl.tensor, source: Source, first: gl.tensor, column: gl.tensor) -> gl.tuple:
    """Coordinates at which the copy stops at the sequence's end. `launches._box` explains the axes."""
    ROWS: gl.constexpr = tensor.block_shape[3]
    rows = gl.minimum(source.length - first, ROWS)
    return source.batch, source.head, source.start + first + rows, ROWS - rows, gl.to_tensor(column)


@gluon.jit
def _as_block(buffer: gl.tensor, tensor: gl.tensor) -> gl.tensor:
    return buffer._reinterpret(tensor.dtype, tensor.block_shape, tensor.layout)


@gluon.jit
def expect(ring: Ring, at: Cursor, BYTES: gl.constexpr) -> None:
    """Publish the slot once `load`s have brought this many bytes."""
    mbarrier.expect(ring.full.index(at.slot), BYTES)


@gluon.jit
def load(tensor: gl.tensor, source: Source, first: gl.tensor, buffer: gl.tensor, ring: Ring, at: Cursor) -> None:
    """Start to copy a block from position `first`. Rows past the sequence's end, and columns past the head dim, are 0."""
    corner = _corner(tensor, source, first, 0)
    tma.async_copy_global_to_shared(tensor, corner, ring.full.index(at.slot), _as_block(buffer, tensor))


@gluon.jit
def store(tensor: gl.tensor, source: Source, first: gl.tensor, buffer: gl.tensor, x: gl.tensor) -> None:
    """Start to write `x` at position `first`, up to the sequence's end. `buffer` is busy until `tma.store_wait`."""
    buffer.store(x.to(tensor.dtype))
    fence_async_shared()
    tma.async_copy_shared_to_global(tensor, _corner(tensor, source, first, 0), _as_block(buffer, tensor))


@gluon.jit
def add(tensor: gl.tensor, source: Source, first: gl.tensor, column: gl.tensor, buffer: gl.tensor, x: gl.tensor) -> None:
    """Like `store`, but adds atomically."""
    buffer.store(x)
    fence_async_shared()
    _tma_add(tensor, _corner(tensor, source, first, column), _as_block(buffer, tensor))


@builtin
def _tma_add(tensor: Any, corner: Any, buffer: Any, _semantic: Any = None) -> None:
    """Triton has the op, but no public name for it before 3.8."""
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, tensor.handle, corner, buffer.handle)
