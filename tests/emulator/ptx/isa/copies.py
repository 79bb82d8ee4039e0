"""Asynchronous copies: cp.async, and those by TMA. Their stamps stay open until something waits for them."""

import functools

import numpy as np

from tests.emulator import formats
from tests.emulator.faults import Fault, Unknown
from tests.emulator.ptx.isa.operands import locator, reader
from tests.emulator.ptx.isa.registry import decodes
from tests.emulator.ptx.isa.sync import SHARED
from tests.emulator.ptx.isa.transfers import aligned
from tests.emulator.ptx.order import COPY, STORE
from tests.emulator.ptx.warps import Wait, same


@decodes(rf"cp.async.c[ag].{SHARED}.global(?:.L2::\d+B)?")
def _copy(instruction, target, source, size, wanted=None):
    to, start = locator(instruction, target), locator(instruction, source)
    read, size = reader(instruction, wanted or size, "u32"), int(size, 0)

    def step(w, on):
        block, lanes = w.block, w.lanes(on)
        addresses, counts, warps = start(w.r)[lanes], read(w.r)[lanes], w.warp[lanes]
        rows = np.zeros((len(lanes), size), np.uint8)
        for count in set(counts.tolist()) - {0}:
            rows[counts == count, :count] = block.launch.memory.get(aligned(addresses[counts == count], size), count)
        agents = block.order.agent(COPY, warps)
        block.shared.store(to(w.r)[lanes], rows, block.order.seen, warps, agents, w.copies.start())

    return step


@decodes(rf"cp.async.mbarrier.arrive(?P<counted>.noinc)?.{SHARED}.b64")
def _arrive_after_copies(instruction, address, counted):
    locate = locator(instruction, address)

    def step(w, on):
        warps, arrivals, stamp = w.active(on), len(w.lanes(on)), w.copies.started
        barrier = w.block.mbarrier(same(locate(w.r), on, "the mbarrier"), warps)
        barrier.pending += 0 if counted else arrivals

        def land():
            agents = w.block.order.agent(COPY, warps)
            barrier.gathered[0, agents] = np.maximum(barrier.gathered[0, agents], stamp)
            barrier.arrive(arrivals)

        w.block.later(land)

    return step


@decodes(r"cp.async(?P<bulk>.bulk)?.commit_group")
def _commit(instruction, bulk):
    return lambda w, on: (w.stores if bulk else w.copies).commit()


@decodes(r"cp.async.wait_group")
@decodes(r"cp.async(?P<bulk>.bulk).wait_group(?:.read)?")
def _wait(instruction, pending, bulk=None):
    return lambda w, on: (w.stores if bulk else w.copies).wait(w.block.order, w.active(on), int(pending, 0))


def _boxes(instruction, tensor, buffer):
    """A generator function of (lane, descriptor, corner, shared addresses) for each lane that starts a copy."""
    find, locate = locator(instruction, tensor), locator(instruction, buffer)
    reads = [reader(instruction, x, "s32") for x in tensor.coordinates]

    def boxes(w, on):
        for lane in w.lanes(on):
            descriptor = w.block.launch.maps.get(int(find(w.r)[lane]))
            if descriptor is None:
                raise Unknown("no model of a descriptor that is not an argument")
            corner = [int(read(w.r)[lane]) for read in reads]
            yield lane, descriptor, corner, descriptor.pieces(int(locate(w.r)[lane]))

    return boxes


def _land(instruction, block, pieces, rows, clock, barrier):
    try:
        block.shared.store(pieces, rows, clock, np.zeros(len(pieces), int), barrier.agent, barrier.stamp)
        barrier.land(rows.size)
    except Fault as fault:
        raise type(fault)(f"the copy of `{instruction.text}` ({instruction.place}): {fault}") from None


@decodes(r"cp.async.bulk.tensor.[1-5]d.shared::(?:cta|cluster).global.mbarrier::complete_tx::bytes")
def _load(instruction, buffer, tensor, mbarrier):
    boxes, locate = _boxes(instruction, tensor, buffer), locator(instruction, mbarrier)

    def step(w, on):
        block = w.block
        for lane, descriptor, corner, pieces in boxes(w, on):
            warp = w.warp[lane : lane + 1]
            barrier, clock = block.mbarrier(int(locate(w.r)[lane]), warp), block.order.seen[warp]
            block.order.tick(warp)
            block.later(functools.partial(_land, instruction, block, pieces, descriptor.read(corner), clock, barrier))
        yield Wait()

    return step


def _sum(old, new, kind):
    if kind is None:
        raise Unknown("no model of a reduction by TMA on this type")
    kind = kind.replace("s", "i")
    a, b = (formats.from_bits(x.view(f"u{formats.bits_of(kind) // 8}"), kind) for x in (old, new))
    return formats.to_bits(a + b, kind).view(np.uint8)


@decodes(r"cp.async.bulk.tensor.[1-5]d.global.shared::cta.bulk_group")
@decodes(r"cp.reduce.async.bulk.tensor.[1-5]d.global.shared::cta(?P<adds>.add)(?:.tile)?.bulk_group")
def _store(instruction, tensor, buffer, adds=None):
    boxes = _boxes(instruction, tensor, buffer)

    def step(w, on):
        for lane, descriptor, corner, pieces in boxes(w, on):
            rows = w.block.shared.load_async(pieces, w.warp[lane : lane + 1], STORE, w.stores.start())
            descriptor.write(corner, _sum(descriptor.read(corner), rows, descriptor.kind) if adds else rows)

    return step
