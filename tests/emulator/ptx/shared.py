"""A program's shared memory. Beside each byte lie the stamps of its last write and of each agent's last read.

Two accesses race unless a clock puts one before the other, so a race is found in whatever order the warps happen to
run. An access is a number of aligned pieces of one size, and `warps` gives the warp of each.
"""

import numpy as np

from tests.emulator.faults import Fault, OutOfBounds, Race

BASE = 1024  # The hardware keeps the first KiB.
_PAGE = 256


def swizzled(addresses, width):
    """Where 16-byte pieces lie under the swizzle of `width` bytes. 16 is none."""
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4


class Shared:
    def __init__(self, size, order):
        self.size, self._order = size, order
        self._padded = -(-(BASE + size) // _PAGE) * _PAGE
        self._bytes = np.full(self._padded, 0xFF, np.uint8)
        self._writer, self._written = np.zeros(self._padded, np.int16), np.zeros(self._padded, np.int32)
        self._reads = {}
        self._page_reads = np.zeros((order.agents, self._padded // _PAGE), np.int32)  # to pass over most agents quickly

    def _pieces(self, addresses, size):
        """(their numbers, the pages that they span)"""
        low, high = int(addresses.min()), int(addresses.max())
        if low < BASE or high + size > BASE + self.size:
            worst = (low if low < BASE else high) - BASE
            raise OutOfBounds(f"{size} bytes at offset {worst} of shared memory, which has {self.size}")
        if (addresses & size - 1).any():
            raise Fault(f"a shared address is not a multiple of {size}")
        return addresses // size, slice(low // _PAGE, high // _PAGE + 1)

    def _refuse(self, racing, addresses, who, does, others, did, why="with nothing to order the two"):
        if racing.any():
            piece, byte = np.argwhere(racing)[0]
            agent = np.broadcast_to(who, len(racing))[piece]
            other = np.broadcast_to(others, racing.shape)[piece, byte]
            names, at = self._order.names, addresses[piece] + byte - BASE
            raise Race(f"{names[agent]} {does} byte {at} of shared memory, which {names[other]} {did}, {why}")

    def _last_writes(self, pieces, size):
        return (x.reshape(-1, size).take(pieces, 0) for x in (self._writer, self._written))

    def _note_read(self, agent, stamp, pieces, pages, size):
        if agent not in self._reads:
            self._reads[agent] = np.zeros(self._padded, np.int32)
        self._reads[agent].reshape(-1, size)[pieces] = stamp
        self._page_reads[agent, pages] = stamp

    def load(self, addresses, size, warps):
        """By the warps themselves."""
        pieces, pages = self._pieces(addresses, size)
        seen, (writer, written) = self._order.seen, self._last_writes(pieces, size)
        self._refuse(written > seen[warps[:, None], writer], addresses, warps, "reads", writer, "writes")
        for warp in set(warps.tolist()):
            self._note_read(warp, seen[warp, warp], pieces[warps == warp], pages, size)
        return self._bytes.reshape(-1, size).take(pieces, 0)

    def load_async(self, addresses, warps, kind, stamp):
        """16-byte pieces, all of which a wgmma or a TMA store of each of these warps reads."""
        order, (pieces, pages) = self._order, self._pieces(addresses, 16)
        (writer, written), agents = self._last_writes(pieces, 16), order.agent(kind, warps)
        seen, fenced = order.clocks[warps].min(0)
        fenced[order.warps :] = seen[order.warps :]  # Only a warp's own stores need the fence.
        if (unfenced := written > fenced.take(writer)).any():
            self._refuse(written > seen[writer], addresses, agents[0], "reads", writer, "writes")
            self._refuse(unfenced, addresses, agents[0], "reads", writer, "wrote", "with no proxy fence between")
        for agent in agents.tolist():
            self._note_read(agent, stamp, pieces, pages, 16)
        return self._bytes.reshape(-1, 16).take(pieces, 0)

    def store(self, addresses, rows, clocks, warps, agents, stamps):
        """`clocks[warps]` is what was over when each piece was started. Agents may write equal values side by side."""
        size = rows.shape[1]
        (pieces, pages), data = self._pieces(addresses, size), self._bytes.reshape(-1, size)
        writer, written = self._last_writes(pieces, size)
        if (unordered := written > clocks[warps[:, None], writer]).any():
            self._refuse(unordered & (data[pieces] != rows), addresses, agents, "writes", writer, "writes")
        oldest = clocks[list(set(warps.tolist()))].min(0)
        for reader in np.flatnonzero(self._page_reads[:, pages].max(1) > oldest).tolist():
            read = self._reads[reader].reshape(-1, size).take(pieces, 0)
            self._refuse(read > clocks[warps, reader][:, None], addresses, agents, "writes", reader, "reads")
        data[pieces] = rows
        self._writer.reshape(-1, size)[pieces] = np.reshape(agents, (-1, 1))
        self._written.reshape(-1, size)[pieces] = np.reshape(stamps, (-1, 1))
        if (lost := data.take(pieces, 0) != rows).any():
            self._refuse(lost, addresses, agents, "writes", self._writer.reshape(-1, size)[pieces], "writes")

    def store_by_warps(self, addresses, rows, warps):
        seen = self._order.seen
        self.store(addresses, rows, seen, warps, warps, seen[warps, warps])

    def last_write(self, address):
        """(agent, stamp)"""
        return self._writer[address], self._written[address]
