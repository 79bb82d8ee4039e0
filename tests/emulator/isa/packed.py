"""Instructions on two values a lane: packed arithmetic, mixed precision, and dot products of pairs."""

import numpy as np

from tests.emulator import formats
from tests.emulator.assembly import HIGH, LOW
from tests.emulator.isa import lanes, operations
from tests.emulator.isa.registry import decodes
from tests.emulator.waves import reader, writer


def _half(x, kind, high, negated=False):
    if formats.bits_of(kind) == 16:
        x = x._replace(part=HIGH if high else LOW)
    elif x.file:
        x = x.register(high)
    elif high:  # A constant fills the low half, and only its sign reaches the other.
        x = x._replace(value=-1 if isinstance(x.value, int) and x.value < 0 else 0)
    return reader(x._replace(negated=x.negated ^ bool(negated)), kind)


def _both_halves(i, sources, kind):
    """The readers of the sources of the low result, and those of the high."""
    return [
        list(map(_half, sources, [kind] * 3, i.take(select, [default] * 3), i.take(negate, [0] * 3)))
        for select, negate, default in (("op_sel", "neg_lo", 0), ("op_sel_hi", "neg_hi", 1))
    ]


@decodes(r"v_pk_mov_b32")
def move(i):
    low, high = map(_half, i.operands[1:], ["b32"] * 2, i.take("op_sel", [0, 0]))
    i.take("op_sel_hi")  # This instruction alone pays it no heed.
    return lambda w: w.set_words(i.operands[0], np.stack(np.broadcast_arrays(low(w), high(w))))


@decodes(r"v_pk_(\w+)_([biuf]16|f32)")
def arithmetic(i, verb, kind):
    if not (function := operations.UNIFORM.get(verb)):
        return None
    target = i.operands[0]
    halves = _both_halves(i, i.operands[1:] + [target] * (verb == "fmac"), kind)
    function = operations.clamped(function, kind) if i.take("clamp") else function

    def step(w):
        low, high = (function(*[read(w) for read in readers]) for readers in halves)
        if kind == "f32":
            return w.set_words(target, formats.to_bits(np.stack(np.broadcast_arrays(low, high)), kind))
        w.set_words(target, formats.pair(low, high, kind))

    return step


@decodes(r"v_fma_mix(lo|hi)?_(f16|f32)")
def mixed_precision(i, half, kind):
    choices = zip(i.operands[1:], i.take("op_sel", [0] * 3), i.take("op_sel_hi", [0] * 3), strict=True)
    a, b, c = (_half(x, "f16", high) if narrow else reader(x, "f32") for x, high, narrow in choices)
    write = writer(i.operands[0]._replace(part={"lo": LOW, "hi": HIGH}.get(half)), kind, i.chip)
    function = operations.clamped(operations.fma, kind) if i.take("clamp") else operations.fma
    return lambda w: write(w, function(a(w), b(w), c(w)).astype(np.float32))


@decodes(r"v_dot2(?:c|acc)?_(f32|f16|bf16)_(f16|bf16)")
def dot(i, result, kind):
    """That a 16-bit result is rounded to nearest is an assumption."""
    target, a, b, c = [*i.operands, i.operands[0]][:4]
    if result != "f32":
        *_, c_high, target_high = i.take("op_sel", [0] * 4)
        c, target = (x._replace(part=HIGH) if high else x for x, high in ((c, c_high), (target, target_high)))
    a, b = (_words(x, kind) for x in (a, b))
    c, write = reader(c, result), writer(target, result, i.chip)
    dtype, move = formats.torch_dtype(kind, i.chip), lanes.data_parallel(i)

    def pairs(w, words):
        return formats.unpacked(words if words.shape == w.shape else np.broadcast_to(words, w.shape), dtype)

    def step(w):
        words, where = move(w, a(w)) if move else (a(w), None)
        products = pairs(w, words) * pairs(w, b(w))
        write(w, products[:, ::2] + products[:, 1::2] + c(w), where)

    return step


def _words(x, kind):
    if isinstance(x.value, float):
        x = x._replace(value=int(formats.to_bits(np.array([x.value]), kind)[0]))
    return reader(x)
