"""Reading and writing operands as values of a PTX type. 16-bit floats are float32 in between, and a pair is two."""

import functools

import numpy as np

from tests.emulator import formats
from tests.emulator.ptx.source import literal, size_of
from tests.emulator.ptx.warps import UNSIGNED

HALVES = ("f16", "bf16", "f16x2", "bf16x2")
INTEGER = r"(?P<kind>[bus](?:16|32|64))"
FLOAT = r"(?P<kind>f32|f64|b?f16(?:x2)?)"


@functools.cache
def dtype_of(kind):
    """The bits alone, for a type that NumPy lacks."""
    if kind in HALVES or kind[0] not in "sf":
        return UNSIGNED[size_of(kind)]
    return np.dtype(f"{kind[0].replace('s', 'i')}{size_of(kind)}")


def key_of(instruction, operand, size):
    if instruction.listing.is_register(operand):
        return operand
    value = literal(operand)
    return operand if value is None else value, size


def widened(bits, kind):
    """Any array of 16-bit floats, as float32."""
    return formats.from_bits(bits.view(np.uint16), kind.removesuffix("x2")).astype(np.float32, copy=False)


def reader(instruction, operand, kind):
    """A function of the registers. Of a register wider than the type, it gives the low bits."""
    size, dtype = size_of(kind), dtype_of(kind)
    key = key_of(instruction, operand, size)
    if key is operand and (held := instruction.listing.size(key)) != size:
        return lambda r: r[key].view(UNSIGNED[held]).astype(UNSIGNED[size]).view(dtype)
    if kind in HALVES:
        return lambda r: widened(r[key], kind)
    return lambda r: r[key].view(dtype)


def writer(instruction, name, kind):
    """A function of the registers and the values. A register wider than the type is filled by the type's sign."""
    if name == "_":
        return lambda r, values: None
    instruction.written.append(name)
    dtype, held = dtype_of(kind), instruction.listing.size(name)

    def half(r, values):
        r[name] = formats.to_bits(values, kind.removesuffix("x2")).view(dtype)

    def extended(r, values):
        r[name] = values.astype(dtype, copy=False).astype(UNSIGNED[held])

    def plain(r, values):
        r[name] = values.astype(dtype, copy=False)

    return half if kind in HALVES else plain if held == size_of(kind) else extended


def locator(instruction, address):
    """A function of the registers that gives each lane's address, as int64."""
    size = instruction.listing.size(address.base) if instruction.listing.is_register(address.base) else 8
    base = reader(instruction, address.base, f"s{8 * size}")
    return lambda r: (base(r) + address.offset).astype(np.int64, copy=False)


def computes(instruction, function, target, kind, sources, kinds=None):
    """The step that sets `target` to a function of `sources`, which have its type unless `kinds` gives theirs."""
    write, kinds = writer(instruction, target, kind), kinds or [kind] * len(sources)
    reads = [reader(instruction, *pair) for pair in zip(sources, kinds, strict=True)]

    def step(w, on):
        r = w.r
        write(r, function(*[read(r) for read in reads]))

    return step


def as_tuple(operand):
    return operand if isinstance(operand, tuple) else (operand,)
