"""Control flow: running a listing on a batch of waves.

The waves that are furthest behind run together, as one array, up to the next label, branch or barrier. So waves that
part ways meet again where their paths join.
"""

import re
from typing import NamedTuple

import numpy as np

from tests.emulator import assembly, isa
from tests.emulator.faults import Fault, Race

_CONTROL = re.compile(r"(s_endpgm|s_barrier|s_barrier_wait|s_branch|s_cbranch_(scc[01]|vccn?z|execn?z))(?: +(\S+))?")
_CONDITIONS = {
    None: lambda w: True,
    "scc0": lambda w: ~w.scc[:, 0],
    "scc1": lambda w: w.scc[:, 0],
    "vccz": lambda w: ~w.mask(assembly.VCC).any(1),
    "vccnz": lambda w: w.mask(assembly.VCC).any(1),
    "execz": lambda w: ~w.on.any(1),
    "execnz": lambda w: w.on.any(1),
}
_ENDED = 2**30


def _whole_waves(w):
    """Triton means every thread to reach each barrier. A lane that is off has been parted from the rest by LLVM."""
    if (w.active & ~w.on).any():
        raise Race("a wave reaches the barrier without some of its lanes")


class _Block(NamedTuple):
    steps: list  # of (line, function)
    next: int
    barrier: bool = False
    target: int | None = None
    taken: object = None


class Program:
    """Instructions are decoded when they are first reached, and once."""

    def __init__(self, text, chip, name="kernel"):
        self.listing, self.chip, self.name = assembly.parse(text), chip, name
        self._starts = set(self.listing.labels.values())
        self._blocks = {}

    def _located(self, fault, line):
        return type(fault)(f"{self.name} on {self.chip.arch}, at `{line}`: {fault}")

    def _decode(self, at):
        steps = []
        for after, line in enumerate(self.listing.lines[at:], at + 1):
            if control := _CONTROL.fullmatch(line):
                name, condition, label = control.groups()
                if "branch" in name:
                    return _Block(steps, after, False, self.listing.labels[label], _CONDITIONS[condition])
                if name == "s_endpgm":
                    return _Block(steps, _ENDED)
                return _Block([*steps, (line, _whole_waves)], after, barrier=True)
            try:
                if step := isa.decode(line, self.chip):
                    steps.append((line, step))
            except Fault as fault:
                raise self._located(fault, line) from None
            if after in self._starts:
                return _Block(steps, after)
        raise Fault(f"{self.name} runs past its last instruction")

    def run(self, w, most_blocks=300_000):
        """Until every wave has ended."""
        at, waiting = np.zeros(w.count, int), np.zeros(w.count, bool)
        with np.errstate(all="ignore"):
            for _ in range(most_blocks):
                ready = np.where(waiting, _ENDED, at)
                if (first := ready.min()) == _ENDED:
                    return
                active = ready == first
                w.activate(active)
                block = self._blocks.get(first) or self._blocks.setdefault(first, self._decode(first))
                self._execute(block, w)
                at[active] = block.next
                if block.taken:
                    at[active & block.taken(w)] = block.target
                elif block.barrier or block.next == _ENDED:
                    waiting |= active & block.barrier
                    met = (waiting | (at == _ENDED)).reshape(-1, w.waves_per_group).all(1)
                    w.lds.barrier(met)
                    waiting &= ~met.repeat(w.waves_per_group)
        raise Fault(f"{self.name} has not ended after {most_blocks} blocks of instructions")

    def _execute(self, block, w):
        try:
            for line, step in block.steps:  # noqa: B007
                step(w)
        except Fault as fault:
            raise self._located(fault, line) from None
