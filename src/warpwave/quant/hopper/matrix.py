"""Two rows of x and more. One warp copies blocks by TMA, and two warpgroups each multiply half of a tile's outputs.

The weights are the left operand: a warpgroup unpacks and scales them in registers while the other's products run.
"""

# A kernel grows its tuples, and Triton takes no annotation that would say so.
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warpwave.quant.shared import codes, work
from warpwave.quant.shared.operands import Sizes
from warpwave.runtime import pipeline
from warpwave.runtime.pipeline import Cursor, Ring
from warpwave.runtime.renamed import reinterpret, tma_load


class Stages(NamedTuple):
    x: gl.shared_memory_descriptor
    words: gl.shared_memory_descriptor
    pairs: gl.shared_memory_descriptor  # a slot for each group in a block
    ring: Ring


@gluon.jit
def hopper_quant_matrix(
    x: gl.tensor,
    words: gl.tensor,
    pairs: gl.tensor,
    groups: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    sums: gl.tensor,
    sizes: Sizes,
    SPEC: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = 4 // codes.run_of(SPEC.group_size)
    stages = Stages(
        pipeline.buffers(x.dtype, SPEC.stages, SPEC.rows, 128),
        gl.allocate_shared_memory(gl.int32, [SPEC.stages, SPEC.outputs // 16, 16, 16], words.layout),
        gl.allocate_shared_memory(gl.int32, [SPEC.stages * GROUPS, SPEC.outputs // 16, 16], pairs.layout),
        pipeline.ring(SPEC.stages, 1, 2),
    )
    gl.warp_specialize(
        [
            (_multiply, (bias, out, sums, stages, sizes, SPEC, gl.constexpr(0))),
            (_multiply, (bias, out, sums, stages, sizes, SPEC, gl.constexpr(1))),
            (_load, (x, words, pairs, stages, sizes, SPEC)),
        ],
        [4, 1],
        [SPEC.registers, 32],
    )


@gluon.jit
def _load(x: gl.tensor, words: gl.tensor, pairs: gl.tensor, stages: Stages, sizes: Sizes, SPEC: gl.constexpr) -> None:
    tile, at = work.locate(gl.program_id(0), sizes, SPEC), pipeline.start()
    early = gl.minimum(tile.end - tile.first, SPEC.stages)
    for block in range(tile.first, tile.first + early):  # These arrive while the launch before this one ends.
        _load_weights(words, pairs, tile.output, block, stages, at, SPEC)
        at = pipeline.advance(stages.ring, at)
    gdc_wait()
    if SPEC.rows <= 64:  # The next launch fits beside this one.
        gdc_launch_dependents()
    at = pipeline.start()
    for item in range(gl.program_id(0), sizes.splits * sizes.row_tiles * sizes.output_tiles, gl.num_programs(0)):
        tile = work.locate(item, sizes, SPEC)
        for block in range(tile.first, tile.end):
            if early > 0:
                early -= 1
            else:
                pipeline.acquire(stages.ring, at)
                _load_weights(words, pairs, tile.output, block, stages, at, SPEC)
            full = stages.ring.full.index(at.slot)
            tma_load(x, [tile.row, block * 128], full, stages.x.index(at.slot))
            at = pipeline.advance(stages.ring, at)
    gdc_launch_dependents()  # The next launch's requests keep memory busy from here.


@gluon.jit
def _load_weights(
    words: gl.tensor,
    pairs: gl.tensor,
    output: gl.tensor,
    block: gl.tensor,
    stages: Stages,
    at: Cursor,
    SPEC: gl.constexpr,
) -> None:
    """The slot is published once its x has come too."""
    GROUPS: gl.constexpr = 4 // codes.run_of(SPEC.group_size)
    pipeline.expect(stages.ring, at, SPEC.rows * 256 + SPEC.outputs * (64 + 4 * GROUPS))
    full = stages.ring.full.index(at.slot)
    tma_load(words, [output // 16, block * 16, 0], full, stages.words.index(at.slot))
    for i in gl.static_range(GROUPS):
        group = (block * 128 + i * (128 // GROUPS)) // SPEC.group_size
        buffer = stages.pairs.index(at.slot * GROUPS + i)
        tma_load(pairs, [output // 16, group * 16], full, buffer)


@gluon.jit
def _multiply(
    bias: gl.tensor,
    out: gl.tensor,
    sums: gl.tensor,
    stages: Stages,
    sizes: Sizes,
    SPEC: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = SPEC.outputs // 128  # of 64 outputs, for each warpgroup
    # With few rows it is less work to scale a block's sums than its weights.
    LATE: gl.constexpr = SPEC.rows <= 32 and SPEC.group_size >= 128
    at = pipeline.start()
    for item in range(gl.program_id(0), sizes.splits * sizes.row_tiles * sizes.output_tiles, gl.num_programs(0)):
        tile = work.locate(item, sizes, SPEC)
        totals = ()
        for _part in gl.static_range(PARTS):
            totals += (gl.zeros([64, SPEC.rows], gl.float32, pipeline.accumulator(SPEC.rows)),)
        for _block in range(tile.first, tile.end):
            pipeline.wait(stages.ring, at)
            started, lefts = (), ()
            for part in gl.static_range(PARTS):
                planes, total = _unpacked(stages, at, HALF * PARTS + part, LATE, SPEC), totals[part]
                for half in gl.static_range(2):
                    left = _side_by_side(planes[2 * half], planes[2 * half + 1])
                    right = stages.x.index(at.slot).slice(64 * half, 64, dim=1).permute((1, 0))
                    total = warpgroup_mma(left, right, total, use_acc=half > 0 or not LATE, is_async=True)
                    lefts += (left,)
                started += (total,)
            done, updated = warpgroup_mma_wait(0, deps=started + lefts), ()
            for part in gl.static_range(PARTS):
                if LATE:
                    pair = _pairs(stages, at.slot, HALF * PARTS + part, pipeline.accumulator(SPEC.rows), SPEC)
                    updated += (totals[part] + done[part] * codes.scale_of(pair),)
                else:
                    updated += (done[part],)
            totals = updated
            pipeline.release(stages.ring, at)
            at = pipeline.advance(stages.ring, at)
        for part in gl.static_range(PARTS):
            output = tile.output + (HALF * PARTS + part) * 64
            _finish(out, sums, bias, totals[part], tile.split, tile.row, output, sizes, SPEC)


@gluon.jit
def _unpacked(stages: Stages, at: Cursor, PART: gl.constexpr, LATE: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """The four planes of 64 outputs' weights; unscaled if `LATE`."""
    LEFT: gl.constexpr = pipeline.left_operand(SPEC.rows)
    RUN: gl.constexpr = codes.run_of(SPEC.group_size)
    PARTS: gl.constexpr = SPEC.outputs // 64
    DTYPE: gl.constexpr = stages.x.dtype
    parts = reinterpret(stages.words, gl.int16, [SPEC.stages * PARTS, 64, 32], gl.NVMMASharedLayout(64, 16))
    lanes, planes = parts.index(at.slot * PARTS + PART).load(LEFT), ()
    for plane in gl.static_range(4):
        if plane % RUN == 0:
            pair = _pairs(stages, at.slot * (4 // RUN) + plane // RUN, PART, LEFT, SPEC)
        values = codes.centred_as(lanes, pair, plane, DTYPE, SPEC)
        planes += (values if LATE else values * codes.scale_of(pair).to(DTYPE),)
    return planes


@gluon.jit
def _pairs(stages: Stages, slot: gl.tensor, PART: gl.constexpr, LAYOUT: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """[64, 1]."""
    PARTS: gl.constexpr = SPEC.outputs // 64
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    parts = reinterpret(stages.pairs, gl.int32, [stages.pairs.shape[0] * PARTS, 64], PLAIN)
    return parts.index(slot * PARTS + PART).load(gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def _side_by_side(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.join(a, b).permute(0, 2, 1).reshape(64, 64), a.type.layout, assert_trivial=True)


@gluon.jit
def _finish(
    out: gl.tensor,
    sums: gl.tensor,
    bias: gl.tensor,
    total: gl.tensor,
    split: gl.tensor,
    first_row: gl.tensor,
    first_output: gl.tensor,
    sizes: Sizes,
    SPEC: gl.constexpr,
) -> None:
    """A total has its outputs down the first axis, so a result is turned in shared memory for wide stores."""
    ROWS: gl.constexpr = total.shape[1]
    TURNED: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    if ROWS > 64:  # By halves, and behind a branch: the addresses of all the stores at once would spill.
        low, high = pipeline.halves(total)
        _finish(out, sums, bias, low, split, first_row, first_output, sizes, SPEC)
        if first_row + ROWS // 2 < sizes.rows:
            _finish(out, sums, bias, high, split, first_row + ROWS // 2, first_output, sizes, SPEC)
    else:
        total = gl.convert_layout(total, pipeline.accumulator(ROWS), assert_trivial=True)
        row, output = _indices(first_row, first_output, ROWS, pipeline.accumulator(ROWS))
        if sizes.splits > 1:
            work.store(sums, total, split, row, output, sizes, SPEC)
        else:
            result = pipeline.narrow(work.biased(total, bias, output, sizes, SPEC), out.dtype.element_ty)
            turned_row, turned_output = _indices(first_row, first_output, ROWS, TURNED)
            work.store(out, gl.convert_layout(result, TURNED), 0, turned_row, turned_output, sizes, SPEC)


@gluon.jit
def _indices(row: gl.tensor, output: gl.tensor, ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    rows, outputs = gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT)), gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    return row + rows[None, :], output + outputs[:, None]
