"""Barriers, fences, and handing registers between roles."""

import numpy as np

from tests.emulator.faults import Fault, Unknown
from tests.emulator.ptx.barriers import MBarrier, Meeting
from tests.emulator.ptx.isa.lanes import whole_warps
from tests.emulator.ptx.isa.operands import locator, reader, writer
from tests.emulator.ptx.isa.registry import decodes
from tests.emulator.ptx.warps import Wait, same

SHARED = r"shared(?:::cta)?"


@decodes(r"bar(?:rier)?(?:.cta)?.(?P<action>sync|arrive)(?:.aligned)?")
def _named(instruction, name, threads="0", *, action):
    read_name, read_threads = reader(instruction, name, "u32"), reader(instruction, threads, "u32")

    def step(w, on):
        yield from _meet(w, on, read_name, read_threads, waits=action == "sync")

    return step


@decodes(r"bar(?:rier)?(?:.cta)?.red.or(?:.aligned)?.pred")
def _vote(instruction, target, name, threads, source):
    read_name, read_threads = reader(instruction, name, "u32"), reader(instruction, threads, "u32")
    write, read = writer(instruction, target, "pred"), reader(instruction, source, "pred")

    def step(w, on):
        meeting = yield from _meet(w, on, read_name, read_threads, waits=True, ayes=read(w.r)[w.lanes(on)].any())
        write(w.r, np.full(w.count, meeting.ayes) if on is None else np.where(on, meeting.ayes, w.r[target]))

    return step


def _meet(w, on, read_name, read_threads, *, waits, ayes=False):
    whole_warps(on)
    block, warps = w.block, w.active(on)
    number, expected = same(read_name(w.r), on, "the barrier"), same(read_threads(w.r), on, "its count") // 32
    if number > 15:
        raise Fault("there are only 16 named barriers")
    meeting = block.meetings.get(number)
    if meeting is None or meeting.over():
        meeting = block.meetings[number] = Meeting(block, expected)
    meeting.arrived += len(warps)
    meeting.ayes |= ayes
    if meeting.expected != expected or 0 < expected < meeting.arrived:
        raise Fault(f"the warps at barrier {number} disagree with its count")
    block.order.release(warps, meeting.clock)
    if waits:
        yield Wait(meeting.over, f"for the other warps at barrier {number}")
        block.order.acquire(warps, meeting.clock)
    return meeting


@decodes(rf"mbarrier.init.{SHARED}.b64")
def _initialise(instruction, address, count):
    locate, read = locator(instruction, address), reader(instruction, count, "u32")

    def step(w, on):
        block, lanes = w.block, w.lanes(on)
        addresses = locate(w.r)[lanes]
        block.shared.store_by_warps(addresses, np.full((len(lanes), 8), 0xFF, np.uint8), w.warp[lanes])
        for at, arrivals in zip(addresses.tolist(), read(w.r)[lanes].tolist(), strict=True):
            if at not in block.mbarriers:
                block.mbarriers[at] = MBarrier(block.order, at)
            block.mbarriers[at].start(arrivals, block.shared.last_write(at))

    return step


@decodes(rf"mbarrier.inval.{SHARED}.b64")
def _invalidate(instruction, address):
    locate = locator(instruction, address)

    def step(w, on):
        w.block.mbarrier(same(locate(w.r), on, "the mbarrier"), w.active(on)).write = None

    return step


@decodes(rf"mbarrier.arrive(?P<expects>.expect_tx)?(?:.release.cta)?.{SHARED}.b64")
def _arrive(instruction, state, address, amount="1", *, expects):
    if state != "_":
        raise Unknown("no model of the state that an arrival returns")
    locate, read = locator(instruction, address), reader(instruction, amount, "u32")

    def step(w, on):
        addresses, amounts = locate(w.r), read(w.r)
        for lane in w.lanes(on):
            warp = w.warp[lane : lane + 1]
            barrier = w.block.mbarrier(int(addresses[lane]), warp)
            w.block.order.release(warp, barrier.gathered)
            barrier.bytes += int(amounts[lane]) if expects else 0
            barrier.arrive(1 if expects else int(amounts[lane]))
        yield Wait()

    return step


@decodes(rf"mbarrier.try_wait.parity(?:.acquire.cta)?.{SHARED}.b64")
def _wait(instruction, target, address, parity, patience=None):
    """It may give up after any time, so the kernel tries in a loop. Here it never gives up."""
    write, locate = writer(instruction, target, "pred"), locator(instruction, address)
    read = reader(instruction, parity, "u32")

    def step(w, on):
        warps, wanted = w.active(on), same(read(w.r), on, "the parity") & 1
        barrier = w.block.mbarrier(same(locate(w.r), on, "the mbarrier"), warps)
        yield Wait(lambda: barrier.has_passed(wanted), barrier)
        barrier.observe(warps)
        write(w.r, np.ones(w.count, bool) if on is None else on | w.r[target])

    return step


@decodes(rf"fence.proxy.async(?:.{SHARED})?")
def _proxy_fence(instruction):
    return lambda w, on: w.block.order.fence(w.active(on))


@decodes(r"setmaxnreg.(?P<way>inc|dec).sync.aligned.u32")
def _set_registers(instruction, count, way):
    count = int(count)

    def step(w, on):
        block, warps = w.block, w.active(on)
        more = int((count - block.registers[warps]).sum())
        if more < 0 if way == "inc" else more > 0:
            raise Fault(f"a thread has {block.registers[warps[0]]} registers before it")
        yield Wait(lambda: more <= block.spare_registers, "for registers that no warp gives up")
        block.spare_registers -= more
        block.registers[warps] = count

    return step


@decodes(r"griddepcontrol.(?:wait|launch_dependents)")
def _dependent_launch(instruction):
    """Each launch ends before the next starts, which is one of the orders that these allow."""
    return lambda w, on: None
