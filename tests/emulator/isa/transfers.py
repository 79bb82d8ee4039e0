"""Loads and stores."""

import numpy as np

from tests.emulator.assembly import HIGH, LOW, M0
from tests.emulator.faults import Fault
from tests.emulator.isa import addressing
from tests.emulator.isa.registry import decodes
from tests.emulator.waves import writer

# The older and the newer names: the bytes that a lane moves, and whether a narrow load keeps its sign.
_FORMS = {f"b{8 * size}": (size, False) for size in (1, 2, 4, 8, 12, 16, 32, 64)}
_FORMS |= {f"dwordx{n}": (4 * n, False) for n in (2, 3, 4, 8, 16)} | {"dword": (4, False)}
_FORMS |= dict.fromkeys(["u8", "ubyte", "byte"], (1, False)) | dict.fromkeys(["i8", "sbyte"], (1, True))
_FORMS |= dict.fromkeys(["u16", "ushort", "short"], (2, False)) | dict.fromkeys(["i16", "sshort"], (2, True))
_FORM = f"({'|'.join(_FORMS)})"
_HALF = "(_d16|_d16_hi)?"


def spread(rows, on):
    """(waves, lanes, bytes), from a row for each lane that is on. The others get zeros."""
    if len(rows) == on.size:
        return rows.reshape(*on.shape, -1)
    full = np.zeros((*on.shape, rows.shape[1]), np.uint8)
    full[on] = rows
    return full


def bytes_of(w, x, on):
    """A row for each lane that is on."""
    return np.ascontiguousarray(w.words(x)[:, on].T).view(np.uint8)


def _loaded(w, locate, size):
    memory, addresses, on = locate(w)
    return spread(memory.load(addresses, on, size), on)


def _filler(i, target, form, half=None):
    """A function of (waves, bytes of each lane)."""
    size, signed = _FORMS[form]
    if size >= 4:
        return lambda w, data: w.set_words(target, data.view(np.uint32).transpose(2, 0, 1))
    write = writer(target._replace(part=target.part or {"_d16": LOW, "_d16_hi": HIGH}.get(half)), "b32", i.chip)
    return lambda w, data: write(w, data.view(f"{'i' if signed else 'u'}{size}")[..., 0])


def _load(i, target, locate, form, half):
    fill, size = _filler(i, target, form, half), _FORMS[form][0]
    return lambda w: fill(w, _loaded(w, locate, size))


def _store(source, locate, form, half=None):
    first = 2 * (half == "_d16_hi" or source.part == HIGH)

    def step(w):
        memory, addresses, on = locate(w)
        memory.store(addresses, on, bytes_of(w, source, on)[:, first : first + _FORMS[form][0]])

    return step


def _into_lds(locate, size, offset):
    """Lanes land one after another from the address in M0, with no register in between."""

    def step(w):
        addresses = w.s[:, M0, None].astype(np.int64) + offset + w.lane * (16 if size == 12 else max(size, 4))
        data = _loaded(w, locate, size)
        w.lds.store(addresses, w.on, np.pad(data[w.on], ((0, 0), (0, max(4 - size, 0)))))

    return step


@decodes(rf"(global|scratch|buffer)_(load|store)(_lds)?{_HALF}_{_FORM}{_HALF}")
def vector_access(i, unit, verb, to_lds, half, form, late_half):
    addressing.take_cache_hints(i)
    operands, half, size = list(i.operands), half or late_half, _FORMS[form][0]
    to_lds, offset = to_lds or i.take("lds"), i.modifiers.get("offset", 0)
    data = None if to_lds else operands.pop(1 if verb == "store" and unit != "buffer" else 0)
    if unit == "buffer":
        locate = addressing.in_buffer(i, *operands, size)
    else:
        locate = (addressing.in_global if unit == "global" else addressing.in_scratch)(i, *operands)
    if to_lds:
        return _into_lds(locate, size, offset)
    return _load(i, data, locate, form, half) if verb == "load" else _store(data, locate, form, half)


@decodes(rf"s_load_{_FORM}")
def scalar_load(i, form):
    addressing.take_cache_hints(i)
    target, base, extra = i.operands
    base, extra, offset = addressing.term(base), addressing.term(extra, not extra.file), i.take("offset", 0)

    def locate(w):
        addresses = base(w) + extra(w) + offset
        if (addresses[w.active] % min(_FORMS[form][0], 4)).any():
            raise Fault("a scalar load drops the low bits of this unaligned address")
        return w.memory, addresses, w.active

    return _load(i, target, locate, form, None)


@decodes(rf"ds_(load|read|store|write)_{_FORM}{_HALF}")
def lds_access(i, verb, form, half):
    first, second = i.operands
    if verb in ("load", "read"):
        return _load(i, first, addressing.in_lds(second, i.take("offset", 0)), form, half)
    return _store(second, addressing.in_lds(first, i.take("offset", 0)), form, half)


@decodes(r"ds_(load|read|store|write)(?:2|_2addr)(st64|_stride64)?_(b32|b64)")
def two_lds_accesses(i, verb, far, form):
    size, loads = _FORMS[form][0], verb in ("load", "read")
    offsets = [i.take(name, 0) * size * (64 if far else 1) for name in ("offset0", "offset1")]
    places = [addressing.in_lds(i.operands[loads], offset) for offset in offsets]
    if loads:
        fill = _filler(i, i.operands[0], form)
        return lambda w: fill(w, np.concatenate([_loaded(w, locate, size) for locate in places], -1))
    first, second = (_store(x, locate, form) for x, locate in zip(i.operands[1:], places, strict=True))
    return lambda w: (first(w), second(w))


@decodes(r"ds_read_b64_tr_b(16|8)")
def transposing_load(i, bits):
    """Each 16 lanes read a block with 16 columns, row after row, and get a column each."""
    locate, fill = addressing.in_lds(i.operands[1], i.take("offset", 0)), _filler(i, i.operands[0], "b64")
    size = int(bits) // 8

    def step(w):
        blocks = _loaded(w, locate, 8).view(f"u{size}").reshape(-1, 8 // size, 16)
        fill(w, np.ascontiguousarray(blocks.transpose(0, 2, 1)).view(np.uint8).reshape(*w.shape, 8))

    return step
