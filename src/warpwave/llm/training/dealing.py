"""Dealing the rows of one optimizer step to the processes, and to each one's forward passes."""

from typing import NamedTuple

import torch

from warpwave.llm.training.data import IGNORED, Batch


class Share(NamedTuple):
    """The rows of one forward pass."""

    rows: Batch
    weight: float  # Its part of the step's targets. Weighted so, the passes' mean losses add up to the step's.


def deal(step: Batch, rows: int, rank: int, processes: int) -> list[Share]:
    """One process's shares, of up to `rows` rows each.

    All processes get equally many, since each pass talks to the others. A short step is filled with shares of weight 0.
    """
    useful = torch.nonzero((step.labels != IGNORED).any(dim=1))[:, 0]  # The mean loss over no target is NaN.
    parts = [Batch(*(column[chosen] for column in step)) for chosen in useful.split(rows)]
    total = step.targets
    shares = [Share(part, part.targets / total) for part in parts]
    return (shares + [Share(parts[-1], 0.0)] * (-len(shares) % processes))[rank::processes]
