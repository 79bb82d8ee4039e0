"""Scalar arithmetic: one value a wave, and the condition bit SCC."""

import re

import numpy as np

from tests.emulator.isa import operations
from tests.emulator.isa.registry import decodes
from tests.emulator.waves import EXEC_MASK, reader, writer

_SCC_IS_NONZERO = re.compile(r"(n?and|n?or|xn?or|not|lshl|lshr|ashr|bfe|abs|absdiff|bcnt1)(n[12])?_")


def _step(i, kind, sources, function, scc=None):
    """`scc` is a function of the result and the sources."""
    write = writer(i.operands[0], kind, i.chip)

    def step(w):
        values = [read(w) for read in sources]
        result = function(*values)
        if scc:
            w.set_scc(scc(result, *values))
        write(w, result)

    return step


def _sources(i, kind):
    return [reader(x, kind) for x in i.operands[1:]]


def _scc(w):
    return w.scc.copy()


def _short(x, kind):
    """A 16-bit immediate."""
    return x._replace(value=(x.value + 2**15) % 2**16 - 2**15 if kind == "i32" else x.value % 2**16)


@decodes(r"s_(add|sub)(k?)(?:_co)?_i32")
def signed_sum(i, verb, immediate):
    a, b = (i.operands[0], _short(i.operands[1], "i32")) if immediate else i.operands[1:]
    function = operations.UNIFORM[verb]
    sources = [reader(a, "i32"), reader(b, "i32")]
    return _step(i, "i32", sources, function, lambda result, a, b: result != function(a.astype(np.int64), b))


@decodes(r"s_(add|sub)(c|b|_co_ci)?(?:_co)?_u32")
def sum_with_carry(i, verb, chained):
    function = operations.UNIFORM[verb]

    def total(a, b, carry=0):
        return function(a.astype(np.int64), b.astype(np.int64) + carry)

    return _step(i, "u32", _sources(i, "u32") + [_scc] * bool(chained), total, lambda result, *_: result >> 32 != 0)


@decodes(r"s_lshl([1-4])_add_u32")
def shifted_sum(i, shift):
    def total(a, b):
        return (a.astype(np.int64) << int(shift)) + b

    return _step(i, "u32", _sources(i, "u32"), total, lambda result, *_: result >> 32 != 0)


@decodes(r"s_(mov|mul)k_i32")
def with_immediate(i, verb):
    sources = [i.operands[0]] * (verb == "mul") + [_short(i.operands[1], "i32")]
    return _step(i, "i32", [reader(x, "i32") for x in sources], operations.UNIFORM[verb])


@decodes(r"s_cselect_(b32|b64)")
def select(i, kind):
    return _step(i, kind, [_scc, *_sources(i, kind)], np.where)


@decodes(r"s_bfe_([iu]\d\d)")
def extract(i, kind):
    def function(a, place):
        return operations.field(a, place, place >> 16 & 127)

    return _step(i, kind, _sources(i, kind), function, lambda result, *_: result != 0)


@decodes(r"s_bitset([01])_(b32|b64)")
def set_bit(i, bit, kind):
    def function(a, n):
        mask = operations.UNIFORM["lshl"](np.ones_like(a), n)
        return a | mask if bit == "1" else a & ~mask

    return _step(i, kind, [reader(x, kind) for x in i.operands], function)


@decodes(r"s_bitcmp([01])_(b32|b64)")
def compare_bit(i, bit, kind):
    a, n = (reader(x, kind) for x in i.operands)
    return lambda w: w.set_scc(operations.UNIFORM["lshr"](a(w), n(w)) & 1 == int(bit))


@decodes(r"s_cmp(k?)_([a-z]+)_([iuf]\d\d)")
def compare(i, immediate, relation, kind):
    a, b = i.operands
    a, b = reader(a, kind), reader(_short(b, kind) if immediate else b, kind)
    test = operations.COMPARISONS.get(relation)
    return test and (lambda w: w.set_scc(test(a(w), b(w))))


@decodes(r"s_(\w+)_saveexec_(b32|b64)")
def save_exec(i, verb, kind):
    mask = EXEC_MASK._replace(count=i.chip.lanes // 32)
    function, source, old = operations.UNIFORM.get(verb), reader(i.operands[1], kind), reader(mask, kind)
    save, write = writer(i.operands[0], kind, i.chip), writer(mask, kind, i.chip)

    def step(w):
        new = function(source(w), old(w))
        save(w, old(w))
        write(w, new)
        w.set_scc(new != 0)

    return function and step


@decodes(r"s_(\w+)")
def arithmetic(i, name):
    if not (found := operations.look_up(name)):
        return None
    result, kinds, function = found
    sources = i.operands[1:] + i.operands[:1] * name.startswith(operations.ACCUMULATING)
    scc = None
    if _SCC_IS_NONZERO.match(name):
        scc = lambda result, *_: result != 0  # noqa: E731
    elif re.match("(min|max)_[iu]", name):
        scc = lambda result, a, b: result != b  # noqa: E731
    return _step(i, result, list(map(reader, sources, kinds)), function, scc)
