"""The first forward and backward of a process, when no kernel has been compiled."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from warpwave.bench.cases import Case
from warpwave.bench.check import admit, expected, refusal
from warpwave.bench.meter import meter_of
from warpwave.bench.results import Result, one_line
from warpwave.bench.runners import backend_runner
from warpwave.bench.tune.workers import Lost, Workers

PATIENCE_SECONDS = 120


class FirstCall(NamedTuple):
    backend: str
    case: Case
    device: torch.device


def in_new_processes(calls: Sequence[FirstCall], jobs: int) -> dict[FirstCall, Result]:
    """The seconds of each. It has a process and an empty kernel cache to itself, and up to `jobs` run at once."""
    results, at_once = {}, max(1, jobs)
    with tempfile.TemporaryDirectory(prefix="warpwave-") as folder:
        for first in range(0, len(calls), at_once):
            some = calls[first : first + at_once]
            with contextlib.closing(Workers(_with_cache, len(some), PATIENCE_SECONDS)) as workers:
                for call in some:
                    workers.submit((call, tempfile.mkdtemp(dir=folder)))
                while workers.busy:
                    for (call, _), answer in workers.collect(1):
                        lost = isinstance(answer, Lost)
                        results[call] = Result(True, "failed", reason=one_line(answer.reason)) if lost else answer
    return results


def measure(call: FirstCall) -> Result:
    """The check has to come second here, and a wrong result forfeits its time."""
    runner, case = backend_runner(call.backend), call.case
    inputs = case.inputs(call.device)
    try:
        (seconds,) = meter_of(call.device).wall_seconds(lambda: runner.bind(case, inputs).forward_backward())
    except Exception as error:
        return refusal(runner, error)
    _, result = admit(runner, case, inputs, expected(case, inputs))
    return replace(result, value=seconds) if result.status == "ok" else result


def _with_cache(task: tuple[FirstCall, str]) -> Result:
    call, os.environ["TRITON_CACHE_DIR"] = task
    if call.device.type == "cuda":
        torch.cuda.set_device(call.device)
    return measure(call)
