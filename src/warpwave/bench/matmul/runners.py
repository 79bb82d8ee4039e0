"""The products that are compared. Each packs the same matrix in its own way."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from warpwave.bench.check import TOLERANCE
from warpwave.bench.matmul.cases import DTYPE, GROUP, Matrix
from warpwave.quant.linear import QuantLinear
from warpwave.quant.packed import Unpacked, pack

OURS, ACT_ORDER, DENSE = "warpwave", "act-order", "bf16"
# It adds up to 1,800 partial sums in bf16, which errs by several per cent. To call that wrong would spare us a rival.
GEMLITE_TOLERANCE = 0.2


class Runner(NamedTuple):
    ours: bool
    load: Callable[[Matrix], Any]  # gives a function of x, whose deep copy shares no memory with it
    shuffled: bool = False  # It takes x with its columns in the order `Matrix.shuffle`.
    compiles: bool = True
    slow_with_many_rows: bool = False
    tolerance: float = TOLERANCE

    def ordered(self, matrix: Matrix, x: Tensor) -> Tensor:
        return x[:, matrix.shuffle].contiguous() if self.shuffled else x


def ours(backends: Iterable[str]) -> dict[str, Runner]:
    """The default backend, without act-order and with it, and then each of `backends`."""
    return {
        OURS: Runner(True, _layer),
        ACT_ORDER: Runner(True, partial(_layer, shuffled=True), shuffled=True),
        **{name: Runner(True, partial(_layer, backend=name), compiles=name != "reference") for name in backends},
    }


def _layer(matrix: Matrix, backend: str | None = None, shuffled: bool = False) -> QuantLinear:
    inputs = matrix.shape.inputs
    codes = matrix.codes.index_select(1, matrix.shuffle) if shuffled else matrix.codes
    g_idx = (matrix.shuffle if shuffled else torch.arange(inputs, device=matrix.device)) // GROUP
    source = Unpacked(4, inputs, lambda start, end: codes[start:end], matrix.zeros, matrix.scales, g_idx)
    return QuantLinear(pack(source), backend=backend)


def _dense(matrix: Matrix) -> Callable[[Tensor], Tensor]:
    return partial(linear, weight=torch.cat([piece.to(DTYPE) for piece in matrix.pieces()]))


def _int4pack(matrix: Matrix) -> Callable[[Tensor], Tensor]:
    """Its weight is `(code - 8) * scale + offset`, and the first code of a byte is the high one."""
    words = torch._convert_weight_to_int4pack(matrix.codes[:, ::2] << 4 | matrix.codes[:, 1::2], 8)
    offsets = (8 - matrix.zeros.to(DTYPE)) * matrix.scales
    return partial(_int4pack_mm, words, torch.stack([matrix.scales.T, offsets.T], -1).contiguous())


def _int4pack_mm(words: Tensor, pairs: Tensor, x: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(x, words, GROUP, pairs)


def _gemlite(matrix: Matrix) -> Callable[[Tensor], Tensor]:
    """As installed: importing it loads the tiles it ships for this GPU, and it tunes a shape they lack on first use."""
    import gemlite  # type: ignore[import-not-found, import-untyped, unused-ignore]
    from triton.testing import do_bench

    for family in gemlite.core.GEMLITE_TRITON_KERNELS:
        for kernel in family.kernel:  # It tries the same tiles, for a tenth of the usual time each.
            kernel.do_bench = partial(do_bench, warmup=2, rep=10)
    shape, dtype = matrix.shape, gemlite.DType.BF16
    layer = gemlite.GemLiteLinear(4, GROUP, shape.inputs, shape.outputs, input_dtype=dtype, output_dtype=dtype)
    return layer.pack(matrix.codes, matrix.scales, matrix.zeros.to(DTYPE))


def copies(loaded: Any, count: int) -> list[Any]:
    return [loaded, *(copy.deepcopy(loaded) for _ in range(count - 1))]


PEERS = {
    "int4pack": Runner(False, _int4pack, compiles=False, slow_with_many_rows=True),
    "gemlite": Runner(False, _gemlite, tolerance=GEMLITE_TOLERANCE),
    DENSE: Runner(False, _dense, compiles=False),
}
