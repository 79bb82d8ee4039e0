"""The float32 output and LSE over the keys met so far, into which each piece is merged in place."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from warpwave.attn.merge import merge
from warpwave.runtime import queues


class Total:
    """For an output of `shape`, in "bshd". With `fused` a merge is one pass of a kernel, and otherwise `ww.merge`."""

    def __init__(self, shape: tuple[int, ...], device: torch.device, fused: bool) -> None:
        batch, rows, heads, _ = shape
        self.out = torch.zeros(shape, dtype=torch.float32, device=device)
        self.lse = torch.full((batch, heads, rows), -math.inf, dtype=torch.float32, device=device)
        self._fused = fused

    def add(self, rows: slice, out: Tensor, lse: Tensor) -> None:
        """`out` and `lse` are contiguous, and are those of `rows` over some more keys."""
        if not self._fused:
            so_far = self.out[:, rows], self.lse[..., rows]
            self.out[:, rows], self.lse[..., rows] = merge([so_far[0], out], [so_far[1], lse])
            return
        stream = queues.queue_of(out.device).stream()
        if stream is None:
            with torch.cuda.device(out.device):
                return self.add(rows, out, lse)
        run = _bound(out.device, out.dtype, self.out.shape, rows.start, rows.stop)
        run(stream, self.out, self.lse, out, lse)


@queues.cached
def _bound(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], first: int, end: int
) -> Callable[..., None]:
    """A bound launch serves one dtype."""
    from warpwave.attn.parallel.kernel import merge_launch  # Needs Triton.

    return queues.queue_of(device).bind(merge_launch(shape, first, end))
