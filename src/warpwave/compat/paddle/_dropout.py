"""Dropout that follows Paddle's generators, so that `paddle.seed` and recomputation repeat it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from paddle.base import core


def draw_seed(place: Any, fixed_seed_offset: Any, rng_name: str) -> int:
    if fixed_seed_offset is not None:
        values = fixed_seed_offset.tolist()
        if not isinstance(values, list) or len(values) != 2 or not all(isinstance(x, int) for x in values):
            raise ValueError(f"fixed_seed_offset is {values}; it must be two integers, a seed and an offset")
        return hash(tuple(values)) % 2**64
    if rng_name:
        return core.get_random_seed_generator(rng_name).random()
    if place.is_gpu_place():
        return core.default_cuda_generator(place.gpu_device_id()).random()
    return core.default_cpu_generator().random()


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Torch's generator for the device starts from `seed`, and is afterwards as it was."""
    generator = torch.default_generator
    if device.type == "cuda":
        torch.cuda.init()
        generator = torch.cuda.default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
