"""The backends' names, the user's limit on them, and the choice among them."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from warpwave.runtime import versions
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


def check_name(requested: str | None) -> None:
    if requested is not None and requested not in BACKENDS:
        raise ValueError(f"backend is {requested!r}; it must be one of {', '.join(BACKENDS)}")


def choose(
    requested: str | None,
    allowed: str | None,
    target: Target,
    cannot_serve: Callable[[str], str | None],
    too_slow: Callable[[str], str | None] = lambda backend: None,
) -> tuple[str, dict[str, str]]:
    """The requested backend, or else the fastest that serves, from `allowed` down; and why each faster one declined.

    The two functions give an op's own reasons against a GPU backend that the target has.
    """
    check_name(requested)
    declined: dict[str, str] = {}
    for backend in BACKENDS[:-1]:
        reason = _absent(backend, target) or cannot_serve(backend)
        if backend == requested and reason:
            raise NotImplementedError(f"backend {backend!r} cannot run this call: {reason}")
        if backend != requested:
            reason = reason or _not_wanted(backend, requested, allowed, target) or too_slow(backend)
        if not reason:
            return backend, declined
        declined[backend] = reason
    return "reference", declined


def _absent(backend: str, target: Target) -> str | None:
    if backend == "hopper" and (target.arch != "sm90" or target.interpreted):
        return f"it needs an H100 or H200 (sm90), not {'the interpreter' if target.interpreted else target.arch}"
    if reason := target.without_triton():
        return reason
    return _too_new_for_hopper(target) if backend == "hopper" else None


def _too_new_for_hopper(target: Target) -> str | None:
    if target.triton is None or target.triton <= versions.NEWEST_WITH_HOPPER:
        return None
    newest = versions.dotted(versions.NEWEST_WITH_HOPPER)
    return f"it needs Triton {newest} or older, not {versions.dotted(target.triton)}"


def _not_wanted(backend: str, requested: str | None, allowed: str | None, target: Target) -> str | None:
    if requested is not None:
        return f"backend={requested!r} was asked for"
    if allowed is not None:
        return f"WARPWAVE_BACKEND is {allowed}" if BACKENDS.index(backend) < BACKENDS.index(allowed) else None
    return None if target.vendor else "the interpreter runs only when backend= or WARPWAVE_BACKEND asks for it"


def runs_kernels(requested: str | None, target: Target) -> bool:
    """For an op with one Triton kernel for every GPU: whether that runs, and not plain PyTorch."""
    check_name(requested)
    wanted = requested or best_allowed()
    if wanted == "reference" or (wanted is None and target.arch == "cpu"):  # The interpreter runs only when asked for.
        return False
    reason = target.without_triton()
    if reason and requested:
        raise NotImplementedError(f"backend {requested!r} cannot run this call: {reason}")
    if reason:
        _warn_of_reference(target, reason)
    return not reason


def warn_if_fallen_back(backend: str, target: Target, declined: Mapping[str, str], *asked: str | None) -> None:
    """Say that a GPU runs `backend` for want of a faster one: once for each reason, whichever op meets it first.

    `asked` are the backends that the user named, in the call or in the environment.
    """
    if backend in asked:
        return
    if backend == "reference":
        _warn_of_reference(target, declined["portable"])
    elif backend == "portable" and declined["hopper"] == _too_new_for_hopper(target):
        warn_once(f"warpwave is using its portable backend on {target.name}, not hopper: {declined['hopper']}")


def _warn_of_reference(target: Target, reason: str) -> None:
    if target.arch not in ("cpu", "meta"):
        warn_once(f"warpwave is using its slow reference backend on {target.name}: {reason}")


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
