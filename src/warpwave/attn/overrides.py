"""Tiles that take the place of the portable backend's shipped ones."""

import contextlib
from collections.abc import Iterator, Mapping

from warpwave.attn.problem import Problem
from warpwave.attn.tuned import tuned_tiles
from warpwave.attn.tuning import Tiles
from warpwave.runtime import queues
from warpwave.runtime.target import Target

_pinned: dict[str, Tiles] = {}


def overrides(problem: Problem, target: Target) -> dict[str, Tiles]:
    """By pass: those that are pinned, or else those that `warpwave tune` found."""
    return tuned_tiles(problem, target) | _pinned


@contextlib.contextmanager
def pinned(tiles: Mapping[str, Tiles]) -> Iterator[None]:
    """Inside, every call of the process takes these tiles for the passes named. For searches and tests."""
    global _pinned
    earlier, _pinned = _pinned, {**_pinned, **tiles}
    queues.forget()
    try:
        yield
    finally:
        _pinned = earlier
        queues.forget()
