"""Checking and timing calls inside graphs, on inputs that the GPU's own caches cannot hold."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.bench.check import TOLERANCE, refusal, verdict, warned_reasons
from warpwave.bench.meter import FLUSH_BYTES, Meter, take_turns
from warpwave.bench.results import FASTEST, Result, fastest_peer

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
    long: bool = False  # A call takes so long that one round of the inputs is enough for a graph.
    tolerance: float = TOLERANCE


def rotation_length(size: int) -> int:
    """How many inputs of `size` bytes a graph must go round, for each to be out of the cache when its turn comes."""
    return max(2, math.ceil(ROTATION_BYTES / size))


def race(meter: Meter, entrants: Mapping[str, Entrant]) -> dict[str, Result]:
    """Each entrant's seconds a call, or why it has none. The timed graph is checked before and after the timing."""
    results, turns, checks = {}, {}, {}
    for name, entrant in entrants.items():
        inputs = entrant.rotation.inputs
        order = [*range(len(inputs))] * (1 if entrant.long else math.ceil(LEAST_CALLS / len(inputs)))
        with warnings.catch_warnings(record=not entrant.ours) as warned:
            if not entrant.ours:
                warnings.simplefilter("always")
            try:
                replay = meter.graph(partial(_call_each, entrant.call, [inputs[i] for i in order]))
                checks[name] = partial(_check, entrant, replay, order)
                results[name] = checks[name]("out")
            except Exception as error:
                results[name] = refusal(entrant, error, *warned_reasons(warned or ()))
        if results[name].status == "ok":
            turns[name] = partial(meter.replay_seconds, replay, len(order))
    for name, seconds in take_turns(turns).items():
        again = checks[name]("out, after the timed replays,")
        results[name] = replace(results[name], value=seconds) if again.status == "ok" else again
    return results


def rate(timed: Result, amount: float) -> Result:
    return timed if timed.value is None else replace(timed, value=amount / timed.value)


def memory_copies(size: int, device: torch.device) -> dict[str, Entrant]:
    """Each reads `size` bytes and writes as many. In a graph `copy_` is the driver's, and may lose to a kernel."""
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    rotation = Rotation([source], [source], lambda got, want: 0 if torch.equal(got, want) else math.inf)
    return {
        "memcpy": Entrant(False, target.copy_, rotation),
        "kernel": Entrant(False, lambda x: torch.mul(x, 1, out=target), rotation),
    }


def copy_rates(meter: Meter, size: int) -> dict[str, Result]:
    """GB/s, read plus written, of each of `memory_copies` and of the fastest."""
    timed = race(meter, memory_copies(size, meter.device))
    results = {name: rate(result, 2 * size / 1e9) for name, result in timed.items()}
    return results | {FASTEST: fastest_peer(results)}


def _call_each(call: Callable[[Any], Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    return [call(x) for x in inputs]


def _check(entrant: Entrant, replay: Callable[[], list[Tensor]], order: Sequence[int], name: str) -> Result:
    _, wants, error_of = entrant.rotation
    for out in replay():
        out.fill_(math.nan)  # Memory that a call leaves unwritten may hold another's answer.
    worst = max(error_of(out, wants[i]) for out, i in zip(replay(), order, strict=True))
    return verdict(entrant.ours, name, worst, entrant.tolerance)
