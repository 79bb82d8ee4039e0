"""Where an access goes. Each function gives one from waves to (memory, address of each lane, lanes that take part)."""

import numpy as np

from tests.emulator.faults import Unknown
from tests.emulator.waves import reader

PRIVATE = 0x5C7A7C11
"""The last word of the descriptor that we give a kernel for its scratch memory."""


def take_cache_hints(i):
    for name in ("glc", "slc", "dlc", "sc0", "sc1", "nt", "th", "scope"):
        i.take(name)


def term(x, signed=False):
    """A register or a pair, as int64."""
    read = reader(x, "i64" if x.count > 1 else "i32" if signed else "u32")
    return lambda w: read(w).astype(np.int64)


def _each_lane(w, addresses):
    return addresses if addresses.shape == w.shape else np.broadcast_to(addresses, w.shape)


def in_global(i, address, base):
    offset, address, base = i.take("offset", 0), term(address), term(base)
    return lambda w: (w.memory, _each_lane(w, address(w) + (base(w) + offset)), w.on)


def in_scratch(i, address, base):
    offset, address, base = i.take("offset", 0), term(address, signed=True), term(base, signed=True)
    return lambda w: (w.scratch, _each_lane(w, address(w) + (base(w) + offset)), w.on)


def in_lds(address, offset):
    read = reader(address)
    return lambda w: (w.lds, (read(w) + np.uint32(offset)).astype(np.int64), w.on)


def in_buffer(i, address, descriptor, extra, size):
    """A lane whose offset is past the descriptor's limit takes no part: that is how Triton masks."""
    offset, address, extra = i.take("offset", 0), term(address), term(extra)
    i.take("offen")  # Without it the address is `off`.

    def locate(w):
        low, high, limit, flags = w.words(descriptor).astype(np.int64)
        offsets = _each_lane(w, address(w) + offset)
        if (flags[w.active] == PRIVATE).all():  # The scalar offset counts the bytes of a whole wave.
            return w.scratch, offsets + extra(w) // len(w.lane), w.on
        if ((high >> 31 | flags >> 23 & 1) & w.active).any():
            raise Unknown("no model of a swizzled buffer")
        return w.memory, offsets + (((high & 0xFFFF) << 32 | low) + extra(w)), w.on & (offsets + size <= limit)

    return locate
