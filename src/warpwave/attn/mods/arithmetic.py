"""PyTorch's arithmetic where Triton's differs or is missing. Emitted code calls these, under Gluon too."""

import triton
import triton.language as tl

from warpwave.layers.tanh import tanh as tanh


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    quotient = x // y
    left = x - quotient * y
    return tl.where((left != 0) & ((left ^ y) < 0), quotient - 1, quotient)


@triton.jit
def floor_divide_by(x: tl.tensor, factor: tl.tensor, shift: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """For int32 by a `Divisor`. Below 0, x // n is ~(~x // n)."""
    sign = x >> 31 if SIGNED else 0
    product = (x ^ sign).to(tl.uint32).to(tl.uint64) * factor.to(tl.uint32).to(tl.uint64)
    return (product >> shift.to(tl.uint64)).to(tl.int32) ^ sign


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    left = x % y
    return tl.where((left != 0) & ((left < 0) != (y < 0)), left + y, left)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Rounded correctly, so that a whole quotient survives `floor`."""
    x, y = tl.broadcast(x, y)
    return tl.div_rn(x, y)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    signed = tl.where(tl.floor(y * 0.5) * 2 == y, size, tl.where(tl.floor(y) == y, -size, float("nan")))
    return tl.where(x < 0, signed, size)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of the sum."""
    total = 1 + x
    return tl.where(total == 1, x, tl.log(total) * tl.where(x > 1, 1.0, x / (total - 1)))


@triton.jit
def quick_tanh(x: tl.tensor) -> tl.tensor:
    """One NVIDIA instruction, as exact as float16."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1)
