"""Rotary and the cache's append in plain PyTorch: the twin of what `cached_attention` does in one launch."""

import torch
from torch import Tensor

from warpwave.attn.rotary import Rotary
from warpwave.layers.rotary.problem import Setting
from warpwave.layers.rotary.reference import turned

_HALVES = Setting("bshd", False, True, 0, 0, None)


def turn(q: Tensor, k: Tensor, rotary: Rotary, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if positions is None:
        positions = torch.arange(q.shape[1], device=q.device)[None]
    return turned(q, positions, rotary.cos, rotary.sin, _HALVES), turned(k, positions, rotary.cos, rotary.sin, _HALVES)


def turn_and_append(
    q: Tensor, k: Tensor, v: Tensor, rotary: Rotary, keys: Tensor, values: Tensor, lengths: Tensor, table: Tensor
) -> tuple[Tensor, Tensor]:
    """q turned, and the lengths with the new tokens."""
    positions, size = lengths[:, None] + torch.arange(q.shape[1], device=q.device), keys.shape[1]
    q, k = turn(q, k, rotary, positions)
    page, row = table.gather(1, positions // size).long(), positions % size
    for new, cache in ((k, keys), (v, values)):
        if cache.dtype != new.dtype:
            largest = torch.finfo(cache.dtype).max
            new, cache = new.clamp(-largest, largest).to(cache.dtype).view(torch.uint8), cache.view(torch.uint8)
        cache[page, row] = new
    return q, lengths + q.shape[1]
