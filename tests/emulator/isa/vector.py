"""Vector arithmetic: one value a lane."""

import functools
import operator

import numpy as np

from tests.emulator import formats
from tests.emulator.assembly import HIGH
from tests.emulator.faults import Unknown
from tests.emulator.isa import lanes, operations
from tests.emulator.isa.registry import decodes
from tests.emulator.waves import EXEC_MASK, VCC_MASK, mask_reader, mask_writer, reader, writer

_PARTS = {f"BYTE_{n}": (8 * n, 8) for n in range(4)} | {"WORD_0": (0, 16), "WORD_1": HIGH, "DWORD": None}


def _selected(i, name, x):
    return x._replace(part=_PARTS[i.take(name)]) if name in i.modifiers else x


def _readers(i, sources, kinds):
    """With the parts of their registers that SDWA selects."""
    return [
        reader(_selected(i, f"src{n}_sel", x), kind) for n, (x, kind) in enumerate(zip(sources, kinds, strict=False))
    ]


def _halves(i, operands):
    """`op_sel` lists the sources, and last the destination."""
    high = i.take("op_sel", [0] * len(operands))
    high = high[: len(operands) - 1] + high[-1:]
    return [x._replace(part=HIGH) if chosen else x for x, chosen in zip(operands, high, strict=True)]


def _scaled(i, function):
    factor = i.take("mul", 1) / i.take("div", 1)
    return function if factor == 1 else lambda *values: function(*values) * factor


def _step(i, result, sources, kinds, function, more=(), carry=None):
    """`more` are further readers. `carry` is the operand for the bits that overflow a 32-bit result."""
    *sources, target = _halves(i, [*sources, i.operands[0]])
    readers = [*_readers(i, sources, kinds), *more]
    unused = i.take("dst_unused")
    if unused not in (None, "UNUSED_PAD", "UNUSED_PRESERVE"):
        raise Unknown(f"no model of dst_unused:{unused}")
    write = writer(_selected(i, "dst_sel", target), result, i.chip, unused and unused == "UNUSED_PRESERVE")
    function = _scaled(i, function)
    if not carry and i.take("clamp"):
        function = operations.clamped(function, result)
    move, write_carry = lanes.data_parallel(i), carry and mask_writer(carry, i.chip)

    def general(w):
        values, where = [read(w) for read in readers], None
        if move:
            values[0], where = move(w, values[0])
        total = function(*values)
        write(w, total, where)
        if carry:
            write_carry(w, total >> 32 != 0)

    if move or carry or len(readers) != 2:
        return general
    a, b = readers
    return lambda w: write(w, function(a(w), b(w)))


@decodes(r"v_cndmask_(b16|b32)")
def select(i, kind):
    _, a, b, mask = [*i.operands, VCC_MASK][:4]
    return _step(i, kind, [a, b], [kind] * 2, lambda a, b, mask: np.where(mask, b, a), [mask_reader(mask)])


@decodes(r"v_bitop3_(b16|b32)")
def truth_table(i, kind):
    table = i.take("bitop3", 0)

    def function(a, b, c):
        rows = [(a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8) if table >> n & 1]
        return functools.reduce(operator.or_, rows, np.zeros_like(a))

    return _step(i, kind, i.operands[1:], [kind] * 3, function)


@decodes(r"v_(add|sub)[cb]?(rev)?_co(?:_ci)?_u32")
def sum_with_carry(i, verb, reverse):
    _, carry_out, a, b, *carry_in = i.operands

    def total(a, b, carry=0):
        a, b = (b, a) if reverse else (a, b)
        return operations.UNIFORM[verb](a.astype(np.int64), b.astype(np.int64) + carry)

    return _step(i, "u32", [a, b], ["u32"] * 2, total, [mask_reader(x) for x in carry_in], carry_out)


@decodes(r"v_mad(?:_co)?_([iu])64_[iu]32")
def wide_product(i, sign):
    target, carry, a, b, c = i.operands
    a, b, c = reader(a, f"{sign}32"), reader(b, f"{sign}32"), reader(c, f"{sign}64")
    write, write_carry = writer(target, "b64", i.chip), mask_writer(carry, i.chip)

    def step(w):
        addend = c(w)
        product = a(w).astype(addend.dtype) * b(w)
        total = product + addend
        write(w, total)
        if carry.file:  # Bit 64 of the sum.
            write_carry(w, total < addend if sign == "u" else np.where(product ^ addend < 0, total, addend) < 0)

    return step


@decodes(r"v_div_scale_(f32|f64)")
def scale_for_division(i, kind):
    """Scales nothing, since `div_fixup` does the whole division here."""
    target, scaled, source = i.operands[:3]
    read, write, write_mask = reader(source, kind), writer(target, kind, i.chip), mask_writer(scaled, i.chip)

    def step(w):
        write(w, read(w))
        write_mask(w, False)

    return step


@decodes(r"v_mbcnt_(lo|hi)_u32_b32")
def count_lanes_below(i, half):
    below = np.array([[(1 << lane) - 1 >> 32 * (half == "hi") & 0xFFFFFFFF for lane in range(i.chip.lanes)]], np.uint32)
    count = operations.MIXED["bcnt_u32_b32"][2]
    return _step(i, "u32", i.operands[1:], ["b32"] * 2, lambda mask, base: count(mask & below, base))


def _in_class(a, classes):
    """The bits of `classes`: signalling and quiet NaN, then from -inf through the zeros to +inf."""
    info, bits = np.finfo(a.dtype), a.view(f"u{a.itemsize}")
    size = (a != 0).astype(np.uint32) + (np.abs(a) >= info.tiny) + np.isinf(a)
    number = np.where(np.isnan(a), bits >> info.nmant - 1 & 1, np.where(np.signbit(a), 5 - size, 6 + size))
    return classes >> number & 1 != 0


@decodes(r"v_cmp(x?)_([a-z]+)_([iuf]\d\d)")
def compare(i, to_exec, relation, kind):
    test = _in_class if relation == "class" else operations.COMPARISONS.get(relation)
    *targets, a, b = i.operands
    a, b, _ = _halves(i, [a, b, a])
    a, b = _readers(i, [a, b], [kind, f"u{min(formats.bits_of(kind), 32)}" if relation == "class" else kind])
    writers = [mask_writer(x, i.chip) for x in targets + [EXEC_MASK] * bool(to_exec)]

    def step(w):
        result = test(a(w), b(w))
        for write in writers:
            write(w, result)

    return test and step


@decodes(r"v_(\w+)")
def arithmetic(i, name):
    if not (found := operations.look_up(name)):
        return None
    result, kinds, function = found
    sources = i.operands[1:] + i.operands[:1] * name.startswith(operations.ACCUMULATING)
    return _step(i, result, sources, kinds, function)
