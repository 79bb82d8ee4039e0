"""Integers, bits and predicates."""

import numpy as np

from tests.emulator.ptx.isa.operands import INTEGER, computes, dtype_of, reader, writer
from tests.emulator.ptx.isa.registry import decodes
from tests.emulator.ptx.source import CARRY, size_of

_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "min.relu": lambda a, b: np.maximum(np.minimum(a, b), 0),
    "max.relu": lambda a, b: np.maximum(np.maximum(a, b), 0),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


@decodes(rf"(?P<name>{'|'.join(_PLAIN)}).(?P<kind>[bus](?:16|32|64)|pred)")
def _plain(instruction, target, *sources, name, kind):
    return computes(instruction, _PLAIN[name], target, kind, sources)


@decodes(r"(?:mul|mad).wide.(?P<kind>[us](?:16|32))")
def _wide(instruction, target, *sources, kind):
    wide = f"{kind[0]}{16 * size_of(kind)}"
    dtype, kinds = dtype_of(wide), (kind, kind, wide)[: len(sources)]
    return computes(instruction, lambda a, b, c=0: a.astype(dtype) * b + c, target, wide, sources, kinds)


@decodes(rf"(?:mul|mad).hi.{INTEGER}")
def _high(instruction, target, *sources, kind):
    bits = 8 * size_of(kind)
    wide = object if bits == 64 else dtype_of(f"{kind[0]}64")

    def high(a, b, c=0):
        return (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype) + c

    return computes(instruction, high, target, kind, sources)


@decodes(r"mad(?P<takes>c)?.(?P<half>lo|hi)(?P<gives>.cc)?.u32")
def _with_carry(instruction, target, *sources, takes, half, gives):
    reads = [reader(instruction, x, "u32") for x in (*sources, CARRY if takes else "0")]
    write, write_carry = (writer(instruction, x, "u32") for x in (target, CARRY if gives else "_"))

    def step(w, on):
        a, b, c, carry = (read(w.r).astype(np.uint64) for read in reads)
        total = (a * b >> 32 if half == "hi" else a * b & 0xFFFFFFFF) + c + carry
        write(w.r, total)
        write_carry(w.r, total >> 32)

    return step


@decodes(rf"sh(?P<way>[lr]).{INTEGER}")
def _shift(instruction, target, *sources, way, kind):
    move, bits = np.left_shift if way == "l" else np.right_shift, 8 * size_of(kind)

    def shift(a, by):
        return move(a, np.minimum(by, bits).astype(a.dtype))

    return computes(instruction, shift, target, kind, sources, (kind, "u32"))


@decodes(r"shf.(?P<way>[lr]).(?P<mode>wrap|clamp).b32")
def _funnel(instruction, target, *sources, way, mode):
    def funnel(low, high, by):
        both, by = high.astype(np.uint64) << 32 | low, by & 31 if mode == "wrap" else np.minimum(by, 32)
        return both << by >> 32 if way == "l" else both >> by

    return computes(instruction, funnel, target, "b32", sources)


@decodes(r"bfe.(?P<kind>[us](?:32|64))")
def _extract(instruction, target, *sources, kind):
    bits = 8 * size_of(kind)

    def extract(a, first, length):
        spare = (bits - np.minimum(length & 255, bits)).astype(a.dtype)
        return a >> np.minimum(first & 255, bits).astype(a.dtype) << spare >> spare

    return computes(instruction, extract, target, kind, sources, (kind, "u32", "u32"))


@decodes(r"bfi.(?P<kind>b32|b64)")
def _insert(instruction, target, *sources, kind):
    def insert(field, a, first, length):
        mask = (np.ones_like(a) << (length & 255)) - 1 << (first & 255)
        return a & ~mask | field << (first & 255) & mask

    return computes(instruction, insert, target, kind, sources, (kind, kind, "u32", "u32"))


@decodes(r"(?P<name>popc|clz).(?P<kind>b32|b64)")
def _count(instruction, target, source, name, kind):
    count = int.bit_count if name == "popc" else lambda x: 8 * size_of(kind) - x.bit_length()
    return computes(instruction, lambda a: np.array([*map(count, a.tolist())]), target, "u32", [source], [kind])


@decodes(r"prmt.b32")
def _permute(instruction, target, *sources):
    def permute(low, high, choices):
        both, result = high.astype(np.uint64) << 32 | low, 0
        for n in range(4):
            choice = choices >> 4 * n
            byte = both >> 8 * (choice & 7) & 255
            result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * n
        return result

    return computes(instruction, permute, target, "b32", sources)


@decodes(r"lop3.b32")
def _truth_table(instruction, target, *sources):
    rows = [row for row in range(8) if int(sources[3], 0) >> row & 1]

    def look_up(a, b, c):
        result = np.zeros_like(a)
        for row in rows:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return computes(instruction, look_up, target, "b32", sources[:3])
