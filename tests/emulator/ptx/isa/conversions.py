"""Moves, packing and conversions."""

import numpy as np
import torch

from tests.emulator import formats
from tests.emulator.ptx.isa.floats import rounded
from tests.emulator.ptx.isa.operands import computes, key_of, reader, writer
from tests.emulator.ptx.isa.registry import decodes
from tests.emulator.ptx.source import size_of
from tests.emulator.ptx.warps import UNSIGNED

_INTEGER, _FLOAT = r"[us](?:8|16|32|64)", r"f16|bf16|f32|f64"
_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_FLOAT8 = {"e4m3x2": torch.float8_e4m3fn, "e5m2x2": torch.float8_e5m2}


@decodes(r"(?:mov|cvta.param|cvta(?:.to)?.global).(?P<kind>[busf](?:16|32|64)|pred)")
def _move(instruction, target, source, kind):
    size = size_of(kind)
    if isinstance(source, tuple):
        kinds = [f"b{8 * size // len(source)}"] * len(source)
        return computes(instruction, lambda *x: np.stack(x, 1).view(UNSIGNED[size])[:, 0], target, kind, source, kinds)
    if isinstance(target, tuple):
        read, part = reader(instruction, source, f"b{8 * size}"), size // len(target)
        writes = [writer(instruction, name, f"b{8 * part}") for name in target]

        def unpack(w, on):
            for n, write in enumerate(writes):
                write(w.r, read(w.r) >> 8 * part * n)

        return unpack
    key = key_of(instruction, source, size)
    instruction.written.append(target)

    def move(w, on):
        w.r[target] = w.r[key]  # Unread, so it may be the result of a running wgmma: ptxas gives both one register.

    return move


@decodes(rf"cvt.(?P<to>{_INTEGER}).(?P<kind>{_INTEGER})")
@decodes(rf"cvt(?:.rn)?.(?P<to>{_FLOAT}).(?P<kind>{_FLOAT}|{_INTEGER})")
def _convert(instruction, target, source, to, kind):
    return computes(instruction, lambda a: a, target, to, [source], [kind])


@decodes(rf"cvt.(?P<mode>r[zmp]).f32.(?P<kind>f64|{_INTEGER})")
def _directed(instruction, target, source, mode, kind):
    return computes(instruction, lambda a: rounded(a.astype(np.float64), mode), target, "f32", [source], [kind])


@decodes(r"cvt(?:.ftz)?.sat.f32.f32")
def _saturate(instruction, target, source):
    return computes(instruction, lambda a: np.fmin(np.fmax(a, 0), 1), target, "f32", [source])


@decodes(rf"cvt.(?P<mode>r[nzmp]i)(?P<ftz>.ftz)?.(?P<to>{_INTEGER}|{_FLOAT}).(?P<kind>{_FLOAT})")
def _to_whole(instruction, target, source, mode, ftz, to, kind):
    def convert(a):
        whole = _WHOLE[mode](formats.flushed(a) if ftz else a)
        return formats.saturated(whole, to.replace("s", "i")) if to[0] in "us" else whole

    return computes(instruction, convert, target, to, [source], [kind])


@decodes(r"cvt.rn.(?P<to>b?f16x2).f32")
def _to_pair(instruction, target, high, low, to):
    def interleaved(a, b):
        both = np.empty(2 * len(a), np.float32)
        both[0::2], both[1::2] = a, b
        return both

    return computes(instruction, interleaved, target, to, (low, high), ("f32", "f32"))


@decodes(r"cvt.rn.f16x2.(?P<kind>e4m3x2|e5m2x2)")
def _from_float8(instruction, target, source, kind):
    return computes(instruction, lambda a: formats.unpacked(a, _FLOAT8[kind]), target, "f16x2", [source], ["b16"])
