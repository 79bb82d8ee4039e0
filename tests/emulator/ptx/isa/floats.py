"""Floating-point arithmetic, comparisons and choices. The approximate functions are as exact as NumPy's."""

import numpy as np

from tests.emulator.formats import flushed
from tests.emulator.ptx.isa.operands import FLOAT, as_tuple, computes, reader, writer
from tests.emulator.ptx.isa.registry import decodes
from tests.emulator.ptx.source import size_of

_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, a: np.copysign(a, sign),
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
}
_ORDERED = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_ORDERED |= {"ne": lambda a, b: (a < b) | (a > b), "num": lambda a, b: (a == a) & (b == b)}
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}


def rounded(exact, mode):
    """float64 as float32: towards zero, minus infinity or plus infinity."""
    near = exact.astype(np.float32)
    past = {"rz": np.abs(near) > np.abs(exact), "rm": near > exact, "rp": near < exact}[mode]
    return np.where(past, np.nextafter(near, np.float32({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode])), near)


@decodes(rf"(?P<name>{'|'.join(_FUNCTIONS)})(?:.rn|.approx|.full)?.{FLOAT}")
def _arithmetic(instruction, target, *sources, name, kind):
    return computes(instruction, _FUNCTIONS[name], target, kind, sources)


@decodes(rf"(?P<name>{'|'.join(_FUNCTIONS)})(?:.rn|.approx|.full|.(?P<mode>r[zmp]))?(?P<ftz>.ftz)?.f32")
def _directed_or_flushed(instruction, target, *sources, name, mode, ftz):
    function = _FUNCTIONS[name]

    def compute(*values):
        values = [flushed(x) for x in values] if ftz and name != "ex2" else values
        result = rounded(function(*(x.astype(np.float64) for x in values)), mode) if mode else function(*values)
        return flushed(result) if ftz else result

    return computes(instruction, compute, target, "f32", sources)


@decodes(rf"setp.(?P<test>{'|'.join(_ORDERED | _OPPOSITES)})(?P<ftz>.ftz)?.(?P<kind>[busf](?:16|32|64)|bf16|b?f16x2)")
def _compare(instruction, targets, *sources, test, ftz, kind):
    writes = [writer(instruction, name, "pred") for name in as_tuple(targets)]
    reads = [reader(instruction, x, kind) for x in sources]

    def step(w, on):
        a, b = (flushed(read(w.r)) if ftz else read(w.r) for read in reads)
        holds = _ORDERED[test](a, b) if test in _ORDERED else ~_ORDERED[_OPPOSITES[test]](a, b)
        for write, half in zip(writes, holds.reshape(w.count, -1).T, strict=True):
            write(w.r, half)

    return step


@decodes(r"selp.(?P<kind>[busf](?:16|32|64))")
def _select(instruction, target, *sources, kind):
    bits = f"b{8 * size_of(kind)}"
    return computes(instruction, lambda a, b, p: np.where(p, a, b), target, bits, sources, (bits, bits, "pred"))
