"""The kernels of RMSNorm, for every GPU. A program holds whole rows."""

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
    offset: float = 0.0  # that is added to the weight


def launch(tokens: int, heads: int, width: int, stride: int, eps: float, target: Target) -> Launch:
    """For x as (tokens, heads, width), with `stride` between its tokens."""
    spec = _spec(width, stride, target.starts_early)
    grid = triton.cdiv(tokens * heads, spec.rows)
    return Launch(rms_norm, grid, (tokens * heads, heads, stride // spec.unit, eps), spec, _options(spec, target))


def training_launch(rows: int, width: int, eps: float, offset: float, target: Target) -> Launch:
    """It does not start early: the launch before it may be what writes the weight."""
    spec = _spec(width, width, False, offset)
    grid = triton.cdiv(rows, spec.rows)
    return Launch(rms_norm, grid, (rows, 1, width // spec.unit, eps), spec, _options(spec, target))


def backward_launch(rows: int, width: int, eps: float, offset: float, sums: int | None, target: Target) -> Launch:
    """With `sums`, that many programs share the rows, and each writes its part of the weight's gradient."""
    spec = _spec(width, width, False, offset)
    grid = sums or triton.cdiv(rows, spec.rows)
    return Launch(rms_norm_backward, grid, (rows, grid, eps), spec, _options(spec, target))


def _spec(width: int, stride: int, early: bool, offset: float = 0.0) -> Spec:
    if width > MOST_WIDTH:
        raise NotImplementedError(f"x has {width} channels, and the kernel of RMSNorm takes {MOST_WIDTH}")
    padded = triton.next_power_of_2(width)
    return Spec(width, padded, max(_FEWEST_VALUES // padded, 1), 1 if stride % 8 else 8, early, offset)


def _options(spec: Spec, target: Target) -> dict[str, int]:
    warps = min(max(spec.rows * spec.padded // (16 * target.wave_size), 4), 1024 // target.wave_size)
    return launch_options(spec.early, num_warps=warps)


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
    normed = wide * tl.rsqrt(mean + eps) * (scale.to(tl.float32) + SPEC.offset)
    tl.store(out + at, normed.to(out.dtype.element_ty), mask=real)


@triton.jit
def rms_norm_backward(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    programs: tl.tensor,
    eps: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """`sums` is None, or has a row for each program."""
    column = tl.arange(0, SPEC.padded)[None, :]
    scale = tl.load(weight + column, mask=column < SPEC.width, other=0.0)
    total = tl.zeros((SPEC.rows, SPEC.padded), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, SPEC.rows), programs):
        row = block * SPEC.rows + tl.arange(0, SPEC.rows)[:, None]
        real, at = (row < rows) & (column < SPEC.width), row.to(tl.int64) * SPEC.width + column
        values = tl.load(x + at, mask=real, other=0.0).to(tl.float32)
        given = tl.load(grad + at, mask=real, other=0.0).to(tl.float32)
        mean = tl.sum(values * values, 1, keep_dims=True) / SPEC.width
        inverse = tl.rsqrt(tl.where(row < rows, mean + eps, 1.0))
        normed, scaled = values * inverse, given * (scale.to(tl.float32) + SPEC.offset)
        along = tl.sum(normed * scaled, 1, keep_dims=True) / SPEC.width
        tl.store(dx + at, ((scaled - normed * along) * inverse).to(dx.dtype.element_ty), mask=real)
        if sums is not None:
            total += given * normed
    if sums is not None:
        own = sums + tl.program_id(0) * SPEC.width + column
        tl.store(own, tl.sum(total, 0, keep_dims=True), mask=column < SPEC.width)
