"""Atomics on global memory. Lanes that name one address take turns."""

import numpy as np

from tests.emulator import formats
from tests.emulator.isa import addressing, operations
from tests.emulator.isa.registry import decodes
from tests.emulator.isa.transfers import bytes_of, spread

_UPDATES = {name: operations.UNIFORM[name] for name in ("add", "sub", "min", "max", "and", "or", "xor")}
_UPDATES |= {"swap": lambda old, new: new, "pk_add": _UPDATES["add"]}


def _turns(addresses):
    """Lists of lanes, none with an address twice."""
    order = np.argsort(addresses, kind="stable")
    turn = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


def _update(memory, addresses, data, function, kind):
    def values(rows):
        return formats.from_bits(rows.view(f"u{formats.bits_of(kind) // 8}"), kind)

    old = np.empty_like(data)
    for lanes in _turns(addresses):
        old[lanes] = memory.get(addresses[lanes], data.shape[1])
        new = formats.to_bits(function(values(old[lanes]), values(data[lanes])), kind)
        memory.set(addresses[lanes], new.view(np.uint8))
    return old


def _compare_and_swap(memory, addresses, data):
    """Any order of lanes is lawful. Here those that will fail wait for one that succeeds, and so see its value."""
    new, expected = np.hsplit(data, 2)
    old, waiting = np.empty_like(new), np.arange(len(data))
    while len(waiting):
        old[waiting] = memory.get(addresses[waiting], new.shape[1])
        matches = (old[waiting] == expected[waiting]).all(1)
        changing = waiting[matches & (new[waiting] != expected[waiting]).any(1)]
        changed, firsts = np.unique(addresses[changing], return_index=True)
        memory.set(changed, new[changing[firsts]])
        later = np.isin(addresses[waiting], changed) & ~np.isin(waiting, changing[firsts])
        waiting = waiting[later]
    return old


@decodes(r"(global|buffer)_atomic_([su]?)(\w+?)(?:_(x2|[biuf]32|[biuf]64|b?f16))?")
def atomic(i, unit, sign, verb, kind):
    if verb not in _UPDATES:  # The "s" of sub and swap is no sign.
        sign, verb = "", sign + verb
    if verb not in (*_UPDATES, "cmpswap"):
        return None
    if kind in (None, "x2"):
        kind = ("i" if sign == "s" else "u") + ("64" if kind else "32")
    size = max(formats.bits_of(kind) // 8, 4)
    returns = "glc" in i.modifiers or "sc0" in i.modifiers or "RETURN" in i.modifiers.get("th", "")
    addressing.take_cache_hints(i)
    if unit == "buffer":
        source, locate = i.operands[0], addressing.in_buffer(i, *i.operands[1:], size)
    else:
        source, locate = i.operands[-2], addressing.in_global(i, i.operands[-3], i.operands[-1])
    target = i.operands[0]._replace(count=size // 4)

    def step(w):
        memory, addresses, on = locate(w)
        if verb == "cmpswap":
            old = _compare_and_swap(memory, addresses[on], bytes_of(w, source, on))
        else:
            old = _update(memory, addresses[on], bytes_of(w, source, on), _UPDATES[verb], kind)
        if returns:
            w.set_words(target, spread(old, on).view(np.uint32).transpose(2, 0, 1))

    return step
