"""The loss of a head's logits, which exist a piece at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.layers import operands
from warpwave.layers.autocast import dtype_followed
from warpwave.layers.cross_entropy import execute
from warpwave.layers.cross_entropy.problem import Squash
from warpwave.layers.first_order import first_order
from warpwave.layers.pieces import Gradients, Replay, pieces, rows_within
from warpwave.layers.rows import may_read_values

PIECE_BYTES = 2**28
"""Of logits. Their gradient takes as much again."""


class Head(NamedTuple):
    project: Callable[[Tensor], Tensor]  # from (rows, width) to (rows, vocabulary)
    trained: Callable[[], Sequence[Tensor]]  # the tensors that it uses and that need gradients
    vocabulary: int
    squash: Squash = Squash()


def cross_entropy(
    x: Tensor,
    head: Head,
    labels: Tensor,
    count: Tensor | float | None = None,
    ignored: int = -100,
    backend: str | None = None,
) -> Tensor:
    """The sum of the rows' losses over `count`, which by default is the number of labels that are not `ignored`.

    With none the loss is 0. A label outside the vocabulary raises if the host may know of it, and otherwise gives NaN.
    """
    operands.check_floats("x", x)
    x = x.reshape(-1, x.shape[-1])
    labels = _checked_labels(labels.reshape(-1), len(x), head.vocabulary, ignored).to(x.device)
    divisor = torch.as_tensor((labels != ignored).sum() if count is None else count)
    if divisor.numel() != 1:
        raise ValueError(f"count has shape {tuple(divisor.shape)}; it must be one number")
    divisor = divisor.float().reshape(())
    weight = torch.where(divisor == 0, 0.0, 1 / divisor).to(x.device, non_blocking=divisor.is_cpu)
    job = _Job(head, labels, weight, ignored, backend)
    trained = head.trained() if torch.is_grad_enabled() else ()
    if not (torch.is_grad_enabled() and (x.requires_grad or trained)):
        return job.loss(x)
    # In float16 the gradient of the logits would underflow without the loss's scale, which comes with the backward.
    return (_Later if dtype_followed(x) == torch.float16 else _AtOnce).apply(job, x, *trained)


def _checked_labels(labels: Tensor, rows: int, vocabulary: int, ignored: int) -> Tensor:
    if labels.is_floating_point() or labels.dtype == torch.bool or len(labels) != rows:
        raise ValueError(
            f"the labels are {operands.described(labels)}; there must be an integer for each of {rows} rows"
        )
    labels = labels.long()  # A narrower type would wrap the numbers that it is compared with.
    if may_read_values(labels.device):
        wrong = labels[((labels < 0) | (labels >= vocabulary)) & (labels != ignored)]
        if len(wrong):
            raise ValueError(f"a label is {int(wrong[0])}; each must be {ignored} or lie in 0 to {vocabulary - 1}")
    return labels


class _Job(NamedTuple):
    head: Head
    labels: Tensor
    weight: Tensor  # of each row's loss
    ignored: int
    backend: str | None

    def loss(self, x: Tensor) -> Tensor:
        losses = x.new_empty(len(x), dtype=torch.float32)
        for rows in self._pieces(x):
            losses[rows] = self._score(self.head.project(x[rows]), rows, None)[0]
        return losses.sum() * self.weight

    def gradients(self, x: Tensor, wanted: bool, scale: Tensor | float = 1) -> tuple[Tensor, Gradients]:
        """The loss, and `scale` times its gradients."""
        losses, weight = x.new_empty(len(x), dtype=torch.float32), self.weight * scale
        gradients = Gradients(x, wanted, self.head.trained())

        def seed(rows: slice, logits: Tensor) -> Any:
            losses[rows], grad = self._score(logits, rows, weight)
            return grad

        for rows in self._pieces(x):
            gradients.add(rows, self.head.project, seed)
        return losses.sum() * self.weight, gradients

    def _score(self, logits: Tensor, rows: slice, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return execute.score(logits, self.labels[rows], self.ignored, self.head.squash, weight, self.backend)

    def _pieces(self, x: Tensor) -> list[slice]:
        return pieces(len(x), rows_within(PIECE_BYTES, self.head.vocabulary, dtype_followed(x)))


class _AtOnce(torch.autograd.Function):
    """The forward takes the gradients too, while it has the logits."""

    @staticmethod
    def forward(ctx: Any, job: _Job, x: Tensor, *trained: Tensor) -> Tensor:
        loss, gradients = job.gradients(x, ctx.needs_input_grad[1])
        sums = (
            total if total is None else total.to(own.dtype) for total, own in zip(gradients.sums, trained, strict=True)
        )
        ctx.save_for_backward(gradients.dx, *sums)
        return loss

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(x if x is None else _scaled(x, grad) for x in ctx.saved_tensors)


def _scaled(x: Tensor, factor: Tensor) -> Tensor:
    """A factor with no axes would be rounded to x's dtype first, which biases every element the same way."""
    return torch.mul(x, factor.to(x.device).reshape([1] * x.dim()), out=torch.empty_like(x))


class _Later(torch.autograd.Function):
    """The backward makes the logits again."""

    @staticmethod
    def forward(ctx: Any, job: _Job, x: Tensor, *trained: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.job, ctx.replay = job, Replay(x.device, trained)
        return job.loss(x)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.replay(ctx.job.head.trained()):
            _, gradients = ctx.job.gradients(*ctx.saved_tensors, ctx.needs_input_grad[1], grad)
        return None, gradients.dx, *gradients.sums
