"""The caches that a graph goes round, and how a call on one is judged."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from warpwave.bench.check import tile_error
from warpwave.bench.decode.cases import Cache, Case, expected
from warpwave.bench.meter import Meter
from warpwave.bench.race import Entrant, Rotation, race, rate, rotation_length
from warpwave.bench.results import Result


def rotation_of(case: Case, device: torch.device) -> Rotation:
    caches = [case.cache(device, seed) for seed in range(rotation_length(case.bytes))]
    return Rotation(caches, [expected(case, cache) for cache in caches], _request_error)


def time_calls(
    case: Case, calls: Mapping[str, Callable[[Cache], Tensor]], meter: Meter | None = None
) -> dict[str, Result]:
    """Check and time any functions from a cache to its output, as the benchmark does. Values are in GB/s."""
    meter = meter or Meter()
    rotation = rotation_of(case, meter.device)
    results = race(meter, {name: Entrant(True, call, rotation) for name, call in calls.items()})
    return {name: rate(result, case.bytes / 1e9) for name, result in results.items()}


def _request_error(got: Tensor, want: Tensor) -> float:
    """Each request is judged alone, since a long one's output is far smaller than a short one's."""
    return tile_error(*(x.reshape(want.shape).transpose(0, 1).flatten(1, 2) for x in (got, want)))
