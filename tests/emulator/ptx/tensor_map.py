"""A TMA descriptor: the driver's limits on one, and the bytes that a copy through it moves."""

import math

import numpy as np

from tests.emulator.faults import Fault, Unknown
from tests.emulator.ptx.shared import swizzled

_KINDS = {2: "u32", 3: "s32", 6: "f16", 7: "f32", 10: "bf16"}  # by Triton's number; only a reduction needs one


class TensorMap:
    """Axes run from the innermost, as a copy's coordinates do. `meta` is what the compiler tells Triton's launcher."""

    def __init__(self, name, descriptor, meta, memory):
        if meta["fp4_padded"] or meta.get("is_im2col") or descriptor.padding != "zero":
            raise Unknown(f"no model of the descriptor {name}: {meta}")
        self._memory, self._base = memory, memory.add(name, descriptor.base)
        self._element, self.kind = meta["elem_size"], _KINDS.get(meta["elem_type"])
        self._swizzle = 16 << meta["swizzle"]
        self.shape, self._box = (list(reversed(x)) for x in (descriptor.shape, meta["block_size"]))
        self._strides = [stride * self._element for stride in reversed(descriptor.strides)]
        self._row = self._box[0] * self._element
        self.size = math.prod(self._box) * self._element
        rules = {
            "a base that is a multiple of 16": self._base and self._base % 16 == 0,
            "at most 5 axes, of 1 to 2**32 elements": len(self.shape) <= 5 and all(0 < n <= 2**32 for n in self.shape),
            "a contiguous last axis": self._strides[0] == self._element,
            "strides that are multiples of 16 under 2**40": all(n % 16 == 0 <= n < 2**40 for n in self._strides[1:]),
            "a box of at most 256 on each axis": max(self._box) <= 256,
            "a box whose rows are a multiple of 16 bytes": self._row % 16 == 0,
            "a box no wider than its swizzle": self._swizzle == 16 or self._row <= self._swizzle,
        }
        for rule, kept in rules.items():
            if not kept:
                raise Fault(f"the driver would refuse the descriptor {name}, which needs {rule}")
        self._rows = np.unravel_index(np.arange(self.size // self._row), self._box[1:] or [1], order="F")

    def pieces(self, address):
        """The shared addresses of a box's 16-byte pieces, in the box's order. Rows are at least a swizzle apart."""
        if address % 128:
            raise Fault("the shared address of a copy by TMA is not a multiple of 128")
        starts = np.arange(self.size // self._row) * max(self._row, self._swizzle)
        return swizzled((address + starts[:, None] + np.arange(0, self._row, 16)).ravel(), self._swizzle)

    def _inside(self, corner):
        """(which rows are in bounds, their addresses, which bytes of each are). Addresses wrap at 64 bits."""
        if len(corner) != len(self.shape):
            raise Fault(f"{len(corner)} coordinates for a descriptor of {len(self.shape)} axes")
        if corner[0] * self._element % 16:
            raise Fault("a copy by TMA starts at a global address that is not a multiple of 16")
        first, end = max(-corner[0], 0), min(self.shape[0] - corner[0], self._box[0])
        rows = np.full(len(self._rows[0]), first < end)
        addresses = np.full(len(rows), self._base + (corner[0] + first) * self._element)
        for start, steps, extent, stride in zip(
            corner[1:], self._rows, self.shape[1:], self._strides[1:], strict=False
        ):
            rows &= (start + steps >= 0) & (start + steps < extent)
            addresses += (start + steps) * stride
        return rows, addresses[rows], slice(first * self._element, end * self._element)

    def read(self, corner):
        rows, addresses, columns = self._inside(corner)
        box = np.zeros((len(rows), self._row), np.uint8)
        if rows.any():
            box[rows, columns] = self._memory.get(addresses, columns.stop - columns.start)
        return box.reshape(-1, 16)

    def write(self, corner, pieces):
        if min(corner) < 0:
            raise Fault(f"a store by TMA has the negative coordinates {corner}")
        rows, addresses, columns = self._inside(corner)
        if rows.any():
            self._memory.set(addresses, pieces.reshape(len(rows), -1)[rows, columns])
