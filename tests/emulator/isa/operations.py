"""Arithmetic that scalar, vector and packed instructions share, as functions of arrays."""

import functools
import operator

import numpy as np

from tests.emulator import formats
from tests.emulator.formats import DTYPES, flushed, pair, saturated


def _size(a):
    return 8 * a.itemsize


def _unsigned(a):
    return a.view(f"u{a.itemsize}")


def _left(a, n):
    return a << (n & _size(a) - 1).astype(a.dtype)


def _right(a, n):
    return a >> (n & _size(a) - 1).astype(a.dtype)


def fma(a, b, c):
    return a.astype(np.longdouble if a.itemsize == 8 else np.float64) * b + c


def field(a, first, bits):
    """Some bits of `a`, with their sign if it has one."""
    spare = _size(a) - np.minimum(bits, _size(a)).astype(a.dtype)
    return np.where(bits == 0, 0, _right(_left(_right(a, first), spare), spare))


def _permute(a, b, selectors):
    a, b, selectors = np.broadcast_arrays(a, b, selectors)
    if (selectors == selectors.flat[0]).all():
        selectors = selectors[:1, :1]
    both, result = a.astype(np.uint64) << 32 | b, 0
    for place in range(0, 32, 8):
        n = selectors >> place & 255
        byte = both >> 8 * (n & 7) & 255
        if (n > 7).any():  # 8 to 11 spread a sign; 12 is zeros, and the rest are ones.
            byte = np.where(n < 8, byte, np.where(n < 12, both >> 16 * (n & 3) + 15 & 1, n > 12) * 255)
        result = result | byte << place
    return result


def _bit_planes(a):
    return _unsigned(a)[..., None] >> np.arange(_size(a), dtype=f"u{a.itemsize}") & 1


def _reversed(a):
    return (_bit_planes(a) << np.arange(_size(a), dtype=f"u{a.itemsize}")[::-1]).sum(-1).astype(a.dtype)


def _ones(a):
    return _bit_planes(a).sum(-1)


def _trailing_zeros(a):
    return np.where(a == 0, -1, _bit_planes(a).argmax(-1))


def _leading_zeros(a):
    return np.where(a == 0, -1, _bit_planes(a)[..., ::-1].argmax(-1))


def _leading_signs(a):
    return _leading_zeros(a ^ a >> _size(a) - 1)


def _u24(a):
    return (a & 0xFFFFFF).astype(np.int64)


def _i24(a):
    return (a << 8 >> 8).astype(np.int64)


def _approximate(function):
    """In float32 the transcendental unit neither takes nor gives denormals."""
    return lambda a: flushed(function(flushed(a))) if a.itemsize == 4 else function(a)


def _toward_zero(a):
    nearest = a.astype(np.float16)
    return np.where(np.abs(nearest) > np.abs(a), np.nextafter(nearest, np.float16(0)), nearest)


def _fraction(a):
    return np.minimum(a - np.floor(a), np.nextafter(a.dtype.type(1), a.dtype.type(0)))


def _median(a, b, c):
    middle = np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c))
    return np.where((a != a) | (b != b) | (c != c), np.fmin(np.fmin(a, b), c), middle)


def _folded(function):
    return lambda *values: functools.reduce(function, values)


def _spelt(table):
    """Names that share an entry are separated by spaces."""
    return {name: entry for names, entry in table.items() for name in names.split()}


