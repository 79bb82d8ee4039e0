"""Compiling the kernels of several launches side by side, before any of them runs."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import triton

from warpwave.runtime import versions
from warpwave.runtime.launch import Launch, Queue, transposing_in_threads
from warpwave.runtime.target import Target

THREADS = 4
"""Triton's front end holds the GIL for a quarter of a compile, so more would only wait."""

_front_end = threading.Lock()
"""Front ends that share the GIL all end late. One at a time, the first kernel is in LLVM while the next is read.

They also set and restore the process's warning filters, which two at once would leave in disorder."""


def compile_together(target: Target, rehearse: Callable[[Queue], None]) -> None:
    """Leave in Triton's cache whatever `rehearse` launches. A kernel that fails is left for its launch to try again."""
    rehearsal = _Rehearsal(target)
    with ThreadPoolExecutor(THREADS, "warpwave-compile") as pool:
        for step in versions.start_up_steps():
            pool.submit(step)
        rehearse(rehearsal)
    # Triton refuses to nest its modes, and the caller may be in one.
    contextvars.Context().run(rehearsal.compile)


class _Rehearsal:
    """A queue that notes its launches and runs nothing."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.launches: list[tuple[Launch, Sequence[Any]]] = []

    def stream(self) -> int:
        return 0

    def bind(self, launch: Launch) -> Callable[..., None]:
        return lambda stream, *buffers: self.launches.append((launch, buffers))

    def compile(self) -> None:
        # Triton hashes a kernel's source as it is submitted, and Python 3.11's `ast.parse` can fail beside a thread.
        submitted = threading.Event()
        with contextlib.ExitStack() as stack:
            stack.callback(versions.forget_unfinished, [launch.kernel for launch, _ in self.launches])
            stack.enter_context(transposing_in_threads(self.target))
            pool = stack.enter_context(_Pool(THREADS, "warpwave-compile", submitted.wait))
            stack.callback(pool.shutdown, cancel_futures=True)  # After Ctrl-C, only those already running finish.
            stack.enter_context(triton.AsyncCompileMode(pool, ignore_errors=True))
            stack.callback(submitted.set)
            for launch, buffers in self.launches:
                launch.warm_up(buffers, launch.options)


class _Pool(ThreadPoolExecutor):
    def submit(self, compile_kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def with_launcher() -> Any:
            with versions.front_end_holding(_front_end, compile_kernel):
                compiled = compile_kernel(*args, **kwargs)
            versions.build_launcher(compiled)
            return compiled

        return super().submit(with_launcher)
