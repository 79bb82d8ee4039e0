"""Which accesses are sure to come before which, kept as a vector clock for each warp.

An agent is whatever touches shared memory: a warp, each of its three kinds of asynchronous work, and the copies that
report to one mbarrier. It stamps each access with a count that only grows. A warp's clock holds, for each agent, the
highest stamp that is sure to be over. Barriers pass clocks on, and a wait moves the entry of the work waited for.
"""

import numpy as np

from tests.emulator.faults import Unknown

WARP, WGMMA, STORE, COPY = range(4)
_KINDS = ("warp {}", "a wgmma of warp {}", "a TMA store of warp {}", "a cp.async of warp {}")
_MBARRIERS = 128


class Order:
    def __init__(self, warps):
        self.warps = warps
        self.names = [kind.format(warp) for kind in _KINDS for warp in range(warps)]
        self.agents = len(self.names) + _MBARRIERS
        self.clocks = np.zeros((warps, 2, self.agents), np.int32)
        self.seen = self.clocks[:, 0]
        self.fenced = self.clocks[:, 1]  # what had been seen at a proxy fence, and so is visible to wgmma and TMA
        self.tick(np.arange(warps))

    def agent(self, kind, warps):
        return kind * self.warps + warps

    def new_agent(self, name):
        if len(self.names) == self.agents:
            raise Unknown(f"no model of more than {_MBARRIERS} mbarriers")
        self.names.append(name)
        return len(self.names) - 1

    def blank(self):
        return np.zeros_like(self.clocks[0])

    def tick(self, warps):
        self.seen[warps, warps] += 1

    def release(self, warps, clock):
        """Add to `clock` all that these warps have done and seen."""
        np.maximum(clock, self.clocks[warps].max(0), out=clock)
        self.tick(warps)

    def acquire(self, warps, clock):
        self.clocks[warps] = np.maximum(self.clocks[warps], clock)

    def fence(self, warps):
        self.fenced[warps] = self.seen[warps]
        self.tick(warps)


class Groups:
    """The asynchronous work of one kind that some warps have started, in the groups that they committed."""

    def __init__(self, kind):
        self.kind, self.started, self.finished, self._ends = kind, 0, 0, ()

    def start(self):
        """The stamp of one more operation."""
        self.started += 1
        return self.started

    def commit(self):
        self._ends += (self.started,)

    def wait(self, order, warps, pending):
        done = len(self._ends) - pending
        if done > 0:
            self.finished, self._ends = self._ends[done - 1], self._ends[done:]
            order.seen[warps, order.agent(self.kind, warps)] = self.finished
