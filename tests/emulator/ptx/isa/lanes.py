"""Instructions across the lanes of a warp. Their mask of members must name the lanes that are on."""

import numpy as np

from tests.emulator.faults import Fault
from tests.emulator.ptx.isa.operands import as_tuple, reader, writer
from tests.emulator.ptx.isa.registry import decodes

REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}
REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def whole_warps(on):
    if on is not None and (on.reshape(-1, 32) != on[::32, None]).any():
        raise Fault("only some lanes of a warp reach an instruction that needs them all")


def _members(instruction, operand):
    read = reader(instruction, operand, "s32")

    def check(w, on):
        whole_warps(on)
        if (read(w.r) != -1).any():
            raise Fault("the mask of members leaves out lanes that are on")

    return check


@decodes(r"shfl.sync.(?P<mode>idx|bfly|up|down).b32")
def _shuffle(instruction, targets, source, choice, limits, members, mode):
    writes = [writer(instruction, *pair) for pair in zip(as_tuple(targets), ("b32", "pred"), strict=False)]
    read, check = reader(instruction, source, "b32"), _members(instruction, members)
    read_choice, read_limits = (reader(instruction, x, "s32") for x in (choice, limits))

    def step(w, on):
        check(w, on)
        lane, b, c = w.lane, read_choice(w.r) & 31, read_limits(w.r)
        segment = c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        if mode == "idx":
            other = lane & segment | b & ~segment
        else:
            other = lane ^ b if mode == "bfly" else lane - b if mode == "up" else lane + b
        inside = other >= bound if mode == "up" else other <= bound
        values = read(w.r)[np.arange(w.count) + np.where(inside, other - lane, 0)]
        for write, result in zip(writes, (values, inside), strict=False):
            write(w.r, result)

    return step


def _across(instruction, target, to, source, kind, members, function):
    """`function` takes (warps, 32) values to one for each warp."""
    write, read = writer(instruction, target, to), reader(instruction, source, kind)
    check = _members(instruction, members)

    def step(w, on):
        check(w, on)
        write(w.r, function(read(w.r).reshape(-1, 32)).repeat(32))

    return step


@decodes(rf"redux.sync.(?P<name>{'|'.join(REDUCTIONS)}).(?P<kind>[bus]32)")
def _reduce(instruction, target, source, members, name, kind):
    return _across(instruction, target, kind, source, kind, members, lambda x: REDUCTIONS[name].reduce(x, 1))


@decodes(r"vote.sync.ballot.b32")
def _ballot(instruction, target, source, members):
    return _across(instruction, target, "b32", source, "pred", members, lambda x: (x << np.arange(32)).sum(1))


@decodes(r"elect.sync")
def _elect(instruction, targets, members):
    lane, elected = writer(instruction, targets[0], "b32"), writer(instruction, targets[1], "pred")
    check = _members(instruction, members)

    def step(w, on):
        check(w, on)
        lane(w.r, np.zeros(w.count))
        elected(w.r, w.lane == 0)

    return step


@decodes(r"bar.warp.sync")
def _meet(instruction, members):
    return _members(instruction, members)
