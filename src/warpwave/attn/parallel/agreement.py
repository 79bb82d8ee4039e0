"""Making one rank's bad input an error on every rank, so that none is left waiting for it."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from warpwave.attn.parallel.link import backends_of, place_in

_REFUSAL = "refusal"


@contextlib.contextmanager
def agreeing(group: Any) -> Iterator[dict[str, object]]:
    """Raise on every rank if the body raises on any, or if they put different facts in the dict that it is given.

    The ranks talk through the group's backend for CPU tensors, which waits for no GPU. Without one they do not talk.
    """
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("warpwave.parallel does not run under vmap or torch.func; use torch.autograd")
    facts: dict[str, object] = {}
    if place_in(group)[1] == 1 or "cpu" not in backends_of(group):
        yield facts
        return
    try:
        yield facts
    except Exception as error:
        _exchange({_REFUSAL: f"{type(error).__name__}: {error}"}, group)
        raise
    _compare(_exchange({name: str(value) for name, value in facts.items()}, group))


def _exchange(own: dict[str, str], group: Any) -> list[dict[str, str]]:
    """Every rank's facts. While they are alike, as at every layer of a sound run, only a checksum travels."""
    everyone, checksum = [own] * dist.get_world_size(group), zlib.crc32(ascii(own).encode())
    extremes = torch.tensor([checksum, -checksum], device="cpu")
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.tolist() != [checksum, -checksum]:
        dist.all_gather_object(everyone, own, group=group)
    return everyone


def _compare(everyone: list[dict[str, str]]) -> None:
    for rank, theirs in enumerate(everyone):
        if _REFUSAL in theirs:
            raise ValueError(f"rank {rank} of the group refused this call with {theirs[_REFUSAL]}")
    for name, first in everyone[0].items():
        for rank, theirs in enumerate(everyone):
            if theirs.get(name) != first:
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 of the group has {first}, "
                    f"and rank {rank} has {theirs.get(name)}"
                )
