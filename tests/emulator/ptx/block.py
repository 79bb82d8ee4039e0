"""One program of a launch: what its warps share, and the seeded order in which they and their copies go on."""

import dataclasses
from collections.abc import Generator

import numpy as np

from tests.emulator.faults import Deadlock, Fault, Race
from tests.emulator.memory import Scratch
from tests.emulator.ptx.order import Order
from tests.emulator.ptx.shared import BASE, Shared
from tests.emulator.ptx.warps import Wait, Warps

_RESHUFFLE = 0.02  # at each turn


@dataclasses.dataclass
class _Task:
    warps: Warps
    steps: Generator
    rank: float
    wait: Wait = dataclasses.field(default_factory=Wait)


class Block:
    """Whoever ranks highest runs whenever it can, so that each role in turn gets as far ahead as barriers allow."""

    def __init__(self, program, launch, constants, draw):
        self._program, self._draw = program, draw
        self.listing, self.launch, self.constants = program.listing, launch, constants
        self.running = launch.warps  # those that have not ended
        self.order = Order(launch.warps)
        self.shared = Shared(launch.shared_bytes, self.order)
        self.local = Scratch((32 * launch.warps,), self.listing.local_bytes)
        self.meetings, self.mbarriers, self.branches = {}, {}, 0
        self.registers = np.full(launch.warps, self.listing.settings.get("maxnreg", 0))  # of a thread of each warp
        self.spare_registers = 0
        self._tasks, self._landings = [], []

    def later(self, land):
        """Have a function called at some later turn: at the latest, when no warp can go on."""
        self._landings.append(land)

    def mbarrier(self, address, warps):
        barrier = self.mbarriers.get(address)
        if barrier is None or self.shared.last_write(address) != barrier.write:
            raise Fault(f"byte {address - BASE} of shared memory holds no mbarrier")
        writer, stamp = barrier.write
        if (self.order.seen[warps, writer] < stamp).any():
            raise Race(f"{barrier.name} is used with no barrier since warp {writer} initialised it")
        return barrier

    def _start(self, warps):
        self._tasks.append(_Task(warps, self._program.run(warps), self._draw.random()))

    def run(self):
        draw, ids = self._draw, np.arange(self.running)
        for first in ids[::4]:
            self._start(Warps(self, ids[first : first + 4]))
        copies_rank = draw.random()
        while self._tasks or self._landings:
            if draw.random() < _RESHUFFLE:
                copies_rank = draw.random()
                for task in self._tasks:
                    task.rank = draw.random()
            task = max((x for x in self._tasks if x.wait.over()), key=lambda x: x.rank, default=None)
            if self._landings and (task is None or task.rank < copies_rank):
                self._landings.pop(draw.randrange(len(self._landings)))()
            elif task is None:
                waits = (f"\n  {self._program.place(x.warps)}: {x.wait.reason}" for x in self._tasks)
                raise Deadlock("every warp waits" + "".join(waits))
            else:
                self._advance(task)

    def _advance(self, task):
        try:
            task.wait = next(task.steps)
        except StopIteration as end:
            self._tasks.remove(task)
            for part in end.value:
                self._start(part)
            if not end.value:
                self._retire(task.warps)

    def _retire(self, w):
        self.running -= len(w.ids)
        if w.stores.finished < w.stores.started:
            raise Race(f"the end of {w} comes while a TMA store may still be reading shared memory")
