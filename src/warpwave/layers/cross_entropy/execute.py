"""Scoring some rows of logits on the chosen backend."""

import torch
from torch import Tensor

from warpwave.layers import launching, operands
from warpwave.layers.cross_entropy import reference
from warpwave.layers.cross_entropy.problem import Squash


def score(
    logits: Tensor, labels: Tensor, ignored: int, squash: Squash, weight: Tensor | None, backend: str | None
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss in float32; and with a `weight`, a float32 scalar, the gradient of their sum times that."""
    operands.check_floats("the logits", logits)
    labels, weight = labels.to(logits.device), weight if weight is None else weight.to(logits.device)
    if not launching.uses_kernels(logits, backend):
        return reference.score(logits, labels, ignored, squash, weight)
    from warpwave.layers.cross_entropy import portable  # This needs Triton.

    losses = logits.new_empty(len(logits), dtype=torch.float32)
    grad, weight = (None, None) if weight is None else (logits.new_empty(logits.shape), operands.tidied(weight))
    inputs = operands.tidied(logits), operands.tidied(labels), weight
    launching.launch(portable.launch, (*logits.shape, ignored, squash), *inputs, losses, grad)
    return losses, grad
