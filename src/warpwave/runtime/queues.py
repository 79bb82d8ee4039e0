"""Running launches on a torch device: the right GPU, its current stream, and as little host time as can be."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpwave.runtime import interpreter, versions
from warpwave.runtime.launch import Launch, Queue
from warpwave.runtime.target import Target, target_of

QUEUES: dict[torch.device, Queue] = {}
"""Each device's queue. The offline compiler stands in for the CPU's."""

_compiling = threading.Lock()  # Triton's caches and its loading of a binary are not thread-safe.


def queue_of(device: torch.device) -> Queue:
    queue = QUEUES.get(device)
    if queue is None:
        target = target_of(device)
        compiled = target.vendor and not target.interpreted
        queue = QUEUES[device] = _Gpu(target, device.index) if compiled else interpreter.Interpreter(target)
    return queue


class _Thread(threading.local):
    has_context = False


class _Gpu:
    def __init__(self, target: Target, index: int) -> None:
        self.target = target
        self._index = index
        self._thread = _Thread()

    def bind(self, launch: Launch) -> Callable[..., None]:
        from triton import knobs

        index, thread, runtime = self._index, self._thread, knobs.runtime
        current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        loaded: tuple[Any, Any] | None = None

        def run(*buffers: Any) -> None:
            nonlocal loaded
            if current_device() != index:
                with torch.cuda.device(index):
                    return run(*buffers)
            if not thread.has_context:
                # A new thread, autograd's included, has no current context, and TMA descriptors need one.
                torch.cuda.set_device(index)
                thread.has_context = True
            if loaded is None:
                loaded = _load(launch, buffers)
            public, direct = loaded
            if direct is None or getattr(runtime.launch_enter_hook, "calls", runtime.launch_enter_hook):
                return public(*launch.arguments(buffers), stream=current_stream(index))
            return direct(current_stream(index), buffers)

        return run


def _load(launch: Launch, buffers: Sequence[Any]) -> tuple[Any, Any]:
    """Triton's public launcher, which also serves profilers' hooks, and the direct one if there is one."""
    with _compiling:
        compiled = launch.compile(buffers)
        public = compiled[launch.grid, 1, 1]
    return public, versions.direct_launcher(compiled, launch.grid, launch.boxes, (*launch.operands, launch.spec))
