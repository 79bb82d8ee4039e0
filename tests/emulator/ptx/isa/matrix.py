"""Matrix products of 16-bit floats: a warp's mma, and a warpgroup's asynchronous wgmma. Sums are NumPy's float32."""

import functools

import numpy as np

from tests.emulator.faults import Fault, Race, Unknown
from tests.emulator.ptx.isa.lanes import whole_warps
from tests.emulator.ptx.isa.operands import key_of, reader, widened, writer
from tests.emulator.ptx.isa.registry import decodes
from tests.emulator.ptx.order import WGMMA
from tests.emulator.ptx.shared import swizzled
from tests.emulator.ptx.warps import same


class Promised:
    """A register that a wgmma writes. Until the wait, only a move or the next wgmma may take it."""

    __slots__ = ("_groups", "_stamp", "values")
    dtype = np.dtype(np.float32)

    def __init__(self, values, groups, stamp):
        self.values, self._groups, self._stamp = values, groups, stamp

    def view(self, dtype):
        if self._groups.finished < self._stamp:
            raise Race("it reads the result of a wgmma that has not been waited for")
        return self.values.view(dtype)


def _left(registers, kind):
    """(warps, 16, k). A lane holds two neighbours of row `lane // 4`; registers go down 8 rows, then along 8."""
    x = widened(np.stack(registers), kind).reshape(len(registers) // 2, 2, -1, 8, 8)
    return x.transpose(2, 1, 3, 0, 4).reshape(x.shape[2], 16, -1)


def _as_registers(x):
    """(warps, 16, n) sums as (registers, lanes)."""
    return x.reshape(len(x), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, 32 * len(x))


@decodes(r"mma.sync.aligned.m16n8k(?:8|16).row.col.f32.(?P<kind>b?f16).(?P=kind).f32")
def _mma(instruction, targets, a, b, c, kind):
    writes = [writer(instruction, name, "f32") for name in targets]
    a, b, c = ([reader(instruction, x, to) for x in xs] for xs, to in ((a, "b32"), (b, "b32"), (c, "f32")))

    def step(w, on):
        whole_warps(on)
        left, right, sums = ([read(w.r) for read in reads] for reads in (a, b, c))
        right = (
            widened(np.stack(right), kind).reshape(len(b), -1, 8, 8).transpose(1, 0, 3, 2).reshape(-1, 8 * len(b), 8)
        )
        for write, values in zip(writes, _as_registers(_left(left, kind) @ right) + sums, strict=True):
            write(w.r, values)

    return step


@functools.lru_cache(maxsize=4096)
def _pieces(descriptor, rows, turned):
    """The addresses of an operand's 16-byte pieces: (rows, 2), or (16, rows / 8) if `turned`.

    Rows are its M or N, and each has 16 elements of K. A piece holds 8 of one row, or if `turned` one of 8 rows.
    """
    if descriptor >> 49 & 7:
        raise Unknown("no model of a descriptor's base offset")
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    width = (16, 128, 64, 32)[descriptor >> 62]
    if turned:
        k, piece = np.ogrid[:16, : rows // 8]
        along, down = (stride, leading) if width == 16 else (leading, stride)
        offsets = piece // (width // 16) * along + piece % (width // 16) * 16 + k // 8 * down + k % 8 * width
    else:
        row, piece = np.ogrid[:rows, :2]
        offsets = row // 8 * stride + row % 8 * width + piece * (leading if width == 16 else 16)
    return swizzled(start + offsets, width).ravel()


def _from_shared(w, descriptor, rows, turned, kind, stamp):
    """(rows, 16)"""
    pieces = _pieces(same(descriptor, None, "a descriptor"), rows, turned)
    x = widened(w.block.shared.load_async(pieces, w.ids, WGMMA, stamp), kind)
    return x.reshape(16, rows).T if turned else x.reshape(rows, 16)


def _together(on):
    if on is not None:
        raise Fault("only some lanes of a warpgroup reach a wgmma")


@decodes(r"wgmma.mma_async.sync.aligned.m64n(?P<columns>\d+)k16.f32.(?P<kind>b?f16).(?P=kind)")
def _wgmma(instruction, sums, a, b, adds, sign_a, sign_b, *turned, columns, kind):
    in_registers, sign, turned = isinstance(a, tuple), int(sign_a) * int(sign_b), [x == "1" for x in turned]
    read_a = [key_of(instruction, x, 4) for x in a] if in_registers else reader(instruction, a, "b64")
    read_b, read_adds = reader(instruction, b, "b64"), reader(instruction, adds, "pred")

    def step(w, on):
        _together(on)
        r, groups = w.r, w.products
        stamp = groups.start()
        if in_registers:
            w.held += [(stamp, key, r[key]) for key in read_a]
            left = _left([r[key].view(np.uint32) for key in read_a], kind)
        else:
            left = _from_shared(w, read_a(r), 64, turned[0], kind, stamp).reshape(4, 16, 16)[w.ids % 4]
        right = _from_shared(w, read_b(r), int(columns), turned[-1], kind, stamp)
        result = _as_registers((sign * left.reshape(-1, 16) @ right.T).reshape(len(left), 16, -1))
        if same(read_adds(r), None, "whether to add"):
            before = [x.values if type(x) is Promised else x.view(np.float32) for x in map(r.__getitem__, sums)]
            result += np.concatenate(before).reshape(result.shape)
        r.update(zip(sums, [Promised(values, groups, stamp) for values in result], strict=True))

    return step


@decodes(r"wgmma.fence.sync.aligned")
def _fence(instruction):
    """Here registers are always up to date, so it only has to be reached by whole warps."""
    return lambda w, on: whole_warps(on)


@decodes(r"wgmma.commit_group.sync.aligned")
def _commit(instruction):
    def step(w, on):
        _together(on)
        w.products.commit()

    return step


@decodes(r"wgmma.wait_group.sync.aligned")
def _wait(instruction, pending):
    def step(w, on):
        _together(on)
        if changed := [key for _, key, value in w.held if w.r[key] is not value]:
            raise Race(f"{changed[0]} was overwritten while a wgmma was reading it")
        w.products.wait(w.block.order, w.ids, int(pending, 0))
        w.held = [entry for entry in w.held if entry[0] > w.products.finished]

    return step
