"""The products in plain PyTorch, in float32. Only a bounded piece of the weights is ever unpacked."""

import torch
from torch import Tensor

from warpwave.layers.autocast import without_autocast
from warpwave.quant.packed import Packed, pieces, weights

_MOST_VALUES = 2**24  # of the rows that are held in float32 at once
_FEWEST_ROWS = 256  # Each batch of rows unpacks the weights again.


def multiply(x: Tensor, packed: Packed, bias: Tensor | None, transposed: bool) -> Tensor:
    """`x @ W.T + bias`, or `x @ W` if `transposed`."""
    packing = packed.packing
    out = x.new_empty(*x.shape[:-1], packing.inputs if transposed else packing.outputs)
    if not out.numel():
        return out
    results = out.view(-1, out.shape[-1])
    rows = x.reshape(len(results), x.shape[-1])
    # In float32, a quarter as many rows as outputs take half the room of the weights in 16 bits.
    step = min(max(packing.outputs // 4, _FEWEST_ROWS), max(_MOST_VALUES // max(packing.inputs, 1), 1))
    with without_autocast(x.device):
        for some, result in zip(rows.split(step), results.split(step), strict=True):
            if transposed:
                _backward(some, packed, result)
            else:
                _forward(some, packed, bias, result)
    return out


def _forward(x: Tensor, packed: Packed, bias: Tensor | None, out: Tensor) -> None:
    x = (x if packed.order is None else x[:, packed.order]).float()
    for start, end in pieces(packed.packing, x.device):
        total = x @ weights(packed, start, end).T
        out[:, start:end] = total if bias is None else total.add_(bias[start:end])


def _backward(grad: Tensor, packed: Packed, out: Tensor) -> None:
    total = grad.new_zeros(out.shape, dtype=torch.float32)
    for start, end in pieces(packed.packing, grad.device):
        total.addmm_(grad[:, start:end].float(), weights(packed, start, end))
    out[:, slice(None) if packed.order is None else packed.order] = total.to(out.dtype)


def dequantize(packed: Packed, dtype: torch.dtype) -> Tensor:
    """(outputs, inputs), with the inputs in the model's order."""
    packing, device = packed.packing, packed.words.device
    out = torch.empty(packing.outputs, packing.inputs, dtype=dtype, device=device)
    inverse = slice(None) if packed.order is None else packed.order.argsort()
    for start, end in pieces(packing, device):
        out[start:end] = weights(packed, start, end)[:, inverse]
    return out
