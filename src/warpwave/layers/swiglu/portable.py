"""The kernel of SwiGLU, for every GPU."""

import dataclasses

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warpwave.runtime.launch import Launch, launch_options
from warpwave.runtime.target import Target

_COLUMNS = tl.constexpr(1024)


@dataclasses.dataclass(frozen=True)
class Spec:
    unit: int  # that the width counts in
    early: bool


def launch(rows: int, width: int, target: Target) -> Launch:
    """`width` is that of the result."""
    spec = Spec(1 if width % 8 else 8, target.starts_early)
    options = launch_options(spec.early, num_warps=128 // target.wave_size)
    return Launch(swiglu, rows * triton.cdiv(width, _COLUMNS.value), (width // spec.unit,), spec, options)


@triton.jit
def swiglu(x: tl.tensor, out: tl.tensor, units: tl.tensor, SPEC: tl.constexpr) -> None:
    width = units * SPEC.unit
    parts = tl.cdiv(width, _COLUMNS)
    start = (tl.program_id(0) // parts).to(tl.int64) * width
    column = tl.program_id(0) % parts * _COLUMNS + tl.arange(0, _COLUMNS)
    if SPEC.early:
        gdc_launch_dependents()
        gdc_wait()
    gate = tl.load(x + 2 * start + column, mask=column < width, other=0.0).to(tl.float32)
    up = tl.load(x + 2 * start + width + column, mask=column < width, other=0.0).to(tl.float32)
    small = tl.exp(-tl.abs(gate))  # The exponential of -gate itself would overflow.
    result = tl.where(gate < 0, gate * small, gate) / (1 + small) * up
    tl.store(out + start + column, result.to(out.dtype.element_ty), mask=column < width)
