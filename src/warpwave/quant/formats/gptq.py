"""GPTQ's tensors for one layer, versions 1 and 2."""

import torch
from torch import Tensor

from warpwave.quant.formats import bitstream
from warpwave.quant.packed import Unpacked
from warpwave.quant.problem import BITS, cdiv

FORMATS = ("gptq", "gptq_v2")


def read(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    bias: Tensor | None,
    *,
    bits: int,
    group_size: int,
    format: str,
) -> Unpacked:
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(FORMATS)}")
    if bits not in BITS:
        raise ValueError(f"bits is {bits!r}; it must be one of {', '.join(map(str, BITS))}")
    inputs, outputs = qweight.shape[0] * 32 // bits if g_idx is None else len(g_idx), qweight.shape[1]
    size = inputs if group_size == -1 else group_size
    if scales.shape != (cdiv(inputs, size), outputs):
        raise ValueError(f"scales has shape {tuple(scales.shape)}")
    if g_idx is None:
        g_idx = torch.arange(inputs, device=qweight.device) // size
    if format == "gptq" and bits != 3:
        qzeros = qzeros + {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
    zeros = bitstream.read(qzeros, bits, outputs)
    if format == "gptq" and bits == 3:
        zeros = zeros + 1 & 7

    def codes(start: int, end: int) -> Tensor:
        return bitstream.read(qweight[:, start:end].T, bits, inputs)

    return Unpacked(bits, inputs, codes, zeros.T, scales.T, g_idx)
