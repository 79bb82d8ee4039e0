"""The backends' names, and the user's limit on them."""

import os

BACKENDS = ("hopper", "portable", "reference")
"""Fastest first."""


def best_allowed() -> str | None:
    """The best backend that WARPWAVE_BACKEND lets an op consider, or None if it is unset."""
    name = os.environ.get("WARPWAVE_BACKEND") or None
    if name is not None and name not in BACKENDS:
        raise ValueError(f"WARPWAVE_BACKEND is {name!r}; it must be one of {', '.join(BACKENDS)}")
    return name
