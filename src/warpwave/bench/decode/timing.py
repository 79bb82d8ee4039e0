"""The caches that a graph goes round, and how a call on one is judged."""

import torch
from torch import Tensor

from warpwave.bench.check import tile_error
from warpwave.bench.decode.cases import Case, expected
from warpwave.bench.race import Rotation, rotation_length


def rotation_of(case: Case, device: torch.device) -> Rotation:
    caches = [case.cache(device, seed) for seed in range(rotation_length(case.bytes))]
    return Rotation(caches, [expected(case, cache) for cache in caches], _request_error)


def _request_error(got: Tensor, want: Tensor) -> float:
    """Each request is judged alone, since a long one's output is far smaller than a short one's."""
    return tile_error(*(x.reshape(want.shape).transpose(0, 1).flatten(1, 2) for x in (got, want)))
