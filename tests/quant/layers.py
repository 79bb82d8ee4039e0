"""Random quantised layers, and their weights in float64, made without the code under test."""

from typing import NamedTuple

import numpy as np
import torch

import warpwave as ww


class Made(NamedTuple):
    layer: torch.nn.Module
    weights: torch.Tensor  # float64 (outputs, inputs)
    bias: torch.Tensor | None


def stream(values, bits):
    """int32 words that hold the last axis of `values` as a little-endian stream of bits."""
    array = values.cpu().numpy().astype(np.uint8)
    flat = np.unpackbits(array[..., None], axis=-1, count=bits, bitorder="little").reshape(*array.shape[:-1], -1)
    flat = np.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, -flat.shape[-1] % 32)])
    return torch.from_numpy(np.ascontiguousarray(np.packbits(flat, axis=-1, bitorder="little")).view(np.int32))


def from_codes(codes, zeros, scales, g_idx=None, bias=None, *, bits=4, group_size=128, device="cpu", backend=None):
    """`codes` is (inputs, outputs); `zeros` and `scales` are (groups, outputs)."""
    inputs = len(codes)
    if g_idx is None:
        g_idx = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    tensors = (stream(codes.T, bits).T.contiguous(), stream(zeros, bits), scales, g_idx.int(), bias)
    tensors = [x if x is None else x.to(device) for x in tensors]
    layer = ww.QuantLinear.from_gptq(*tensors, bits=bits, group_size=group_size, format="gptq_v2", backend=backend)
    weights = (codes - zeros[g_idx]).double() * scales.double()[g_idx]
    return Made(layer, weights.T.to(device), tensors[-1])


def random_layer(inputs, outputs, *, bits=4, group_size=128, order="plain", bias=False, scales=torch.float16, **where):
    """`order` is "plain", "shuffled" (act-order) or "uneven" (groups of any sizes). Half of the scales are negative."""
    size = inputs if group_size == -1 else group_size
    groups = -(-inputs // size)
    g_idx = torch.randint(groups, (inputs,)) if order == "uneven" else torch.arange(inputs) // size
    return from_codes(
        torch.randint(2**bits, (inputs, outputs)),
        torch.randint(2**bits, (groups, outputs)),
        ((torch.rand(groups, outputs) + 0.25) * torch.randn(groups, outputs).sign() / 2 ** (bits + 2)).to(scales),
        g_idx[torch.randperm(inputs)] if order == "shuffled" else g_idx,
        torch.randn(outputs).half() if bias else None,
        bits=bits,
        group_size=group_size,
        **where,
    )


def assert_accurate(result, x, weights, bias=None, times=2):
    """The contract: within `times` the error of eager PyTorch in x's dtype, plus an epsilon of the largest value."""
    exact = torch.nn.functional.linear(x.double(), weights, None if bias is None else bias.double())
    assert (result.shape, result.dtype) == (exact.shape, x.dtype)
    if not exact.numel():
        return
    largest = exact.abs().max()
    if x.dtype == torch.float32:
        allowed = 2e-5 * largest
    else:  # Eager sums in float32 too, and this form of it is quick on a CPU.
        rounded = [t if t is None else t.to(x.dtype).float() for t in (x, weights, bias)]
        eager = torch.nn.functional.linear(*rounded).to(x.dtype)
        allowed = times * (eager - exact).abs().max() + torch.finfo(x.dtype).eps * largest
    error = (result - exact).abs().max()
    assert error <= allowed, f"the error is {error:.3g}, and {allowed:.3g} is allowed"
