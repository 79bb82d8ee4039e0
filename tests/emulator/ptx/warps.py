"""Warps that run in step, and their registers.

A register is an array with an element for each lane, of any dtype of its size. It is read through `view`, and replaced
rather than changed.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.emulator.faults import Fault, Unknown
from tests.emulator.ptx.order import COPY, STORE, WGMMA, Groups

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {0: np.dtype(bool)}


class Wait(NamedTuple):
    """What an instruction yields to let other warps run."""

    over: Callable = lambda: True
    reason: object = ""


class Registers(dict):
    """A key is a register's name; or, with a size, a number or the name of a constant. Unwritten ones are all ones."""

    def __init__(self, block, threads):
        self._block, self._threads = block, threads

    def __missing__(self, key):
        value, size = (-1, self._block.listing.size(key)) if isinstance(key, str) else key
        if isinstance(value, str):
            value = self._constant(value)
        if isinstance(value, int):
            value = np.full(len(self._threads), value % 2 ** (8 * size or 1), np.uint64)
        self[key] = value.astype(UNSIGNED[size])
        return self[key]

    def _constant(self, name):
        if name in ("%tid.x", "%laneid"):
            return self._threads if name == "%tid.x" else self._threads % 32
        if name not in self._block.constants:
            raise Unknown(f"no model of the operand {name}")
        return self._block.constants[name]


class Warps:
    """At first a warpgroup. It parts for good at a branch that only some of its warps take, unless a wgmma runs."""

    def __init__(self, block, ids):
        self.block, self.ids, self.count = block, ids, 32 * len(ids)
        self.warp, self.lane = ids.repeat(32), np.arange(self.count) % 32
        self.thread = 32 * self.warp + self.lane
        self.r = Registers(block, self.thread)
        self.products, self.stores, self.copies = Groups(WGMMA), Groups(STORE), Groups(COPY)
        self.held = []  # (stamp, name, value) of the registers that a running wgmma reads
        self.pc = 0

    def part(self, which):
        """Those of the warps for which `which` holds."""
        part, lanes = Warps(self.block, self.ids[which]), which.repeat(32)
        part.r.update((key, value.view(value.dtype)[lanes]) for key, value in self.r.items())
        part.products, part.stores, part.copies = map(copy.copy, (self.products, self.stores, self.copies))
        return part

    def active(self, on):
        """The warps of which any lane is on. None stands for all lanes, here and in every instruction."""
        return self.ids if on is None else self.ids[on.reshape(-1, 32).any(1)]

    def lanes(self, on):
        return np.arange(self.count) if on is None else np.flatnonzero(on)

    def __str__(self):
        return f"warps {self.ids[0]} to {self.ids[-1]}" if len(self.ids) > 1 else f"warp {self.ids[0]}"


def same(values, on, what):
    """The one value that all lanes that are on must have."""
    values = values if on is None else values[on]
    if (values != values[0]).any():
        raise Fault(f"the lanes disagree on {what}")
    return int(values[0])
