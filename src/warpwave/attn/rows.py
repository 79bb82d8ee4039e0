"""The sequence and position of every row of a tensor, in plain PyTorch and with nothing read on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.attn.problem import Axes, Problem


class Rows(NamedTuple):
    """Where the sequences lie among the rows of q, or of k."""

    starts: Tensor  # (sequences,)
    lengths: Tensor
    sequence: Tensor  # (batch, rows): the number of the sequence that each row belongs to
    position: Tensor
    real: Tensor  # False in padding


def rows_of(problem: Problem, shape: Axes, given: tuple[Any, ...], device: torch.device) -> Rows:
    cu_seqlens, lengths, starts = given
    if cu_seqlens is not None:
        lengths = cu_seqlens.diff()
    elif lengths is None:
        lengths = torch.full((shape.batch,), shape.row, device=device)
    lengths = lengths.long().clamp(0, shape.row)
    if starts is None:
        starts = lengths.cumsum(0) - lengths if problem.packed else torch.zeros_like(lengths)
    starts = starts[: problem.sequences].long().clamp(0, shape.row)
    row = torch.arange(shape.row, device=device)[None]
    if problem.packed:
        ascending, order = starts.masked_fill(lengths == 0, shape.row).sort()
        sequence = order[(torch.searchsorted(ascending, row, right=True) - 1).clamp(min=0)]
    else:
        sequence = torch.arange(shape.batch, device=device)[:, None].expand(-1, shape.row)
    lengths = lengths.minimum(shape.row - starts)
    position = row - starts[sequence]
    return Rows(starts, lengths, sequence, position, (position >= 0) & (position < lengths[sequence]))
