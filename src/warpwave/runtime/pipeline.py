"""For Gluon kernels: rings of shared-memory slots between warps, and the layouts of a warpgroup's products."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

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


@gluon.constexpr_function
def accumulator(columns: gl.constexpr) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def left_operand(columns: gl.constexpr) -> gl.DotOperandLayout:
    """For a product whose result has this many columns."""
    return gl.DotOperandLayout(0, accumulator(columns), 2)


@gluon.jit
def narrow(x: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """`x.to(DTYPE)` in pairs. LLVM converts one value at a time if the result is widened again."""
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CONVERT, "=r,r,r", [x], dtype=DTYPE.value, is_pure=True, pack=2)


@gluon.jit
def halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The left and the right. No value changes threads."""
    return x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute(0, 2, 1).split()


@gluon.jit
def buffers(dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(dtype, [SLOTS, ROWS, COLUMNS], gl.NVMMASharedLayout(128, dtype.primitive_bitwidth))


@gluon.jit
def mailboxes(SLOTS: gl.constexpr) -> gl.tensor:
    """One int32 a slot, for `post` and `receive`."""
    return gl.allocate_shared_memory(gl.int32, [SLOTS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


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
def unhoisted(slot: gl.tensor, moving: Cursor) -> gl.tensor:
    """`slot`, made to look as if it changed with a cursor.

    Otherwise the address of each step of a product with its buffer is worked out ahead of the loop, and they spill.
    """
    return slot + (moving.slot >> 8)


@gluon.jit
def acquire(ring: Ring, at: Cursor) -> None:
    """A writer waits until every reader has let the slot go."""
    mbarrier.wait(ring.free.index(at.slot), at.phase ^ 1)


@gluon.jit
def _arrive(barrier: gl.tensor) -> None:
    # One thread arrives for the whole role, so its other warps must have got here too. Gluon's own name for this
    # barrier changes between releases.
    tl.debug_barrier()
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
def release_both(ring: Ring, at: Cursor, other: Ring, other_at: Cursor) -> None:
    """Behind one barrier."""
    release(ring, at)
    mbarrier.arrive(other.free.index(other_at.slot))


@gluon.jit
def skip(ring: Ring, at: Cursor) -> None:
    """Let a slot go unread. The wait keeps this reader from arriving twice in one phase."""
    wait(ring, at)
    release(ring, at)


@gluon.jit
def post(mailboxes: gl.tensor, ring: Ring, at: Cursor, value: gl.tensor) -> None:
    """Acquire a slot, and leave a number for its readers to `receive` once it is published."""
    acquire(ring, at)
    mailboxes.index(at.slot).store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def receive(mailboxes: gl.tensor, ring: Ring, at: Cursor) -> gl.tensor:
    wait(ring, at)
    return gl.max(mailboxes.index(at.slot).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def expect(ring: Ring, at: Cursor, BYTES: gl.constexpr) -> None:
    """Publish the slot once copies have brought this many bytes."""
    mbarrier.expect(ring.full.index(at.slot), BYTES)
