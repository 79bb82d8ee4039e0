"""One memory and one stream for Paddle and torch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle
import torch
from paddle.base import core

_IN_ORDER_ALREADY = contextlib.nullcontext()


def require_shareable(name: str, x: Any) -> None:
    if not isinstance(x, paddle.Tensor):
        raise TypeError(f"{name} must be a paddle.Tensor, not {type(x).__module__}.{type(x).__name__}")
    if not x.is_dense():
        raise NotImplementedError(f"{name} is sparse or distributed; pass a dense tensor that this rank holds whole")
    place = x.place
    if not (place.is_cpu_place() or (place.is_gpu_place() and torch.cuda.is_available())):
        raise NotImplementedError(f"{name} is on {place}, which this build of torch cannot reach")


def ascending(x: Any) -> Any:
    """A reversed view is copied: torch aborts the process on a negative stride."""
    return x.contiguous() if min(x.strides, default=0) < 0 else x


def to_torch(x: Any) -> torch.Tensor:
    """Bare capsules, here and below: the `__dlpack__` protocol would order two streams, where we use one."""
    return torch.from_dlpack(x.get_tensor()._to_dlpack())


def to_paddle(x: torch.Tensor) -> Any:
    dense = core.from_dlpack(torch.utils.dlpack.to_dlpack(x))
    return paddle.Tensor(dense, place=dense._place())


def on_paddles_stream(place: Any) -> contextlib.AbstractContextManager[None]:
    """Torch queues its work where Paddle does. Neither waits, and each allocator reuses memory in that one order."""
    return _on_stream(place.gpu_device_id()) if place.is_gpu_place() else _IN_ORDER_ALREADY


@contextlib.contextmanager
def _on_stream(index: int) -> Iterator[None]:
    handle = paddle.device.current_stream(f"gpu:{index}").stream_base.raw_stream
    with torch.cuda.stream(torch.cuda.ExternalStream(handle, index) if handle else torch.cuda.default_stream(index)):
        if torch.cuda.is_current_stream_capturing():
            raise NotImplementedError("a CUDA graph of Paddle's cannot hold attention, whose memory torch allocates")
        yield
