"""Running launches on a torch device: the right GPU, its current stream, and as little host time as can be."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

from warpwave.runtime import interpreter, versions
from warpwave.runtime.launch import Launch, Queue, contiguous_strides
from warpwave.runtime.target import Target, target_of

_Function = TypeVar("_Function", bound=Callable[..., Any])
_queues: dict[torch.device, Queue] = {}
_caches: list[Any] = []
_compiling = threading.Lock()  # Triton's caches and its loading of a binary are not thread-safe.


def queue_of(device: torch.device) -> Queue:
    queue = _queues.get(device)
    if queue is None:
        target = target_of(device)
        compiled = target.vendor and not target.interpreted
        queue = _queues[device] = _Gpu(target, device.index) if compiled else interpreter.Interpreter(target)
    return queue


def cached(prepare: _Function) -> _Function:
    """Keep the latest results of a function that binds launches to queues."""
    _caches.append(functools.lru_cache(maxsize=512)(prepare))
    return cast(_Function, _caches[-1])


def slots() -> Callable[..., list[Any]]:
    """For one op: a function from a call's signature to where its bound launches are kept, which is empty at first."""
    return cached(lambda *signature: [])


_rehearsed = slots()


def compile_ahead(queue: Queue, kind: Hashable, rehearse: Callable[[Queue], None]) -> None:
    """On a GPU, and once for each `kind` of call, compile together whatever `rehearse` launches on the queue it gets.

    That only saves time, so it raises nothing: a launch that cannot be made says so when it is due.
    """
    if not isinstance(queue, _Gpu):
        return
    from warpwave.runtime.ahead import compile_together  # Needs Triton.

    with _compiling, contextlib.suppress(Exception):  # Hashing `kind` may have Triton parse a mod's source.
        if not (done := _rehearsed(queue, kind)):
            done.append(True)
            compile_together(queue.target, rehearse)


def forget() -> None:
    """Drop every bound launch. Compiled kernels stay in Triton's cache."""
    for cache in _caches:
        cache.cache_clear()


@contextlib.contextmanager
def standing_in(device: torch.device, queue: Queue) -> Iterator[None]:
    """Inside, launches for `device` go to `queue`."""
    earlier, _queues[device] = queue_of(device), queue
    forget()
    try:
        yield
    finally:
        _queues[device] = earlier
        forget()


def allocator(
    device: torch.device, shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...] | None = None
) -> Callable[[], torch.Tensor]:
    """A function that makes an uninitialised tensor, by default contiguous. A GPU must be the current one."""
    # Inductor's allocator skips the dispatcher, and takes half the time of torch.empty.
    quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if device.type != "cuda" or quick is None:
        if strides is not None:
            return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
        return functools.partial(torch.empty, shape, dtype=dtype, device=device)
    return functools.partial(quick, tuple(shape), strides or contiguous_strides(shape), dtype)


class _Thread(threading.local):
    has_context = False


class _Gpu:
    def __init__(self, target: Target, index: int) -> None:
        self.target = target
        self._index = index
        self._thread = _Thread()

    def stream(self) -> int | None:
        if torch._C._cuda_getDevice() != self._index:
            return None
        if not self._thread.has_context:
            # A new thread, autograd's included, has no current context, and TMA descriptors need one.
            torch.cuda.set_device(self._index)
            self._thread.has_context = True
        return torch._C._cuda_getCurrentRawStream(self._index)

    def bind(self, launch: Launch) -> Callable[..., None]:
        from triton import knobs

        launch.check_grid(self.target)
        public: Any = None
        direct: Any = None
        runtime = knobs.runtime

        def run(stream: int, *buffers: Any) -> None:
            nonlocal public, direct
            if public is None:
                direct, public = _load(launch, buffers, self.target)
            # Only Triton's own launcher serves a profiler's hooks.
            if direct is None or getattr(runtime.launch_enter_hook, "calls", True):
                return public(*launch.arguments(buffers), stream=stream)
            return direct(stream, buffers)

        return run


def _load(launch: Launch, buffers: Sequence[Any], target: Target) -> tuple[Any, Any]:
    with _compiling:
        compiled = launch.compile(buffers, target)
        public = compiled[launch.grid, 1, 1]
    return versions.direct_launcher(compiled, launch.grid, launch.boxes, (*launch.operands, launch.spec)), public