# The opcode's suffix gives the type of the sources and of the result.
UNIFORM = _spelt(
    {
        "mov accvgpr_read accvgpr_write accvgpr_mov": lambda a: a,
        "add": operator.add,
        "add3": _folded(operator.add),
        "sub": operator.sub,
        "subrev": lambda a, b: b - a,
        "mul mul_lo": operator.mul,
        "mul_hi": lambda a, b: a.astype(f"{a.dtype.kind}8") * b >> 32,
        "mad mad_legacy mac madak madmk": lambda a, b, c: a * b + c,
        "fma fmac fmaak fmamk div_fmas": fma,
        "div_fixup": lambda _, b, a: a / b,  # The whole division. The steps that lead up to it are then unused.
        "abs": np.abs,
        "absdiff": lambda a, b: np.abs(a - b),
        "sad": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
        "max": np.fmax,
        "min": np.fmin,
        "max3": _folded(np.fmax),
        "min3": _folded(np.fmin),
        "maximum maximum3": _folded(np.maximum),
        "minimum minimum3": _folded(np.minimum),
        "med3": _median,
        "minmax": lambda a, b, c: np.fmax(np.fmin(a, b), c),
        "maxmin": lambda a, b, c: np.fmin(np.fmax(a, b), c),
        "minimummaximum": lambda a, b, c: np.maximum(np.minimum(a, b), c),
        "maximumminimum": lambda a, b, c: np.minimum(np.maximum(a, b), c),
        "exp s_exp": _approximate(np.exp2),
        "log s_log": _approximate(np.log2),
        "rcp rcp_iflag s_rcp": _approximate(np.reciprocal),
        "sqrt s_sqrt": _approximate(np.sqrt),
        "rsq s_rsq": _approximate(lambda a: 1 / np.sqrt(a)),
        "sin": lambda a: np.sin(2 * np.pi * a.astype(np.float64)),
        "cos": lambda a: np.cos(2 * np.pi * a.astype(np.float64)),
        "trunc": np.trunc,
        "floor": np.floor,
        "ceil": np.ceil,
        "rndne": np.rint,
        "fract": _fraction,
        "frexp_mant": lambda a: np.frexp(a)[0],
        "not": operator.inv,
        "and": operator.and_,
        "or or3": _folded(operator.or_),
        "xor xor3": _folded(operator.xor),
        "nand": lambda a, b: ~(a & b),
        "nor": lambda a, b: ~(a | b),
        "xnor": lambda a, b: ~(a ^ b),
        "andn1 and_not0": lambda a, b: ~a & b,
        "andn2 and_not1": lambda a, b: a & ~b,
        "orn1 or_not0": lambda a, b: ~a | b,
        "orn2 or_not1": lambda a, b: a | ~b,
        "and_or": lambda a, b, c: a & b | c,
        "xad": lambda a, b, c: (a ^ b) + c,
        "lshl": _left,
        "lshr ashr": _right,
        "lshlrev": lambda n, a: _left(a, n),
        "lshrrev ashrrev": lambda n, a: _right(a, n),
        "lshl_add": lambda a, n, b: _left(a, n) + b,
        "lshl_or": lambda a, n, b: _left(a, n) | b,
        "add_lshl": lambda a, b, n: _left(a + b, n),
        "alignbit": lambda a, b, n: (a.astype(np.uint64) << 32 | b) >> (n & 31),
        "alignbyte": lambda a, b, n: (a.astype(np.uint64) << 32 | b) >> 8 * (n & 3),
        "bfe": lambda a, first, bits: field(a, first, bits & 31),
        "bfi": lambda mask, a, b: mask & a | ~mask & b,
        "bfm": lambda bits, first: _left(_left(np.ones_like(bits), bits) - 1, first),
        "bfrev brev": _reversed,
        "perm": _permute,
    }
)

