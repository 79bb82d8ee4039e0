"""The backends' names, and the user's limit on them."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

from warpwave.runtime.target import Target

BACKENDS = ("hopper", "portable", "reference")
"""Fastest first."""

_environment: Any = os.environ
setting: Callable[[], object] = functools.partial(_environment._data.get, _environment.encodekey("WARPWAVE_BACKEND"))
"""WARPWAVE_BACKEND undecoded, for cache keys. `os.environ.get` takes a microsecond to miss."""


def best_allowed() -> str | None:
    """The best backend that WARPWAVE_BACKEND lets an op consider, or None if it is unset."""
    name = os.environ.get("WARPWAVE_BACKEND") or None
    if name is not None and name not in BACKENDS:
        raise ValueError(f"WARPWAVE_BACKEND is {name!r}; it must be one of {', '.join(BACKENDS)}")
    return name


def runs_kernels(requested: str | None, target: Target) -> bool:
    """For an op with one Triton kernel for every GPU: whether that runs, and not plain PyTorch."""
    if requested is not None and requested not in BACKENDS:
        raise ValueError(f"backend is {requested!r}; it must be one of {', '.join(BACKENDS)}")
    wanted = requested or best_allowed()
    if wanted == "reference" or (wanted is None and target.arch == "cpu"):  # The interpreter runs only when asked for.
        return False
    reason = target.without_triton()
    if reason and requested:
        raise NotImplementedError(f"backend {requested!r} cannot run this call: {reason}")
    if reason:
        warn_of_reference(target, reason)
    return not reason


def warn_of_reference(target: Target, reason: str) -> None:
    """Say that a GPU has fallen to plain PyTorch: once for each reason, whichever op meets it first."""
    if target.arch not in ("cpu", "meta"):
        warn_once(f"warpwave is using its slow reference backend on {target.name}: {reason}")


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
