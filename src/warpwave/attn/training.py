"""Attention whose backward will be wanted: its first forward compiles the kernels of both passes side by side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn.fused import Fused
from warpwave.attn.problem import Indices
from warpwave.runtime import queues
from warpwave.runtime.launch import Queue

_META = torch.device("meta")


class Training(Fused):
    _has_run = False

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, indices: Indices, extras: Sequence[Tensor], with_lse: bool
    ) -> tuple[Tensor, Tensor]:
        # On another GPU's turn, `Fused.forward` makes ours the current one and comes back here.
        if not self._has_run and self.queue.stream() is not None:
            self._has_run = True
            problem, absent = self.problem, (x is None for x in indices)
            kind = (self.spec, problem.dtype, problem.variant.gradients, *absent, *self.plan.tiles.items())
            queues.compile_ahead(self.queue, kind, lambda queue: self._rehearse(queue, (q, k, v), indices, extras))
        return Fused.forward(self, q, k, v, indices, extras, with_lse)

    def _rehearse(self, queue: Queue, inputs: Sequence[Tensor], indices: Indices, extras: Sequence[Tensor]) -> None:
        """Both passes on tensors with no memory, for a gradient of the output alone that is laid out as it is."""
        twin = Fused(self.problem, self.plan, _META, self.given_strides, queue=queue)
        (q, k, v), indices, extras = map(_twin, inputs), Indices(*map(_twin, indices)), [*map(_twin, extras)]
        out, lse = twin.forward(q, k, v, indices, extras, True)
        # With no `finish`: on this device PyTorch would import Dynamo for its sums.
        twin.new_backward(out.stride()).run(0, (q, k, v, out, out), lse, None, indices, extras)


def _twin(x: Tensor | None) -> Any:
    return None if x is None else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_META)
