"""The one packed form that every format is read into and every backend reads, and its inverse.

`W[n, k] = (code[n, k] - zero[n, g]) * scale[n, g]`, where g is the group of input k.

`words` is int32 (strips, blocks, 16, 4 * bits): 16 outputs by 128 inputs lie together, and a strip's blocks follow
each other. An output's block is 32 lanes of four codes, and code i of lane j is input 32 * i + j. So one shift and
mask of the lanes gives 32 neighbouring inputs, in whatever registers they were loaded to. A lane is 1, 2 or 4 bytes.
At 3 bits the lanes hold the two low bits, and 16 more bytes follow with the high ones, a nibble for each lane.

`pairs` is int32 (strips, groups, 16): a float32 scale whose lowest byte is the zero point. That holds a float16 or
bfloat16 scale exactly, and rounds a float32 one to 16 significant bits.

Padding has scale 0, or meets inputs that the kernels read as 0.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from warpwave.quant.problem import BLOCK, LANES, STRIP, Packing, cdiv

_MOST_IN_A_PIECE = {"cpu": 2**20}
_LEAST_IN_A_PIECE = 2**16


class Packed(NamedTuple):
    words: Tensor
    pairs: Tensor
    order: Tensor | None  # int32 (inputs,): the input that each stored column multiplies, if they were sorted by group
    groups: Tensor | None  # int32 (inputs,): each input's group, if the groups are of unequal sizes
    packing: Packing


class Unpacked(NamedTuple):
    """A quantised matrix as every format can give it, with inputs in the model's order."""

    bits: int
    inputs: int
    codes: Callable[[int, int], Tensor]  # outputs `start` to `end`, as uint8 (end - start, inputs); start % 32 is 0
    zeros: Tensor  # integers (outputs, groups)
    scales: Tensor  # floats (outputs, groups)
    g_idx: Tensor  # integers (inputs,), each within range


