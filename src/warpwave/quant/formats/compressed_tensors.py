"""The tensors of one layer in the "pack-quantized" format of compressed-tensors.

They are GPTQ version 2's, transposed. Codes and zero points are signed, and stored plus half of their range.
"""

import torch
from torch import Tensor

from warpwave.quant.formats import bitstream, checks
from warpwave.quant.packed import Unpacked

BITS = (4, 8)
"""Other widths are packed differently from one release to the next."""


def read(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor,
    weight_zero_point: Tensor | None,
    weight_g_idx: Tensor | None,
    bias: Tensor | None,
    *,
    bits: int,
    group_size: int,
) -> Unpacked:
    tensors = (weight_packed, weight_scale, weight_shape, weight_zero_point, weight_g_idx, bias)
    inputs, outputs = check_shapes(*tensors, bits=bits, group_size=group_size)
    checks.together(
        weight_packed=weight_packed, weight_scale=weight_scale, weight_zero_point=weight_zero_point, bias=bias
    )
    checks.finite(weight_scale=weight_scale, bias=bias)
    g_idx = checks.given_groups("weight_g_idx", weight_g_idx, weight_scale.shape[1], unset=-1)
    if g_idx is None:
        g_idx = checks.plain_groups(inputs, group_size, weight_packed.device)
    if weight_zero_point is None:
        zeros = torch.full_like(weight_scale, 2 ** (bits - 1), dtype=torch.uint8)
    elif weight_zero_point.dtype == torch.int8:
        zeros = weight_zero_point.int() + 2 ** (bits - 1)
        if ((zeros < 0) | (zeros >= 2**bits)).any():
            raise ValueError(f"weight_zero_point holds values that do not fit in {bits} bits")
    else:
        zeros = bitstream.read(weight_zero_point.T, bits, outputs).T

    def codes(start: int, end: int) -> Tensor:
        return bitstream.read(weight_packed[start:end], bits, inputs)

    return Unpacked(bits, inputs, codes, zeros, weight_scale.detach(), g_idx)


def sizes(weight_shape: Tensor) -> tuple[int, int]:
    """The counts of inputs and outputs."""
    checks.kind("weight_shape", weight_shape, checks.INDICES, 1)
    if len(weight_shape) != 2 or weight_shape.min() < 0:
        raise ValueError(f"weight_shape is {weight_shape.tolist()}, which is not the shape of a matrix")
    return int(weight_shape[1]), int(weight_shape[0])


def check_shapes(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor,
    weight_zero_point: Tensor | None,
    weight_g_idx: Tensor | None,
    bias: Tensor | None,
    *,
    bits: int,
    group_size: int,
) -> tuple[int, int]:
    """The counts of inputs and outputs. Reads no values but those of `weight_shape`."""
    if bits not in BITS:
        raise ValueError(f"bits is {bits!r}; it must be one of {', '.join(map(str, BITS))}")
    inputs, outputs = sizes(weight_shape)
    checks.kind("weight_packed", weight_packed, checks.WORDS, 2)
    checks.kind("weight_scale", weight_scale, checks.SCALES, 2)
    groups, sized = checks.group_count(inputs, group_size), f"for weight_shape {[outputs, inputs]}"
    words = bitstream.length(inputs, bits)
    checks.shape("weight_packed", weight_packed, (outputs, words), f"{sized} with bits={bits}")
    checks.shape("weight_scale", weight_scale, (outputs, groups), f"{sized} with group_size={group_size}")
    if weight_zero_point is not None:
        checks.kind("weight_zero_point", weight_zero_point, (torch.int32, torch.int8), 2)  # Once left unpacked.
        rows = outputs if weight_zero_point.dtype == torch.int8 else bitstream.length(outputs, bits)
        checks.shape("weight_zero_point", weight_zero_point, (rows, groups), f"{sized} with group_size={group_size}")
    if weight_g_idx is not None:
        checks.kind("weight_g_idx", weight_g_idx, checks.INDICES, 1)
        checks.shape("weight_g_idx", weight_g_idx, (inputs,), sized)
    checks.bias(bias, outputs)
    return inputs, outputs
