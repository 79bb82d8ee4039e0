"""Checking and timing calls inside graphs, on caches that the GPU's own caches cannot hold."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.bench.check import refusal, tile_error, verdict, warned_reasons
from warpwave.bench.decode.cases import Cache, Case, expected
from warpwave.bench.meter import FLUSH_BYTES, Meter, take_turns
from warpwave.bench.results import Result

ROTATION_BYTES = FLUSH_BYTES
LEAST_CALLS = 8  # In a graph, so that starting it counts for little.


class Rotation(NamedTuple):
    """The inputs that a graph's calls take in turn, the right output for each, and how to measure an error."""

    inputs: Sequence[Any]
    wants: Sequence[Tensor]
    error: Callable[[Tensor, Tensor], float]


class Entrant(NamedTuple):
    ours: bool
    call: Callable[[Any], Tensor]  # of one of the rotation's inputs
    rotation: Rotation


def rotation_of(case: Case, device: torch.device) -> Rotation:
    caches = [case.cache(device, seed) for seed in range(max(2, math.ceil(ROTATION_BYTES / case.bytes)))]
    return Rotation(caches, [expected(case, cache) for cache in caches], _request_error)


def race(meter: Meter, entrants: Mapping[str, Entrant]) -> dict[str, Result]:
    """Each entrant's seconds a call, or why it has none. What is checked is what the timed graph wrote."""
    results, turns = {}, {}
    for name, entrant in entrants.items():
        inputs, wants, error_of = entrant.rotation
        order = [*range(len(inputs))] * math.ceil(LEAST_CALLS / len(inputs))
        with warnings.catch_warnings(record=not entrant.ours) as warned:
            if not entrant.ours:
                warnings.simplefilter("always")
            try:
                replay = meter.graph(partial(_call_each, entrant.call, [inputs[i] for i in order]))
                for out in replay():
                    out.fill_(math.nan)  # Memory that a call leaves unwritten may hold another's answer.
                worst = max(error_of(out, wants[i]) for out, i in zip(replay(), order, strict=True))
            except Exception as error:
                results[name] = refusal(entrant, error, *warned_reasons(warned or ()))
                continue
        results[name] = verdict(entrant.ours, "out", worst)
        if results[name].status == "ok":
            turns[name] = partial(meter.replay_seconds, replay, len(order))
    seconds = take_turns(turns)
    return {name: replace(result, value=seconds.get(name)) for name, result in results.items()}


def time_calls(
    case: Case, calls: Mapping[str, Callable[[Cache], Tensor]], meter: Meter | None = None
) -> dict[str, Result]:
    """Check and time any functions from a cache to its output, as the benchmark does. Values are in GB/s."""
    meter = meter or Meter()
    rotation = rotation_of(case, meter.device)
    results = race(meter, {name: Entrant(True, call, rotation) for name, call in calls.items()})
    return {name: rate(result, case.bytes / 1e9) for name, result in results.items()}


def rate(timed: Result, amount: float) -> Result:
    return timed if timed.value is None else replace(timed, value=amount / timed.value)


def _call_each(call: Callable[[Any], Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    return [call(x) for x in inputs]


def _request_error(got: Tensor, want: Tensor) -> float:
    """Each request is judged alone, since a long one's output is far smaller than a short one's."""
    return tile_error(*(x.reshape(want.shape).transpose(0, 1).flatten(1, 2) for x in (got, want)))
