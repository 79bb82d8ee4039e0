"""The rotation in plain PyTorch, with nothing read on the host."""

import math

import torch
from torch import Tensor

from warpwave.layers.layout import Axes, axes
from warpwave.layers.rotary.problem import PADDING, Extents, Setting
from warpwave.layers.rows import extents_of, rows_of


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, extents: Extents, setting: Setting) -> tuple[Tensor, Tensor]:
    q_positions, k_positions = positions(q, k, extents, setting)
    return turned(q, q_positions, cos, sin, setting), turned(k, k_positions, cos, sin, setting)


def positions(q: Tensor, k: Tensor, extents: Extents, setting: Setting) -> tuple[Tensor, Tensor]:
    """(batch, rows) for q and for k, with `PADDING` where a row has none."""
    packed, q_shape, k_shape = setting.layout == "thd", *(axes(setting.layout, x.shape) for x in (q, k))
    q_starts, q_lengths = extents_of(q_shape, packed, extents[:3], q.device)
    k_starts, k_lengths = extents_of(k_shape, packed, extents[3:], q.device)
    q_first = (k_lengths - q_lengths) * setting.bottom_right + setting.q_offset
    return (
        _count_rows(q_shape, packed, q_starts, q_lengths * (k_lengths > 0), q_first),
        _count_rows(k_shape, packed, k_starts, k_lengths, torch.full_like(k_lengths, setting.kv_offset)),
    )


def _count_rows(shape: Axes, packed: bool, starts: Tensor, lengths: Tensor, firsts: Tensor) -> Tensor:
    """Number the rows of each sequence from its entry in `firsts`."""
    if len(starts) == 0:
        return starts.new_full((shape.batch, shape.row), PADDING)
    rows = rows_of(shape, packed, starts, lengths)
    return torch.where(rows.real, firsts[rows.sequence] + rows.position, PADDING)


def turned(x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, setting: Setting) -> Tensor:
    layout, pairs = setting.layout, cos.shape[1]
    out = x.clone(memory_format=torch.contiguous_format)
    rows = out[None] if layout == "thd" else out.permute([layout.index(axis) for axis in "bshd"])
    position = position[:, :, None]
    cos, sin = _look_up(cos, position.abs()), _look_up(sin, position.abs())
    sin = torch.where((position[..., None] < 0) != setting.transposed, -sin, sin)
    channels = rows[..., : 2 * pairs]
    first, second = (channels[..., ::2], channels[..., 1::2]) if setting.interleaved else channels.tensor_split(2, -1)
    first[:], second[:] = first * cos - second * sin, first * sin + second * cos
    rows.masked_fill_(position[..., None] == PADDING, 0)
    return out


def _look_up(table: Tensor, row: Tensor) -> Tensor:
    """In float32, with NaN past the table's end."""
    found = table[row.clamp(max=len(table) - 1)] if len(table) else table.new_empty(*row.shape, table.shape[1])
    return found.float().masked_fill(row[..., None] >= len(table), math.nan)
