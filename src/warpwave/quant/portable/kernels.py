"""`x @ W.T` for a few rows with no matrix instruction, and for tens of rows with them."""

# A kernel grows its tuples, and Triton takes no annotation that would say so.
# mypy: disable-error-code="assignment"

import dataclasses

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warpwave.quant.plan import Plan
from warpwave.quant.problem import BLOCK, LANES
from warpwave.quant.shared import codes, work
from warpwave.quant.shared.operands import Sizes, Spec
from warpwave.runtime.launch import Launch, launch_options


@triton.jit
def quant_vector(
    x: tl.tensor,
    words: tl.tensor,
    pairs: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    sizes: Sizes,
    SPEC: tl.constexpr,
) -> None:
    """Tiles are [outputs / 8, depth, 8, 32 lanes]: a warp takes a block, and a thread's x serves the first axis."""
    tile = work.locate(tl.program_id(0), sizes, SPEC)
    within = tl.arange(0, SPEC.outputs // 8)[:, None, None, None] * 8 + tl.arange(0, 8)[None, None, :, None]
    deep = tl.arange(0, SPEC.depth)[None, :, None, None]
    weights = codes.weights_of(words, pairs, groups, tile.output, within, sizes, SPEC)
    # x is loaded once for each of the 8, which gives it the weights' layout and keeps it out of shared memory.
    lane = tl.broadcast_to(deep * 128 + tl.arange(0, 32), [1, SPEC.depth, 8, 32])
    RUN: tl.constexpr = codes.run_of(SPEC.group_size)
    totals = (tl.zeros([SPEC.outputs // 8, SPEC.depth, 8, 32], tl.float32),) * SPEC.rows
    _follow(SPEC)
    for first in tl.range(tile.first, tile.end, SPEC.depth, num_stages=SPEC.stages):
        block = tl.minimum(first + deep, sizes.blocks - 1)
        lanes = codes.load_lanes(weights, block, SPEC)
        for start in tl.static_range(0, 4, max(RUN, 1)):
            pair = codes.load_pairs(weights, block, start, sizes, SPEC)
            updated = ()
            for i in tl.static_range(SPEC.rows):
                row = x + tl.minimum(tile.row + i, sizes.rows - 1).to(tl.int64) * sizes.stride * SPEC.unit
                for plane in tl.static_range(start, start + max(RUN, 1)):
                    k = first * 128 + plane * 32 + lane
                    values = tl.load(row + k, mask=k < sizes.inputs * SPEC.unit, other=0.0).to(tl.float32)
                    if plane == start:
                        part = codes.centred(lanes, pair, plane, SPEC) * values
                    else:
                        part = tl.fma(codes.centred(lanes, pair, plane, SPEC), values, part)
                updated += (tl.fma(part, codes.scale_of(pair), totals[i]),)
            totals = updated
    output = tile.output + tl.arange(0, SPEC.outputs // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    for i in tl.static_range(SPEC.rows):
        work.finish(out, sums, bias, tl.sum(tl.sum(totals[i], 3), 1), tile.split, tile.row + i, output, sizes, SPEC)


@triton.jit
def quant_matrix(
    x: tl.tensor,
    words: tl.tensor,
    pairs: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    sizes: Sizes,
    SPEC: tl.constexpr,
) -> None:
    """The weights are the left operand, unpacked in its registers. A scale multiplies its group's float32 sum."""
    tile = work.locate(tl.program_id(0), sizes, SPEC)
    within, row = tl.arange(0, SPEC.outputs)[:, None], tl.arange(0, SPEC.rows)[None, :]
    weights = codes.weights_of(words, pairs, groups, tile.output, within, sizes, SPEC)
    x += tl.minimum(tile.row + row, sizes.rows - 1).to(tl.int64) * sizes.stride * SPEC.unit
    DTYPE: tl.constexpr = x.dtype.element_ty
    RUN: tl.constexpr = codes.run_of(SPEC.group_size)
    total = tl.zeros([SPEC.outputs, SPEC.rows], tl.float32)
    _follow(SPEC)
    for block in tl.range(tile.first, tile.end, num_stages=SPEC.stages):
        lanes = codes.load_lanes(weights, block, SPEC)
        for start in tl.static_range(0, 4, max(RUN, 1)):
            pair = codes.load_pairs(weights, block, start, sizes, SPEC)
            if RUN:
                part = tl.zeros_like(total)
                for plane in tl.static_range(start, start + RUN):
                    left = codes.centred_as(lanes, pair, plane, DTYPE, SPEC)
                    part = tl.dot(left, _plane_of(x, block, plane, sizes, SPEC), part, input_precision="ieee")
                total += part * codes.scale_of(pair)
            else:
                left = (codes.centred(lanes, pair, start, SPEC) * codes.scale_of(pair)).to(DTYPE)
                total = tl.dot(left, _plane_of(x, block, start, sizes, SPEC), total, input_precision="ieee")
    work.finish(out, sums, bias, total, tile.split, tile.row + row, tile.output + within, sizes, SPEC)


@triton.jit
def _plane_of(x: tl.tensor, block: tl.tensor, PLANE: tl.constexpr, sizes: Sizes, SPEC: tl.constexpr) -> tl.tensor:
    k = block * 128 + PLANE * 32 + tl.arange(0, 32)[:, None]
    return tl.load(x + k, mask=k < sizes.inputs * SPEC.unit, other=0.0)


@triton.jit
def _follow(SPEC: tl.constexpr) -> None:
    if SPEC.early:
        gdc_wait()
        gdc_launch_dependents()


def product(plan: Plan, spec: Spec, sizes: Sizes) -> Launch:
    kernel = quant_vector if plan.tiles.kernel == "vector" else quant_matrix
    # Such groups take a pair for each code, and every stage holds a block of them in shared memory.
    gathers = not spec.group_size or (spec.group_size % LANES and spec.group_size != 16)
    if gathers and spec.stages * spec.outputs * BLOCK * 4 >= plan.target.shared_bytes:
        spec = dataclasses.replace(spec, stages=1)
    chosen = launch_options(spec.early, num_warps=plan.tiles.warps, num_stages=spec.stages)
    return Launch(kernel, sizes.tiles, (sizes,), spec, chosen)
