"""WMMA and MFMA. A lane holds part of one row of A and of one column of B, and part of one column of the result."""

import numpy as np

from tests.emulator import formats
from tests.emulator.faults import Fault
from tests.emulator.isa.registry import decodes
from tests.emulator.waves import reader

_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126}


def _rows_reader(x, kind, side, chip):
    """A function from waves to (waves, side, k). A and B are spread over k alike, so the order of k is of no matter."""
    dtype = formats.torch_dtype(kind.removeprefix("x"), chip)

    def read(w):
        words = w.words(x).reshape(x.count, w.count, -1, side)
        if chip.arch.startswith("gfx11"):
            if ((words[:, :, 0] != words[:, :, 1]) & w.active).any():
                raise Fault("on RDNA3 both halves of a wave must hold the same operand")
            words = words[:, :, :1]
        words = words & 0xFFFFE000 if kind == "xf32" else words
        values = formats.unpacked(words.transpose(1, 3, 2, 0).reshape(w.count, side, -1), dtype)
        flushes = chip.arch == "gfx90a" and kind in _SMALLEST_NORMAL  # See "Numerical accuracy" in PyTorch's manual.
        return formats.flushed(values, _SMALLEST_NORMAL[kind]) if flushes else values

    return read


@decodes(r"v_(?:wmma|mfma)_f32_(16|32)x\1x\d+_?(f16|bf16|x?f32|fp8|bf8)(?:_(fp8|bf8)|_1k)?")
def multiply(i, side, kind, kind_of_b):
    target, a, b, c = i.operands
    if not (a.file and b.file):
        return None
    side = int(side)
    a, b = _rows_reader(a, kind, side, i.chip), _rows_reader(b, kind_of_b or kind, side, i.chip)
    addend = (lambda w: w.words(c).view(np.float32)) if c.file else reader(c, "f32")
    # Rows are dealt to the groups of `side` lanes in runs of this length.
    run = 4 if i.chip.cdna else 1 if i.chip.arch.startswith("gfx11") else 8

    def step(w):
        product = a(w) @ b(w).transpose(0, 2, 1)
        dealt = product.reshape(w.count, target.count // run, -1, run, side).transpose(1, 3, 0, 2, 4)
        total = dealt.reshape(target.count, *w.shape) + addend(w)
        w.set_words(target, total.view(np.uint32), w.where_active)

    return step
