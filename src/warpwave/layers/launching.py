"""Running a kernel on contiguous, aligned buffers, for ops whose calls are long enough to afford a second lookup."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpwave.runtime import backends, queues
from warpwave.runtime.launch import Launch, Queue


def uses_kernels(x: Tensor, backend: str | None) -> bool:
    return backends.runs_kernels(backend, queues.queue_of(x.device).target) and x.numel() > 0


def launch(describe: Callable[..., Launch], sizes: tuple[Any, ...], first: Tensor, *others: Tensor | None) -> None:
    """Run `describe(*sizes, target)` on these buffers."""
    queue, run = _bound(describe, sizes, first.device, first.dtype, *[x if x is None else x.dtype for x in others])
    stream = queue.stream()
    if stream is None:
        with torch.cuda.device(first.device):
            return launch(describe, sizes, first, *others)
    return run(stream, first, *others)


@queues.cached
def _bound(
    describe: Callable[..., Launch], sizes: tuple[Any, ...], device: torch.device, *dtypes: torch.dtype | None
) -> tuple[Queue, Callable[..., None]]:
    queue = queues.queue_of(device)
    return queue, queue.bind(describe(*sizes, queue.target))
