"""One row of x, at the speed of memory.

Each program holds all of x in shared memory and takes whole strips, so no sum crosses programs. A step is `depth`
blocks of one strip, shared out among the warps. The weights wait in a ring that runs on from strip to strip.
"""

# A kernel grows its tuples, and Triton takes no annotation that would say so.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warpwave.quant.shared import codes, work
from warpwave.quant.shared.operands import Sizes
from warpwave.runtime.renamed import async_load, reinterpret

_SLOTS = gl.constexpr(7)
"""Only `SPEC.stages` are used. With the rest, a program takes over half of a multiprocessor's shared memory.

Otherwise, after a small kernel, two programs may start on one multiprocessor, and a launch takes half as long again.
"""


class Ring(NamedTuple):
    lanes: gl.shared_memory_descriptor
    pairs: gl.shared_memory_descriptor  # a slot for each group in a block


class Place(NamedTuple):
    """Where the next request starts."""

    strip: gl.tensor
    block: gl.tensor


@gluon.jit
def hopper_quant_vector(
    x: gl.tensor,
    words: gl.tensor,
    pairs: gl.tensor,
    order: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    sizes: Sizes,
    SPEC: gl.constexpr,
) -> None:
    SUM: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1, 1], [1, 16, 8])
    RUN: gl.constexpr = codes.run_of(SPEC.group_size)
    ring = Ring(
        gl.allocate_shared_memory(gl.int16, [_SLOTS, SPEC.depth, 16, 32], _plain(3)),
        gl.allocate_shared_memory(gl.int32, [SPEC.stages * 4 // RUN, SPEC.depth, 16], _plain(2)),
    )
    ROW: gl.constexpr = gl.BlockedLayout([8], [32], [gl.num_warps()], [0])
    k, inputs = gl.arange(0, SPEC.width, ROW), sizes.inputs * 8
    if order is not None:
        source = gl.load(order + k, mask=k < inputs, other=SPEC.width - 1)
    place = Place(gl.program_id(0), gl.to_tensor(0))
    for ahead in gl.static_range(SPEC.stages):  # These arrive while the launch before this one ends.
        place = _request(ring, ahead, words, pairs, place, sizes, SPEC)
    gdc_wait()
    gdc_launch_dependents()
    values = gl.load(x + k, mask=k < inputs, other=0.0)
    if order is not None:
        values = values.gather(source, 0)
    whole = gl.allocate_shared_memory(values.dtype, [SPEC.width], _plain(1), values)
    row = reinterpret(whole, values.dtype, [SPEC.width // (SPEC.depth * 128), SPEC.depth, 128], _plain(2))

    ACROSS: gl.constexpr = gl.BlockedLayout([SPEC.depth // 8, 1], [8, 4], [1, gl.num_warps()], [0, 1])
    slot = 0
    for strip in range(gl.program_id(0), sizes.strips, gl.num_programs(0)):
        total = gl.zeros([SPEC.depth, 16, 8], gl.float32, SUM)
        for step in range(gl.cdiv(sizes.blocks, SPEC.depth)):
            async_copy.wait_group(SPEC.stages - 1)
            held = _read(ring, slot, row.index(step), SUM, RUN)
            total = _accumulated(total, held, RUN, SPEC)
            place = _request(ring, slot, words, pairs, place, sizes, SPEC)
            slot = gl.where(slot == SPEC.stages - 1, 0, slot + 1)
        result = gl.sum(gl.convert_layout(gl.max(total, 2), ACROSS), 0)  # The 8 columns of a total are alike.
        output = strip * 16 + gl.arange(0, 16, gl.SliceLayout(0, ACROSS))
        work.store(out, work.biased(result, bias, output, sizes, SPEC), 0, 0, output, sizes, SPEC)


@gluon.constexpr_function
def _plain(rank: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))


@gluon.jit
def _request(
    ring: Ring, slot: gl.tensor, words: gl.tensor, pairs: gl.tensor, place: Place, sizes: Sizes, SPEC: gl.constexpr
) -> Place:
    """Start to copy one step. Blocks past a strip's end are zeros."""
    LANES: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 8, 4], [gl.num_warps(), 1, 1], [2, 1, 0])
    PAIRS: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [gl.num_warps(), 1], [1, 0])
    RUN: gl.constexpr = codes.run_of(SPEC.group_size)
    if place.strip < sizes.strips:
        strip = place.strip.to(gl.int64)
        deep = gl.arange(0, SPEC.depth, gl.SliceLayout(1, gl.SliceLayout(2, LANES)))[:, None][:, :, None]
        output = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, LANES)))[None, :][:, :, None]
        lane = gl.arange(0, 32, gl.SliceLayout(0, gl.SliceLayout(1, LANES)))[None, :][:, None, :]
        first = words.to(gl.pointer_type(gl.int16)) + (strip * sizes.blocks + place.block) * 512
        async_load(
            ring.lanes.index(slot),
            first + (deep * 512 + output * 32 + lane),
            mask=deep < sizes.blocks - place.block,
            cache_modifier=".cg",
        )
        block = place.block + gl.arange(0, SPEC.depth, gl.SliceLayout(1, PAIRS))[:, None]
        within = gl.arange(0, 16, gl.SliceLayout(0, PAIRS))[None, :]
        for i in gl.static_range(4 // RUN):
            group = block * (4 // RUN) + i if SPEC.group_size <= 128 else block // (SPEC.group_size // 128)
            async_load(
                ring.pairs.index(slot * (4 // RUN) + i),
                pairs + strip * sizes.groups * 16 + (group * 16 + within),
                mask=block < sizes.blocks,
                cache_modifier=".cg",
            )
    async_copy.commit_group()
    ends = place.block + SPEC.depth >= sizes.blocks
    return Place(place.strip + gl.where(ends, gl.num_programs(0), 0), gl.where(ends, 0, place.block + SPEC.depth))


@gluon.jit
def _read(ring: Ring, slot: gl.tensor, row: gl.tensor, SUM: gl.constexpr, RUN: gl.constexpr) -> gl.tuple:
    """A thread takes eight neighbouring lanes, and x in the same order, which is not the instruction's own."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUM, 8)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUM, 8)
    pairs, planes = (), ()
    for i in gl.static_range(4 // RUN):
        pairs += (ring.pairs.index(slot * (4 // RUN) + i).load(gl.SliceLayout(2, LEFT)),)
    for plane in gl.static_range(4):
        values = row.slice(plane * 32, 32, dim=1).load(gl.SliceLayout(2, RIGHT))
        planes += (values[:, :, None].broadcast_to([row.shape[0], 32, 8]),)
    return ring.lanes.index(slot).load(LEFT), pairs, planes


@gluon.jit
def _accumulated(total: gl.tensor, held: gl.tuple, RUN: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    lanes, pairs, planes = held
    for i in gl.static_range(4 // RUN):
        part = gl.zeros_like(total)
        for plane in gl.static_range(i * RUN, (i + 1) * RUN):
            left = codes.centred_as(lanes, pairs[i][:, :, None], plane, planes[0].dtype, SPEC)
            part = mma_v2(left, planes[plane], part)
        scale = gl.convert_layout(codes.scale_of(pairs[i]), gl.SliceLayout(2, total.type.layout), assert_trivial=True)
        total += part * scale[:, :, None]
    return total
