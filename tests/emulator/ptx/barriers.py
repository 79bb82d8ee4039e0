"""Named barriers and mbarriers."""

import numpy as np

from tests.emulator.faults import Fault, Race
from tests.emulator.ptx.shared import BASE


class Meeting:
    """One use of a named barrier. With no count of warps, it waits for all that have not ended."""

    def __init__(self, block, expected):
        self._block, self.expected = block, expected
        self.arrived, self.ayes, self.clock = 0, False, block.order.blank()

    def over(self):
        return self.arrived >= (self.expected or self._block.running)


class MBarrier:
    def __init__(self, order, address):
        self._order, self.name = order, f"the mbarrier at byte {address - BASE}"
        self.agent = order.new_agent(f"a TMA load on {self.name}")
        self.stamp = 1  # of the copies that land in this phase

    def start(self, count, write):
        """`write` is the agent and the stamp of the store that initialises it."""
        self.count, self.write = count, write
        self.pending, self.bytes, self.phase = count, 0, 0
        self.gathered, self._completed = self._order.blank(), self._order.blank()
        self._waits = np.zeros(self._order.warps, np.int32)  # the stamp of each warp's wait for the phase before

    def arrive(self, count):
        if count > self.pending:
            raise Fault(f"{self.name} gets more arrivals in one phase than the {self.count} it counts")
        self.pending -= count
        self._complete()

    def land(self, size):
        self.bytes -= size
        self._complete()

    def _complete(self):
        if self.pending or self.bytes:
            return
        if (late := self._waits > self.gathered[0, : len(self._waits)]).any():
            raise Race(f"{self.name} can go two phases ahead of warp {late.argmax()}, whose wait would then miss one")
        self.gathered[0, self.agent] = self.stamp
        self._completed = self.gathered.copy()
        self.pending, self.phase, self.stamp = self.count, self.phase + 1, self.stamp + 1

    def has_passed(self, parity):
        return self.phase % 2 != parity

    def observe(self, warps):
        self._order.acquire(warps, self._completed)
        self._waits[warps] = self._order.seen[warps, warps]

    def __str__(self):
        return f"{self.name}, whose phase {self.phase} lacks {self.pending} arrivals and {self.bytes} bytes"
