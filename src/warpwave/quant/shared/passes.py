"""The small kernels around a product: reordering x, adding the splits' sums, and unpacking for the vendor's BLAS."""

import dataclasses

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warpwave.quant.plan import Plan
from warpwave.quant.problem import STRIP, Problem, cdiv
from warpwave.quant.shared import codes, work
from warpwave.quant.shared.operands import Sizes, Spec, describe
from warpwave.runtime.launch import Launch, launch_options

_REORDERED = 1024
_MOST_SHARED_BYTES = 2**16
_ADDED = tl.constexpr(512)


@triton.jit
def quant_reorder(x: tl.tensor, order: tl.tensor, out: tl.tensor, sizes: Sizes, SPEC: tl.constexpr) -> None:
    """`out[:, k] = x[:, order[k]]`. A program keeps `SPEC.outputs` of the order, and takes row after row.

    With a `SPEC.width` each row goes whole through shared memory, where scattered reads are several times quicker.
    """
    inputs = sizes.inputs * SPEC.unit
    parts = tl.cdiv(inputs, SPEC.outputs)
    k = tl.program_id(0) % parts * SPEC.outputs + tl.arange(0, SPEC.outputs)
    if SPEC.early:
        gdc_launch_dependents()
    source = tl.load(order + k, mask=k < inputs, other=0)
    if SPEC.early:
        gdc_wait()
    for row in range(tl.program_id(0) // parts, sizes.rows, tl.num_programs(0) // parts):
        start = x + tl.cast(row, tl.int64) * sizes.stride * SPEC.unit
        if SPEC.width:
            every = tl.arange(0, SPEC.width)
            values = tl.gather(tl.load(start + every, mask=every < inputs), source, 0)
        else:
            values = tl.load(start + source)
        tl.store(out + tl.cast(row, tl.int64) * inputs + k, values, mask=k < inputs)


@triton.jit
def quant_add(sums: tl.tensor, bias: tl.tensor, out: tl.tensor, sizes: Sizes, SPEC: tl.constexpr) -> None:
    """The splits are added in order, so a result repeats bit for bit."""
    outputs = sizes.outputs * SPEC.unit
    parts = tl.cdiv(outputs, _ADDED)
    row, output = tl.program_id(0) // parts, tl.program_id(0) % parts * _ADDED + tl.arange(0, _ADDED)
    if SPEC.early:
        gdc_launch_dependents()
        gdc_wait()
    total = tl.zeros([_ADDED], tl.float32)
    for first in range(0, sizes.splits, 8):
        for i in tl.static_range(8):  # Eight loads are in flight together.
            at = sums + ((first + i) * sizes.rows + row).to(tl.int64) * outputs + output
            total += tl.load(at, mask=(output < outputs) & (first + i < sizes.splits), other=0.0)
    work.store(out, work.biased(total, bias, output, sizes, SPEC), 0, row, output, sizes, SPEC)


@triton.jit
def quant_unpack(
    words: tl.tensor,
    pairs: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    piece: tl.tuple,
    sizes: Sizes,
    SPEC: tl.constexpr,
) -> None:
    """A piece of the weights into `out`, whose rows are whole blocks long."""
    first_strip, strips, first_block, blocks = piece
    local, block = tl.program_id(0) // blocks * SPEC.outputs, tl.program_id(0) % blocks
    within = tl.arange(0, SPEC.outputs)[:, None]
    weights = codes.weights_of(words, pairs, groups, first_strip * 16 + local, within, sizes, SPEC)
    lanes = codes.load_lanes(weights, first_block + block, SPEC)
    out += (local + within) * blocks * 128 + block * 128 + tl.arange(0, 32)
    RUN: tl.constexpr = max(codes.run_of(SPEC.group_size), 1)
    for plane in tl.static_range(4):
        if plane % RUN == 0:
            pair = codes.load_pairs(weights, first_block + block, plane, sizes, SPEC)
        values = codes.centred(lanes, pair, plane, SPEC) * codes.scale_of(pair)
        tl.store(out + plane * 32, values.to(out.dtype.element_ty), mask=local + within < strips * 16)


def reorder(problem: Problem, plan: Plan, stride: int) -> Launch:
    spec, sizes = describe(problem, plan, stride)
    inputs, target = problem.packing.inputs, plan.target
    width = max(1 << (inputs - 1).bit_length(), _REORDERED)
    if target.vendor == "amd" or width * (4 if problem.dtype == "float32" else 2) > _MOST_SHARED_BYTES:
        width, part, warps = 0, _REORDERED, 4
    elif plan.tiles.kernel == "dense" or plan.tiles.rows >= 128:
        part, warps = width, max(width // 1024, 4)
    else:  # Few rows are each shared among programs.
        part, warps = width // 4, min(max(width // 512, 4), 32)
    parts = cdiv(inputs, part)
    grid = parts * min(problem.rows, cdiv(target.units * 32 // warps, parts))
    spec = dataclasses.replace(_plain(spec), outputs=part, width=width)
    return Launch(quant_reorder, grid, (sizes,), spec, launch_options(spec.early, num_warps=warps, num_stages=1))


def add(spec: Spec, sizes: Sizes) -> Launch:
    grid = sizes.rows * cdiv(sizes.outputs * spec.unit, _ADDED.value)
    return Launch(quant_add, grid, (sizes,), _plain(spec), launch_options(spec.early, num_warps=4, num_stages=1))


def unpack(spec: Spec, sizes: Sizes, strips: range, blocks: range) -> Launch:
    piece = (strips.start, len(strips), blocks.start, len(blocks))
    grid = cdiv(len(strips) * STRIP, spec.outputs) * len(blocks)
    return Launch(quant_unpack, grid, (piece, sizes), spec, {"num_warps": 4})


def _plain(spec: Spec) -> Spec:
    """Without what these kernels ignore, so that one compilation serves every layer and tile."""
    return dataclasses.replace(spec, bits=0, group_size=0, rows=0, outputs=0, stages=0, depth=0)
