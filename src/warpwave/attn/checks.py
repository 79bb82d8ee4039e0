"""Checks that read the values of `Sequences`: always for CPU tensors, and on a GPU under WARPWAVE_CHECK=1."""

import torch

from warpwave.attn.mods.limits import limits_of
from warpwave.attn.problem import Indices, Problem
from warpwave.layers.rows import may_read_values

MaxLengths = tuple[int | None, int | None]
"""What the caller promised of the queries' lengths and of the keys'."""


def check_values(problem: Problem, indices: Indices, max_lengths: MaxLengths, device: torch.device) -> None:
    """Raise ValueError unless every sequence lies inside its tensor, masks and tables, and clear of the others."""
    if not may_read_values(device):
        return
    sides = (
        ("seqs", indices[:3], "q", problem.q.row, max_lengths[0], "mask.first", indices.first),
        ("kv_seqs", indices[3:6], "k", problem.k.row, max_lengths[1], "mask.valid", indices.valid),
    )
    for owner, (cu_seqlens, lengths, starts), tensor, rows, max_length, mask_name, mask in sides:
        if cu_seqlens is None and lengths is None:
            continue
        if cu_seqlens is indices.q_cu_seqlens and lengths is indices.q_lengths:
            owner = "seqs"
        lengths = _lengths(owner, cu_seqlens, lengths)
        if starts is not None:
            starts = starts.cpu().long()[: len(lengths)]
        else:
            starts = lengths.cumsum(0) - lengths if problem.packed else torch.zeros_like(lengths)
        if (i := first_true((starts < 0) | (starts > rows) | (lengths > rows - starts))) is not None:
            raise ValueError(
                f"{owner}: sequence {i} starts at row {int(starts[i])} and has length {int(lengths[i])}, "
                f"but {tensor} has {rows} rows"
            )
        if max_length is not None and (i := first_true(lengths > max_length)) is not None:
            raise ValueError(f"{owner}.max_length is {max_length}, but sequence {i} has length {int(lengths[i])}")
        if mask is not None and (i := first_true(lengths > mask.shape[1])) is not None:
            raise ValueError(f"{mask_name} is {mask.shape[1]} wide, but sequence {i} has length {int(lengths[i])}")
        for limit in () if problem.empty else limits_of(problem.program, problem.variant, problem.extras):
            if limit.argument == ("q_idx" if tensor == "q" else "kv_idx") and int(lengths.max()) > limit.size:
                raise limit.exceeded(int(lengths.max()))
        if problem.packed:
            _check_disjoint(owner, starts, lengths)


def first_true(flags: torch.Tensor) -> int | None:
    return int(flags.nonzero()[0]) if flags.any() else None


def _lengths(owner: str, cu_seqlens: torch.Tensor | None, lengths: torch.Tensor) -> torch.Tensor:
    if cu_seqlens is None:
        lengths = lengths.cpu().long()
        if (i := first_true(lengths < 0)) is not None:
            raise ValueError(f"{owner}.lengths[{i}] is {int(lengths[i])}; a length cannot be negative")
        return lengths
    totals = cu_seqlens.cpu().long()
    if totals[0] != 0:
        raise ValueError(f"{owner}.cu_seqlens starts at {int(totals[0])}; it must start at 0 (offsets go in starts=)")
    if (i := first_true(totals.diff() < 0)) is not None:
        raise ValueError(f"{owner}.cu_seqlens decreases from {int(totals[i])} to {int(totals[i + 1])} at entry {i + 1}")
    return totals.diff()


def _check_disjoint(owner: str, starts: torch.Tensor, lengths: torch.Tensor) -> None:
    order = starts.argsort(stable=True)
    order = order[lengths[order] > 0]
    if (i := first_true((starts + lengths)[order[:-1]] > starts[order[1:]])) is not None:
        raise ValueError(f"{owner}.starts: sequences {int(order[i])} and {int(order[i + 1])} overlap")
