"""From the packed form to numbers, with no conversion instruction.

A code put into the low bits of a float whose last place is 1 gives a power of two plus the code. The zero point is
made the same way, so their difference is exact.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from warpwave.quant.shared.operands import Sizes


class Weights(NamedTuple):
    """Pointers to some outputs' first block and first group. Their last axis has size 1."""

    lanes: tl.tensor
    pairs: tl.tensor
    groups: tl.tensor


@triton.jit
def weights_of(
    words: tl.tensor,
    pairs: tl.tensor,
    groups: tl.tensor,
    first: tl.tensor,
    within: tl.tensor,
    sizes: Sizes,
    SPEC: tl.constexpr,
) -> Weights:
    """For outputs `first + within`, where `first` starts a strip. Those past the last strip repeat it."""
    LANE: tl.constexpr = tl.int32 if SPEC.bits == 8 else tl.int16 if SPEC.bits == 4 else tl.uint8
    PITCH: tl.constexpr = 48 if SPEC.bits == 3 else 32
    strip, more = (first // 16).to(tl.int64), tl.minimum(within // 16, sizes.strips - 1 - first // 16)
    lanes = words.to(tl.pointer_type(LANE)) + strip * sizes.blocks * (16 * PITCH)
    pairs += strip * sizes.groups * 16
    return Weights(
        lanes + (more * sizes.blocks * 16 + within % 16) * PITCH,
        pairs + (more * sizes.groups * 16 + within % 16),
        pairs if groups is None else groups,  # Triton cannot return None.
    )


@triton.jit
def load_lanes(weights: Weights, block: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, 32)
    if SPEC.bits == 3:
        at = weights.lanes + block * (16 * 48)
        high = tl.load(at + (32 + lane // 2)).to(tl.int32) >> lane % 2 * 4
        return tl.load(at + lane).to(tl.int32) | high << 8
    else:
        return tl.load(weights.lanes + (block * (16 * 32) + lane))


@triton.jit
def load_pairs(weights: Weights, block: tl.tensor, PLANE: tl.constexpr, sizes: Sizes, SPEC: tl.constexpr) -> tl.tensor:
    """The pair of each code in a plane. The last axis has size 1 if they are all in one group."""
    first, lane = block * 128 + PLANE * 32, tl.arange(0, 32)
    if SPEC.group_size == 0:
        group = tl.load(weights.groups + (first + lane), mask=first + lane < sizes.inputs * SPEC.unit, other=0)
        return tl.load(weights.pairs + group * 16)
    elif SPEC.group_size % 32 == 0:
        return tl.load(weights.pairs + first // SPEC.group_size * 16)
    elif SPEC.group_size == 16:
        return tl.where(lane < 16, tl.load(weights.pairs + first), tl.load(weights.pairs + (first + 16)))
    else:
        return tl.load(weights.pairs + (first + lane) // SPEC.group_size * 16)


@triton.constexpr_function
def run_of(group_size: int) -> int:
    """Neighbouring planes of a block that always lie in one group, or 0 if a plane may span two."""
    return next((planes for planes in (4, 2, 1) if group_size and group_size % (32 * planes) == 0), 0)


@triton.jit
def scale_of(pair: tl.tensor) -> tl.tensor:
    return (pair & -256).to(tl.float32, bitcast=True)


@triton.jit
def centred(lanes: tl.tensor, pair: tl.tensor, PLANE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Each code of a plane less its zero point, in float32."""
    lanes = lanes.to(tl.int32)
    if SPEC.bits == 3:
        code = lanes >> 2 * PLANE & 3 | lanes >> 6 + PLANE & 4
    elif SPEC.bits == 8:
        code = lanes >> 8 * PLANE & 255
    else:  # These stay where they are, under a smaller power of two.
        code = lanes & (2**SPEC.bits - 1) << SPEC.bits * PLANE
    PLACE: tl.constexpr = SPEC.bits * PLANE if SPEC.bits == 2 or SPEC.bits == 4 else 0
    POWER: tl.constexpr = (150 - PLACE) << 23
    return (code | POWER).to(tl.float32, bitcast=True) - ((pair & 255) << PLACE | POWER).to(tl.float32, bitcast=True)


@triton.jit
def centred_as(
    lanes: tl.tensor, pair: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """`centred`, which every dtype holds exactly. AMD gets no bfloat16 arithmetic: most targets have none."""
    if SPEC.bits == 4 and (DTYPE.is_fp16() or (DTYPE.is_bf16() and SPEC.ptx)):
        POWER: tl.constexpr = 0x6400 if DTYPE.is_fp16() else 0x4300
        zero = (pair & 255 | POWER).to(tl.int16).to(DTYPE, bitcast=True)
        if SPEC.ptx:
            code = tl.inline_asm_elementwise(_two_nibbles(PLANE, POWER), "=r,r", [lanes], zero.dtype, True, pack=2)
        else:
            code = (lanes >> 4 * PLANE & 15 | POWER).to(DTYPE, bitcast=True)
        return code - zero
    elif DTYPE.is_bf16():
        return (centred(lanes, pair, PLANE, SPEC).to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        return centred(lanes, pair, PLANE, SPEC).to(DTYPE)


@triton.constexpr_function
def _two_nibbles(plane: int, power: int) -> str:
    return f"{{ .reg .b32 t; shr.u32 t, $1, {4 * plane}; lop3.b32 $0, t, 0x000f000f, {power * 0x10001}, 0xea; }}"
