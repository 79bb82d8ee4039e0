"""The kernels of SwiGLU, for every GPU. Where `up` is None, gate and up are the halves of each row of `gate`."""

import dataclasses

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warpwave.runtime.launch import Launch, launch_options
from warpwave.runtime.target import Target

_COLUMNS = tl.constexpr(1024)
# GELU in its tanh form is x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_LINEAR, _CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.07135481627260025)


@dataclasses.dataclass(frozen=True)
class Spec:
    unit: int  # that the width counts in
    gelu: bool
    early: bool


def launch(rows: int, width: int, gelu: bool, target: Target) -> Launch:
    """`width` is that of the result."""
    return _launch(swiglu, rows, width, Spec(1 if width % 8 else 8, gelu, target.starts_early), target)


def backward_launch(rows: int, width: int, gelu: bool, target: Target) -> Launch:
    return _launch(swiglu_backward, rows, width, Spec(1 if width % 8 else 8, gelu, False), target)


def _launch(kernel: object, rows: int, width: int, spec: Spec, target: Target) -> Launch:
    options = launch_options(spec.early, num_warps=128 // target.wave_size)
    return Launch(kernel, rows * triton.cdiv(width, _COLUMNS.value), (width // spec.unit,), spec, options)


@triton.jit
def _place(width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where this program's row of the result starts, and its columns."""
    parts = tl.cdiv(width, _COLUMNS)
    row, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    return row.to(tl.int64) * width, part * _COLUMNS + tl.arange(0, _COLUMNS)


@triton.jit
def _rows(gate: tl.tensor, up: tl.tensor, start: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if up is None:
        first, second = gate + 2 * start, gate + 2 * start + width
    else:
        first, second = gate + start, up + start
    return first, second


@triton.jit
def _sigmoid(gate: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What the activation multiplies the gate by, and that factor's slope."""
    z, rate = gate, 1.0
    if GELU:
        near = tl.minimum(tl.maximum(gate, -20.0), 20.0)  # Past this the factor is 0 or 1, and the cube may overflow.
        z, rate = near * (_LINEAR + _CUBIC * near * near), _LINEAR + 3 * _CUBIC * near * near
    small = tl.exp(-tl.abs(z))  # The exponential of -z itself would overflow.
    large = 1 / (1 + small)
    return tl.where(z < 0, small * large, large), small * large * large * rate


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, out: tl.tensor, units: tl.tensor, SPEC: tl.constexpr) -> None:
    width = units * SPEC.unit
    start, column = _place(width)
    gates, ups = _rows(gate, up, start, width)
    if SPEC.early:
        gdc_launch_dependents()
        gdc_wait()
    g = tl.load(gates + column, mask=column < width, other=0.0).to(tl.float32)
    u = tl.load(ups + column, mask=column < width, other=0.0).to(tl.float32)
    factor, _ = _sigmoid(g, SPEC.gelu)
    tl.store(out + start + column, (g * factor * u).to(out.dtype.element_ty), mask=column < width)


@triton.jit
def swiglu_backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    dgate: tl.tensor,
    dup: tl.tensor,
    units: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    width = units * SPEC.unit
    start, column = _place(width)
    gates, ups = _rows(gate, up, start, width)
    dgates, dups = _rows(dgate, dup, start, width)
    given = tl.load(grad + start + column, mask=column < width, other=0.0).to(tl.float32)
    g = tl.load(gates + column, mask=column < width, other=0.0).to(tl.float32)
    u = tl.load(ups + column, mask=column < width, other=0.0).to(tl.float32)
    factor, slope = _sigmoid(g, SPEC.gelu)
    tl.store(dgates + column, ((factor + g * slope) * u * given).to(dgate.dtype.element_ty), mask=column < width)
    tl.store(dups + column, (g * factor * given).to(dgate.dtype.element_ty), mask=column < width)
