"""The sequence and position of every row of a tensor, in plain PyTorch and without waiting for the device."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.layers.layout import Axes


class Rows(NamedTuple):
    """Where the sequences lie among the rows of q, or of k."""

    starts: Tensor  # (sequences,)
    lengths: Tensor
    sequence: Tensor  # (batch, rows): the number of the sequence that each row belongs to
    position: Tensor
    real: Tensor  # False in padding


def extents_of(shape: Axes, packed: bool, given: tuple[Any, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The start and length of each sequence, cut to fit the tensor. `given` is cu_seqlens, lengths and starts."""
    cu_seqlens, lengths, starts = given
    if cu_seqlens is not None:
        lengths = cu_seqlens.diff()
    elif lengths is None:
        lengths = torch.full((shape.batch,), shape.row, device=device)
    lengths = lengths.long().clamp(0, shape.row)
    if starts is None and packed and cu_seqlens is not None:
        starts = cu_seqlens
    elif starts is None:
        starts = lengths.cumsum(0) - lengths if packed else torch.zeros_like(lengths)
    starts = starts[: len(lengths)].long().clamp(0, shape.row)
    return starts, lengths.minimum(shape.row - starts)


def rows_of(shape: Axes, packed: bool, starts: Tensor, lengths: Tensor) -> Rows:
    """There must be at least one sequence."""
    row = torch.arange(shape.row, device=starts.device)[None]
    if packed:
        ascending, order = starts.masked_fill(lengths == 0, shape.row).sort()
        sequence = order[(torch.searchsorted(ascending, row, right=True) - 1).clamp(min=0)]
    else:
        sequence = torch.arange(shape.batch, device=starts.device)[:, None].expand(-1, shape.row)
    position = row - starts[sequence]
    return Rows(starts, lengths, sequence, position, (position >= 0) & (position < lengths[sequence]))


def may_read_values(device: torch.device) -> bool:
    """Whether a check may bring lengths to the host: always from a CPU, and from a GPU under WARPWAVE_CHECK=1."""
    if device.type == "cpu":
        return True
    asked = os.environ.get("WARPWAVE_CHECK", "0") not in ("", "0")
    return asked and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
