"""The kernel of RMSNorm, for every GPU. A program holds whole rows."""

import dataclasses

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warpwave.runtime.launch import Launch, launch_options
from warpwave.runtime.target import Target

MOST_WIDTH = 2**15
_FEWEST_VALUES = 1024  # in one program


@dataclasses.dataclass(frozen=True)
class Spec:
    width: int
    padded: int  # to a power of two
    rows: int  # of one program
    unit: int  # that the stride counts in
    early: bool


def launch(tokens: int, heads: int, width: int, stride: int, eps: float, target: Target) -> Launch:
    """For x as (tokens, heads, width), with `stride` between its tokens."""
    padded, unit = triton.next_power_of_2(width), 1 if stride % 8 else 8
    spec = Spec(width, padded, max(_FEWEST_VALUES // padded, 1), unit, target.starts_early)
    warps = min(max(spec.rows * padded // (16 * target.wave_size), 4), 1024 // target.wave_size)
    options = launch_options(spec.early, num_warps=warps)
    grid = triton.cdiv(tokens * heads, spec.rows)
    return Launch(rms_norm, grid, (tokens * heads, heads, stride // unit, eps), spec, options)


@triton.jit
def rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """`residual` and `total` are None together."""
    row = tl.program_id(0) * SPEC.rows + tl.arange(0, SPEC.rows)[:, None]
    column = tl.arange(0, SPEC.padded)[None, :]
    real, at = (row < rows) & (column < SPEC.width), row.to(tl.int64) * SPEC.width + column
    source = x + (row // heads).to(tl.int64) * stride * SPEC.unit + (row % heads * SPEC.width + column)
    if SPEC.early:
        gdc_launch_dependents()
    scale = tl.load(weight + column, mask=column < SPEC.width)  # It arrives while the launch before this one ends.
    if SPEC.early:
        gdc_wait()
    values = tl.load(source, mask=real, other=0.0)
    if residual is not None:
        added = tl.load(residual + at, mask=real, other=0.0)
        values = (values.to(tl.float32) + added.to(tl.float32)).to(values.dtype)
        tl.store(total + at, values, mask=real)
    wide = values.to(tl.float32)
    mean = tl.sum(wide * wide, 1, keep_dims=True) / SPEC.width
    tl.store(out + at, (wide * tl.rsqrt(mean + eps) * scale.to(tl.float32)).to(values.dtype), mask=real)
