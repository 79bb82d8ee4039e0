"""Evidence that a model's attention really ran here."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

import warpwave as ww


@dataclass(eq=False)
class Watch:
    """How many attention calls reached warpwave, and the names of the backends that served them."""

    calls: int = 0
    backends: set[str] = field(default_factory=set)


# Not thread-local: on a GPU, checkpointed layers are recomputed on autograd's threads.
_open: list[Watch] = []


@contextlib.contextmanager
def watch() -> Iterator[Watch]:
    """Count the attention calls that models make inside the block, on any thread. Compiled code is not counted."""
    seen = Watch()
    _open.append(seen)
    try:
        yield seen
    finally:
        _open.remove(seen)


def record(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> None:
    """Tell every open watch of a call to `ww.attention`."""
    if torch.compiler.is_compiling() or not _open:
        return
    backend = ww.explain(q, k, v, **options).backend
    for seen in tuple(_open):
        seen.calls += 1
        seen.backends.add(backend)
