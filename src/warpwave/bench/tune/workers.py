"""Processes that may die. A compiler's abort, a GPU fault or a hang costs one task, and no other."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, NamedTuple

PATIENCE_SECONDS = 300.0


class Lost(NamedTuple):
    """The answer to a task whose process died or hung."""

    reason: str


class _Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, theirs), daemon=True)
        # Ctrl-C reaches the whole group. Ignoring it is inherited, and so covers the seconds of a worker's imports.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            self.process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Workers:
    """Runs `function(task)` in `count` processes. One whose function raises is replaced: its GPU may have faulted."""

    def __init__(self, function: Callable[[Any], Any], count: int, patience: float = PATIENCE_SECONDS) -> None:
        self._function, self._patience = function, patience
        self._idle = [_Worker(function) for _ in range(count)]
        self._busy: dict[_Worker, tuple[Any, float]] = {}

    @property
    def free(self) -> int:
        return len(self._idle)

    @property
    def busy(self) -> int:
        return len(self._busy)

    def submit(self, task: Any) -> None:
        """One must be `free`."""
        worker = self._idle.pop(0)
        self._busy[worker] = (task, time.monotonic() + self._patience)
        with contextlib.suppress(OSError):  # It has died, which `collect` will find.
            worker.pipe.send(task)

    def collect(self, seconds: float) -> list[tuple[Any, Any]]:
        """The tasks that have ended, each with its answer. Waits this long for the first."""
        ready, ended = wait([worker.pipe for worker in self._busy], seconds), []
        for worker, (task, deadline) in list(self._busy.items()):
            if worker.pipe in ready:
                try:
                    answer = worker.pipe.recv()
                except (EOFError, OSError):
                    worker.process.join(5)
                    answer = Lost(f"its process died with status {worker.process.exitcode}")
            elif time.monotonic() > deadline:
                answer = Lost(f"no answer in {self._patience:g} s")
            else:
                continue
            self._release(worker, replace=isinstance(answer, Lost))
            ended.append((task, answer))
        return ended

    def abandon(self) -> None:
        """Give up the tasks that are running."""
        for worker in list(self._busy):
            self._release(worker, replace=True)

    def close(self) -> None:
        workers, self._idle, self._busy = [*self._idle, *self._busy], [], {}
        for worker in workers:
            worker.process.kill()  # All at once: each takes a while to let go of the GPU.
        for worker in workers:
            worker.stop()

    def _release(self, worker: _Worker, *, replace: bool) -> None:
        del self._busy[worker]
        if replace:
            worker.stop()
        self._idle.append(_Worker(self._function) if replace else worker)


def _serve(function: Callable[[Any], Any], pipe: Any) -> None:
    with open(os.devnull, "w") as nowhere:  # A compiler that fails prints pages.
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    while True:
        task = pipe.recv()
        try:
            answer = function(task)
        except Exception as error:
            answer = Lost(f"{type(error).__name__}: {error}")
        pipe.send(answer)
