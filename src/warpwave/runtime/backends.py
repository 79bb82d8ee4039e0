"""The backends' names, and the user's limit on them."""

import functools
import os
from collections.abc import Callable
from typing import Any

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
