"""The hyperbolic tangent in a kernel, as exact as float32 on every target. It serves Gluon too."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1))