# Whole opcodes: the type of the result, those of the sources (the last repeats), and the function.
MIXED = _spelt(
    {
        "mul_u32_u24": ("u32", "u32", lambda a, b: _u24(a) * _u24(b)),
        "mul_i32_i24": ("i32", "i32", lambda a, b: _i24(a) * _i24(b)),
        "mul_hi_u32_u24": ("u32", "u32", lambda a, b: _u24(a) * _u24(b) >> 32),
        "mul_hi_i32_i24": ("i32", "i32", lambda a, b: _i24(a) * _i24(b) >> 32),
        "mad_u32_u24": ("u32", "u32", lambda a, b, c: _u24(a) * _u24(b) + c),
        "mad_i32_i24": ("i32", "i32", lambda a, b, c: _i24(a) * _i24(b) + c),
        "mad_u32_u16": ("u32", "u16 u16 u32", lambda a, b, c: a.astype(np.uint32) * b + c),
        "mad_i32_i16": ("i32", "i16 i16 i32", lambda a, b, c: a.astype(np.int32) * b + c),
        "sext_i32_i8": ("i32", "i8", lambda a: a),
        "sext_i32_i16 cvt_i32_i16": ("i32", "i16", lambda a: a),
        "cvt_u32_u16": ("u32", "u16", lambda a: a),
        "bcnt_u32_b32": ("u32", "b32", lambda a, b: _ones(a) + b),
        "bcnt1_i32_b32": ("i32", "b32", _ones),
        "bcnt1_i32_b64": ("i32", "b64", _ones),
        "ff1_i32_b32 ffbl_b32 ctz_i32_b32": ("i32", "b32", _trailing_zeros),
        "ff1_i32_b64 ctz_i32_b64": ("i32", "b64", _trailing_zeros),
        "flbit_i32_b32 ffbh_u32 clz_i32_u32": ("i32", "b32", _leading_zeros),
        "flbit_i32_b64 clz_i32_u64": ("i32", "b64", _leading_zeros),
        "flbit_i32 ffbh_i32 cls_i32": ("i32", "i32", _leading_signs),
        "ldexp_f16": ("f16", "f16 i16", np.ldexp),
        "ldexp_f32": ("f32", "f32 i32", np.ldexp),
        "ldexp_f64": ("f64", "f64 i32", np.ldexp),
        "frexp_exp_i32_f32": ("i32", "f32", lambda a: np.frexp(a)[1]),
        "frexp_exp_i32_f64": ("i32", "f64", lambda a: np.frexp(a)[1]),
        "pack_b32_f16": ("b32", "f16", lambda a, b: pair(a, b, "f16")),
        "pack_ll_b32_b16": ("b32", "b32", lambda a, b: a & 0xFFFF | b << 16),
        "pack_lh_b32_b16": ("b32", "b32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000),
        "pack_hl_b32_b16": ("b32", "b32", lambda a, b: a >> 16 | b << 16),
        "pack_hh_b32_b16": ("b32", "b32", lambda a, b: a >> 16 | b & 0xFFFF0000),
        "cvt_pk_f16_f32": ("b32", "f32", lambda a, b: pair(a, b, "f16")),
        "cvt_pk_bf16_f32": ("b32", "f32", lambda a, b: pair(a, b, "bf16")),
        "cvt_pkrtz_f16_f32 cvt_pk_rtz_f16_f32": ("b32", "f32", lambda *x: pair(*map(_toward_zero, x), "f16")),
        "cvt_hi_f32_f16": ("f32", "b32", lambda a: formats.from_bits((a >> 16).astype(np.uint16), "f16")),
        "cvt_flr_i32_f32 cvt_floor_i32_f32": ("i32", "f32", lambda a: saturated(np.floor(a), "i32")),
    }
)
MIXED |= {f"cvt_f32_ubyte{n}": ("f32", "b32", lambda a, n=n: a >> 8 * n & 255) for n in range(4)}
_FLOATS, _INTEGERS = ("f16", "bf16", "f32", "f64"), ("i16", "u16", "i32", "u32")
MIXED |= {f"cvt_{to}_{of}": (to, of, lambda a: a) for to in _FLOATS for of in _FLOATS + _INTEGERS}
MIXED |= {f"cvt_{to}_{of}": (to, of, functools.partial(saturated, kind=to)) for to in _INTEGERS for of in _FLOATS}

ACCUMULATING = ("fmac_", "mac_")  # The destination is also the last source.

COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}
COMPARISONS |= {f"n{x}": lambda a, b, x=x: ~COMPARISONS[x](a, b) for x in ("eq", "lt", "le", "gt", "ge", "lg")}


def look_up(name):
    """(type of the result, types of three sources, function) for an opcode less its prefix, or None."""
    stem, _, kind = name.rpartition("_")
    if name in MIXED:
        result, sources, function = MIXED[name]
        kinds = sources.split()
        return result, kinds + kinds[-1:] * 2, function
    return (kind, [kind] * 3, UNIFORM[stem]) if stem in UNIFORM and kind in DTYPES else None


def clamped(function, kind):
    """Under `clamp`, floats stay within 0 and 1, and integers saturate."""
    if "f" in kind:
        return lambda *values: np.fmin(np.fmax(function(*values), 0), 1)
    return lambda *values: saturated(function(*(x.astype(np.int64) for x in values)), kind)
