"""Loads, stores and atomics."""

import functools

import numpy as np

from tests.emulator import formats
from tests.emulator.faults import Fault
from tests.emulator.ptx.isa.lanes import REDUCTIONS, whole_warps
from tests.emulator.ptx.isa.operands import HALVES, as_tuple, dtype_of, locator, reader, widened, writer
from tests.emulator.ptx.isa.registry import decodes
from tests.emulator.ptx.source import size_of

_HINTS = r"(?:.(?:nc|ca|cg|cs|cv|wb|wt|gpu|cta|sys|relaxed|acquire|release|acq_rel|L1::evict_\w+|L2::cache_hint))*"
_SPACE = rf"(?:.volatile)?.(?P<space>global|shared|local)(?:::cta)?{_HINTS}"
_TYPE = r"(?:.v[248])?.(?P<kind>[busf](?:8|16|32|64))"
_UPDATES = REDUCTIONS | {
    "exch": lambda old, new: new,
    "cas": lambda old, wanted, new: np.where(old == wanted, new, old),
}
_ATOMIC = rf"{_HINTS}.global{_HINTS}.(?P<name>{'|'.join(_UPDATES)})(?:.noftz)?{_HINTS}(?:.v[248])?"
_ATOMIC += rf".(?P<kind>[busf](?:32|64)|{'|'.join(HALVES)})"


def aligned(addresses, size):
    if (addresses & size - 1).any():
        raise Fault(f"a global address is not a multiple of {size}")
    return addresses


def _as_integer(kind):
    return kind.replace("f", "b")


def _by_thread(w, lanes, addresses):
    """(an address for each thread of the program, the threads that are on)"""
    spread = np.zeros(32 * w.block.launch.warps, np.int64)
    spread[w.thread[lanes]] = addresses
    return spread, w.thread[lanes]


def _scatter(w, lanes, columns, writes):
    """Give each register its column, which has a value for each of `lanes`."""
    full = np.zeros((len(writes), w.count), columns.dtype)
    full[:, lanes] = columns.T
    for write, values in zip(writes, full, strict=True):
        write(w.r, values)


@decodes(rf"ld.param(?:::entry)?{_TYPE}")
def _parameter(instruction, target, address, kind):
    write, place = writer(instruction, target, _as_integer(kind)), slice(address.offset, address.offset + size_of(kind))

    def step(w, on):
        value = w.block.launch.parameters[address.base][place].view(dtype_of(_as_integer(kind)))
        write(w.r, value.repeat(w.count))

    return step


@decodes(rf"ld{_SPACE}{_TYPE}")
def _load(instruction, targets, address, policy=None, *, space, kind):
    kind, locate = _as_integer(kind), locator(instruction, address)
    writes = [writer(instruction, name, kind) for name in as_tuple(targets)]
    size = size_of(kind) * len(writes)

    def step(w, on):
        lanes = w.lanes(on)
        addresses = locate(w.r)[lanes]
        if space == "shared":
            rows = w.block.shared.load(addresses, size, w.warp[lanes])
        elif space == "local":
            rows = w.block.local.load(*_by_thread(w, lanes, addresses), size)
        else:
            rows = w.block.launch.memory.get(aligned(addresses, size), size)
        _scatter(w, lanes, rows.view(dtype_of(kind)), writes)

    return step


@decodes(rf"st{_SPACE}{_TYPE}")
def _store(instruction, address, sources, policy=None, *, space, kind):
    locate, reads = (
        locator(instruction, address),
        [reader(instruction, x, _as_integer(kind)) for x in as_tuple(sources)],
    )

    def step(w, on):
        lanes = w.lanes(on)
        addresses, rows = locate(w.r)[lanes], np.stack([read(w.r) for read in reads], 1)[lanes].view(np.uint8)
        if space == "shared":
            w.block.shared.store_by_warps(addresses, rows, w.warp[lanes])
        elif space == "local":
            w.block.local.store(*_by_thread(w, lanes, addresses), rows)
        else:
            w.block.launch.memory.set(aligned(addresses, rows.shape[1]), rows)

    return step


def _on_halves(update, kind, old, new):
    return formats.to_bits(update(widened(old, kind), widened(new, kind)), kind.removesuffix("x2"))


@decodes(rf"atom{_ATOMIC}")
def _atomic(instruction, targets, address, *sources, name, kind):
    update = _UPDATES[name]
    if kind in HALVES:
        update, kind = functools.partial(_on_halves, update, kind), f"b{8 * size_of(kind)}"
    locate, writes = locator(instruction, address), [writer(instruction, x, kind) for x in as_tuple(targets)]
    reads = [[reader(instruction, x, kind) for x in as_tuple(source)] for source in sources]
    size, dtype = size_of(kind) * len(writes), dtype_of(kind)

    def step(w, on):
        lanes, memory = w.lanes(on), w.block.launch.memory
        addresses = aligned(locate(w.r)[lanes], size)
        values = [np.stack([read(w.r) for read in source], 1)[lanes] for source in reads]
        old, left = np.empty_like(values[0]), np.arange(len(lanes))
        while len(left):  # Lanes that share an address take turns.
            first = np.unique(addresses[left], return_index=True)[1]
            now, left = left[first], np.delete(left, first)
            old[now] = memory.get(addresses[now], size).view(dtype)
            memory.set(addresses[now], update(old[now], *(x[now] for x in values)).view(np.uint8))
        _scatter(w, lanes, old, writes)

    return step


@decodes(rf"red{_ATOMIC}")
def _reduction(instruction, address, source, name, kind):
    return _atomic(instruction, ("_",) * len(as_tuple(source)), address, source, name=name, kind=kind)


_MATRICES = r"sync.aligned.m8n8.x[124](?P<turned>.trans)?.shared(?:::cta)?.b16"


def _matrix_rows(w, on, count):
    """(the warps that are on, the lanes that give the address of a row)"""
    whole_warps(on)
    lanes = w.lanes(on)
    return lanes, lanes.reshape(-1, 32)[:, : 8 * count].ravel()


@decodes(rf"ldmatrix.{_MATRICES}")
def _load_matrices(instruction, targets, address, turned):
    locate, writes = locator(instruction, address), [writer(instruction, x, "b32") for x in as_tuple(targets)]

    def step(w, on):
        lanes, rows = _matrix_rows(w, on, len(writes))
        x = w.block.shared.load(locate(w.r)[rows], 16, w.warp[rows]).view(np.uint16).reshape(-1, len(writes), 8, 8)
        words = np.ascontiguousarray(x.swapaxes(2, 3) if turned else x).view(np.uint32)
        _scatter(w, lanes, words.reshape(-1, len(writes), 32).swapaxes(1, 2).reshape(-1, len(writes)), writes)

    return step


@decodes(rf"stmatrix.{_MATRICES}")
def _store_matrices(instruction, address, sources, turned):
    locate, reads = locator(instruction, address), [reader(instruction, x, "b32") for x in as_tuple(sources)]

    def step(w, on):
        lanes, rows = _matrix_rows(w, on, len(reads))
        x = np.stack([read(w.r)[lanes].view(np.uint16).reshape(-1, 8, 8) for read in reads], 1)
        data = np.ascontiguousarray(x.swapaxes(2, 3) if turned else x).view(np.uint8).reshape(-1, 16)
        w.block.shared.store_by_warps(locate(w.r)[rows], data, w.warp[rows])

    return step
