"""Cross-entropy of some rows of logits, and its gradient, in plain PyTorch."""

import math

from torch import Tensor

from warpwave.layers.cross_entropy.problem import Squash


def score(
    logits: Tensor, labels: Tensor, ignored: int, squash: Squash, weight: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss in float32; and with a `weight`, the gradient of their sum times that."""
    scores, unused = logits.float() * squash.scale, (labels == ignored)[:, None]
    slope: Tensor | float = squash.scale
    if squash.cap is not None:
        slope = (1 - scores.tanh_().square()).mul_(squash.scale * squash.cap)
        scores *= squash.cap
    logs, label = scores.log_softmax(-1), labels.clamp(0, logits.shape[1] - 1)[:, None]
    del scores
    wrong = label != labels[:, None]
    losses = -logs.gather(1, label).masked_fill_(wrong, math.nan).masked_fill_(unused, 0)[:, 0]
    if weight is None:
        return losses, None
    grad = logs.exp_().scatter_add_(1, label, logs.new_full(label.shape, -1)).mul_(slope).mul_(weight)
    return losses, grad.masked_fill_(wrong, math.nan).masked_fill_(unused, 0).to(logits.dtype)
