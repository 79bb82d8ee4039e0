"""Filling the compilers' disk caches from many processes, before anything is timed."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from warpwave.bench.jobs import that_fit
from warpwave.bench.tune.workers import Workers

Task = TypeVar("Task")

GPU_BYTES_A_JOB = 5 << 30
PATIENCE_SECONDS = 120


def default_jobs(device: torch.device) -> int:
    return that_fit(device, GPU_BYTES_A_JOB)


def run_ahead(run: Callable[[Task], None], tasks: Iterable[Task], jobs: int) -> None:
    """Only saves time: whatever fails here is done again, and reported, when it is measured."""
    waiting = list(tasks)
    jobs = min(jobs, len(waiting))
    if not jobs:
        return
    print(f"Compiling in {jobs} processes", file=sys.stderr, flush=True)
    with contextlib.closing(Workers(run, jobs, PATIENCE_SECONDS)) as workers:
        while waiting or workers.busy:
            while waiting and workers.free:
                workers.submit(waiting.pop(0))
            workers.collect(1)