def pack(source: Unpacked) -> Packed:
    """On the device of `source.scales`, a bounded piece at a time."""
    device, (outputs, count) = source.scales.device, source.scales.shape
    order, table, size = _arrange(source.g_idx.to(device).long())
    stored = cdiv(cdiv(source.inputs, BLOCK) * BLOCK, size) if size else count
    packing = Packing(source.bits, source.inputs, outputs, size, stored)
    words = torch.empty(packing.words_shape, dtype=torch.int32, device=device)
    for start, end in pieces(packing, device):
        codes = source.codes(start, end).to(device)
        words[start // STRIP : cdiv(end, STRIP)] = _words(codes if order is None else codes[:, order], packing)
    rounded = (source.scales.float().contiguous().view(torch.int32) + 0x80) & -0x100
    pairs = pad((rounded | source.zeros.to(device, torch.int32))[:, :stored], (0, max(stored - count, 0)))
    pairs = pad(pairs, (0, 0, 0, -outputs % STRIP)).view(packing.strips, STRIP, stored).transpose(1, 2)
    order, table = (x if x is None else x.int() for x in (order, table))
    return Packed(words, pairs.clone(memory_format=torch.contiguous_format), order, table, packing)


def unpack(packed: Packed) -> Unpacked:
    """The inverse of `pack`."""
    packing, inverse = packed.packing, None if packed.order is None else packed.order.argsort()
    zeros, scales = _zeros_and_scales(packed, 0, packing.outputs)
    count = cdiv(packing.inputs, packing.group_size) if packing.group_size else packing.groups

    def codes(start: int, end: int) -> Tensor:
        stored = _codes(packed, start, end)[:, : packing.inputs]
        return stored if inverse is None else stored[:, inverse]

    g_idx = _stored_groups(packed) if inverse is None else _stored_groups(packed)[inverse]
    return Unpacked(packing.bits, packing.inputs, codes, zeros[:, :count], scales[:, :count], g_idx)


def stack(parts: Sequence[Packed]) -> Packed | None:
    """One matrix with the outputs of all. None unless they store their inputs alike, and meet at a strip's end."""
    first = parts[0]
    for part in parts[1:]:
        if part.packing._replace(outputs=0) != first.packing._replace(outputs=0):
            return None
        if not (_same(part.order, first.order) and _same(part.groups, first.groups)):
            return None
    if any(part.packing.outputs % STRIP for part in parts[:-1]):
        return None
    packing = first.packing._replace(outputs=sum(part.packing.outputs for part in parts))
    words, pairs = torch.cat([part.words for part in parts]), torch.cat([part.pairs for part in parts])
    return Packed(words, pairs, first.order, first.groups, packing)


def pieces(packing: Packing, device: torch.device) -> Iterator[tuple[int, int]]:
    """Ranges of outputs. Unpacked, one takes less room than the whole matrix would in 16 bits, unless that is tiny."""
    most = _MOST_IN_A_PIECE.get(device.type, 2**24)
    weights = min(max(packing.inputs * packing.outputs // 16, _LEAST_IN_A_PIECE), most)
    step = max(weights // max(packing.inputs, 1) // 32, 1) * 32
    return ((start, min(start + step, packing.outputs)) for start in range(0, packing.outputs, step))


def weights(packed: Packed, start: int, end: int) -> Tensor:
    """Outputs `start` to `end` as float32 (end - start, inputs), with the inputs in their stored order."""
    packing, (zeros, scales) = packed.packing, _zeros_and_scales(packed, start, end)
    values, size = _codes(packed, start, end).float(), packing.group_size
    if size and packing.groups * size == values.shape[1]:
        values.view(end - start, packing.groups, size).sub_(zeros[..., None]).mul_(scales[..., None])
        return values[:, : packing.inputs]
    groups = _stored_groups(packed)
    return values[:, : packing.inputs].sub_(zeros[:, groups]).mul_(scales[:, groups])


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def _arrange(g_idx: Tensor) -> tuple[Tensor | None, Tensor | None, int]:
    """The order to store the inputs in, the table of their groups, and the size of a group."""
    inputs, size = len(g_idx), int((g_idx == 0).sum())
    if size == inputs:
        return None, None, max(cdiv(inputs, BLOCK), 1) * BLOCK
    # A group is sorted by the bank of shared memory that each 16-bit input will lie in. A warp that gathers x then
    # takes one from every few, and meets two conflicts in place of three or four.
    index = torch.arange(inputs, device=g_idx.device)
    order = (g_idx * 32 + index // 2 % 32).argsort(stable=True)
    ascending = g_idx[order]
    if not size or not torch.equal(ascending, index // size):
        return None, g_idx, 0
    return None if torch.equal(ascending, g_idx) else order, None, size


def _stored_groups(packed: Packed) -> Tensor:
    if packed.groups is not None:
        return packed.groups
    return torch.arange(packed.packing.inputs, device=packed.words.device) // packed.packing.group_size


def _zeros_and_scales(packed: Packed, start: int, end: int) -> tuple[Tensor, Tensor]:
    pairs = packed.pairs[start // STRIP : cdiv(end, STRIP)].transpose(1, 2).flatten(0, 1)[: end - start]
    return (pairs & 0xFF).to(torch.uint8), (pairs & -0x100).view(torch.float32)


def _words(codes: Tensor, packing: Packing) -> Tensor:
    codes = pad(codes, (0, -packing.inputs % BLOCK, 0, -len(codes) % STRIP))
    planes = codes.reshape(len(codes) // STRIP, STRIP, packing.blocks, 4, LANES).transpose(1, 2).unbind(3)
    if packing.bits == 8:
        lanes = torch.stack(planes, -1).flatten(3)
    elif packing.bits == 4:
        lanes = torch.stack([planes[0] | planes[1] << 4, planes[2] | planes[3] << 4], -1).flatten(3)
    else:
        lanes = _joined([plane & 3 for plane in planes], 2)
    if packing.bits == 3:
        high = _joined([plane >> 2 for plane in planes], 1)
        lanes = torch.cat([lanes, high[..., ::2] | high[..., 1::2] << 4], -1)
    return lanes.contiguous().view(torch.int32)


def _joined(fields: list[Tensor], width: int) -> Tensor:
    return fields[0] | fields[1] << width | fields[2] << 2 * width | fields[3] << 3 * width


def _codes(packed: Packed, start: int, end: int) -> Tensor:
    """uint8 (end - start, padded inputs). `start` is a multiple of 16."""
    bits, words = packed.packing.bits, packed.words[start // STRIP : cdiv(end, STRIP)].transpose(1, 2)
    if bits == 8:
        planes = [(words >> 8 * i).to(torch.uint8) for i in range(4)]
    elif bits == 4:
        planes = [(words.view(torch.int16) >> 4 * i).to(torch.uint8) & 15 for i in range(4)]
    else:
        lanes, high = words.view(torch.uint8).tensor_split([LANES], -1)
        planes = [lanes >> 2 * i & 3 for i in range(4)]
    if bits == 3:
        high = torch.stack([high, high >> 4], -1).flatten(3)
        planes = [plane | (high >> i & 1) << 2 for i, plane in enumerate(planes)]
    return torch.stack(planes, 3).flatten(2).flatten(0, 1)[: end - start]
