"""Stepping warps through a kernel: guards, branches, and lanes that part and meet again."""

import functools
import inspect
import itertools

import numpy as np

from tests.emulator.faults import Fault
from tests.emulator.ptx import isa
from tests.emulator.ptx.isa.operands import reader
from tests.emulator.ptx.source import Listing
from tests.emulator.ptx.warps import UNSIGNED

_BRANCHES = {"bra", "bra.uni", "brx.idx", "ret", "exit"}
_MOST_BRANCHES = 1_000_000  # in one program


class Program:
    def __init__(self, text):
        self.listing = Listing(text)
        self._code = self.listing.instructions
        self._end = len(self._code)
        self._targets = {pc: self._targets_of(x) for pc, x in enumerate(self._code) if x.opcode in _BRANCHES}
        self._steps = [None] * self._end  # Only what is reached gets decoded.

    def _targets_of(self, branch):
        if branch.opcode in ("ret", "exit"):
            return [self._end]
        label = branch.operands()[-1]
        labels = self.listing.tables[label] if branch.opcode == "brx.idx" else [label]
        return [self.listing.labels[name] for name in labels]

    @functools.cached_property
    def _meetings(self):
        """For each branch, the first instruction that all ways from it pass: its immediate post-dominator."""
        starts = sorted({0, self._end}.union(*([pc + 1, *targets] for pc, targets in self._targets.items())))
        last = {start: following - 1 for start, following in itertools.pairwise(starts)}
        after = dict.fromkeys(last, frozenset(starts)) | {self._end: frozenset([self._end])}
        changed = True
        while changed:
            changed = False
            for start, pc in reversed(last.items()):
                falls = pc not in self._targets or self._code[pc].guard is not None
                ways = self._targets.get(pc, []) + [pc + 1] * falls
                passed = frozenset.intersection(*(after[way] for way in ways)) | {start}
                changed, after[start] = changed or passed != after[start], passed
        return {pc: max(after[start] - {start}, key=lambda x: len(after[x])) for start, pc in last.items()}

    def _decoded(self, pc):
        instruction = self._code[pc]
        step = None if pc in self._targets else isa.decode(instruction)
        self._steps[pc] = step, instruction.guard, inspect.isgeneratorfunction(step)
        return self._steps[pc]

    def run(self, w):
        """A generator of the `Wait`s on the way to the end. It returns the parts, if the warps branch apart."""
        try:
            return (yield from self._until(w, self._end, None))
        except Fault as fault:
            raise type(fault)(f"{self.place(w)}: {fault}") from None

    def place(self, w):
        instruction = self._code[w.pc]
        text = instruction.text if len(instruction.text) < 160 else instruction.opcode
        return f"{w} at `{text}` ({instruction.place})"

    def _until(self, w, stop, active):
        steps, r = self._steps, w.r
        while (pc := w.pc) != stop:
            step, guard, waits = steps[pc] or self._decoded(pc)
            on = active
            if guard:
                on = r[guard] ^ self._code[pc].negated
                on = on if active is None else on & active
                count = np.count_nonzero(on)
                if not count:
                    w.pc += 1
                    continue
                on = None if count == w.count else on
            if step is None:
                if parts := (yield from self._branch(w, active, on)):
                    return parts
                continue
            if waits:
                yield from step(w, on)
            elif on is None:
                step(w, None)
            else:
                self._masked(w, step, on)
            w.pc += 1
        return []

    def _masked(self, w, step, on):
        before = {name: w.r[name] for name in self._code[w.pc].written}
        step(w, on)
        for name, old in before.items():
            bits = UNSIGNED[self.listing.size(name)]
            w.r[name] = np.where(on, w.r[name].view(bits), old.view(bits))

    def _branch(self, w, active, on):
        pc, targets = w.pc, self._targets[w.pc]
        w.block.branches += 1
        if w.block.branches > _MOST_BRANCHES:
            raise Fault(f"no end after {_MOST_BRANCHES} branches")
        if on is None and len(targets) == 1:
            w.pc = targets[0]
            return []
        to = np.full(w.count, targets[0])
        if len(targets) > 1:
            index = reader(self._code[pc], self._code[pc].operands()[0], "u32")(w.r)
            if index[w.lanes(on)].max() >= len(targets):
                raise Fault("the index lies outside the table")
            to = np.take(targets, index, mode="clip")
        to = to if on is None else np.where(on, to, pc + 1)
        ways, by_warp = np.unique(to[w.lanes(active)]).tolist(), to.reshape(-1, 32)
        if len(ways) == 1:
            w.pc = ways[0]
            return []
        may_part = active is None and w.products.finished == w.products.started
        if may_part and (by_warp == by_warp[:, :1]).all():
            parts = [w.part(by_warp[:, 0] == way) for way in ways]
            for part, way in zip(parts, ways, strict=True):
                part.pc = way
            return parts
        for way in ways:
            w.pc = way
            yield from self._until(w, self._meetings[pc], to == way if active is None else (to == way) & active)
        return []
