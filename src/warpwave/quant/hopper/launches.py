"""The launches of the hopper backend. Each kernel's signature lists its buffers."""

import dataclasses

from triton.experimental.gluon import language as gl

from warpwave.quant.hopper.matrix import hopper_quant_matrix
from warpwave.quant.hopper.vector import hopper_quant_vector
from warpwave.quant.plan import Plan
from warpwave.quant.problem import BLOCK, STRIP, cdiv
from warpwave.quant.shared.operands import Sizes, Spec
from warpwave.runtime.launch import Box, Launch, contiguous_strides, launch_options

_LOADER_REGISTERS = 32


def product(plan: Plan, spec: Spec, sizes: Sizes) -> Launch:
    return (_vector if plan.tiles.kernel == "vector" else _matrix)(plan, spec, sizes)


def _vector(plan: Plan, spec: Spec, sizes: Sizes) -> Launch:
    warps = plan.tiles.warps
    width = max(1 << (sizes.blocks * BLOCK - 1).bit_length(), spec.depth * BLOCK, 256 * warps)
    spec = dataclasses.replace(spec, width=width)
    registers = 160 if width <= 2**14 else 255  # Small kernels fit beside it.
    chosen = launch_options(True, num_warps=warps, maxnreg=registers)
    return Launch(hopper_quant_vector, min(sizes.strips, plan.target.units), (sizes,), spec, chosen)


def _matrix(plan: Plan, spec: Spec, sizes: Sizes) -> Launch:
    strips = spec.outputs // STRIP
    words, pairs = (sizes.strips, sizes.blocks * STRIP, 16), (sizes.strips, sizes.groups * STRIP)
    boxes = (
        Box((sizes.rows, sizes.inputs * 8), (sizes.stride * 8, 1), (spec.rows, BLOCK), gl.NVMMASharedLayout(128, 16)),
        Box(words, contiguous_strides(words), (strips, STRIP, 16), gl.NVMMASharedLayout(64, 32, rank=3)),
        Box(pairs, contiguous_strides(pairs), (strips, STRIP), gl.NVMMASharedLayout(0, 32)),
    )
    # A small tile leaves half of the registers for another program: the next launch's, which fills its ring.
    mean = 80 if spec.rows * spec.outputs <= 64 * 128 else 168
    spec = dataclasses.replace(spec, registers=(3 * mean - _LOADER_REGISTERS) // 16 * 8)
    chosen = launch_options(True, num_warps=4, maxnreg=mean)
    return Launch(hopper_quant_matrix, _programs(sizes.tiles, plan), (sizes,), spec, chosen, boxes)


def _programs(items: int, plan: Plan) -> int:
    """The fewest that need no more turns than a full GPU would."""
    return cdiv(items, cdiv(items, plan.target.units * plan.tiles.resident))
