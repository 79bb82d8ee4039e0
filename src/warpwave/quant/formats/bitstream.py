"""Integers of a few bits each in int32 words: value i lies at bit `i * bits` of a little-endian stream."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from warpwave.quant.problem import cdiv


def length(count: int, bits: int) -> int:
    """The words that `count` values take."""
    return cdiv(count * bits, 32)


def read(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values along the last axis, as uint8."""
    if not words.numel():
        return words.new_empty(*words.shape[:-1], count, dtype=torch.uint8)
    stream = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 3:  # Eight values fill three bytes.
        low, middle, high = pad(stream, (0, -stream.shape[-1] % 3)).unflatten(-1, (-1, 3)).int().unbind(-1)
        stream = low | middle << 8 | high << 16
    fields = [(stream >> bits * i).to(torch.uint8) & 2**bits - 1 for i in range(8 if bits == 3 else 8 // bits)]
    return torch.stack(fields, -1).flatten(-2)[..., :count]


def write(values: Tensor, bits: int) -> Tensor:
    """The inverse of `read`. What is left of the last word is 0."""
    count, together = values.shape[-1], 8 if bits == 3 else 8 // bits
    if not values.numel():
        return values.new_empty(*values.shape[:-1], length(count, bits), dtype=torch.int32)
    fields = pad(values.to(torch.int32 if bits == 3 else torch.uint8), (0, -count % 32)).unflatten(-1, (-1, together))
    stream = fields[..., 0].clone(memory_format=torch.contiguous_format)
    for i in range(1, together):
        stream |= fields[..., i] << bits * i
    if bits == 3:
        stream = torch.stack([stream, stream >> 8, stream >> 16], -1).flatten(-2).to(torch.uint8)
    return stream.view(torch.int32)[..., : length(count, bits)].contiguous()
