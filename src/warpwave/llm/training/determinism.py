"""Making a GPU repeat its results bit for bit, which an exact resume needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic


@contextmanager
def repeatable(attention: str) -> Iterator[None]:
    """PyTorch's deterministic mode, which warpwave's kernels follow. A caller who has turned it on keeps their own."""
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    options: Any = torch.utils.deterministic
    filled, warned = options.fill_uninitialized_memory, torch.is_deterministic_algorithms_warn_only_enabled()
    # An operator with no deterministic form warns, and the run goes on. SDPA has one, but only takes it if made to.
    torch.use_deterministic_algorithms(True, warn_only=attention != "sdpa")
    options.fill_uninitialized_memory = False  # It would cost a pass over every new tensor.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False, warn_only=warned)
        options.fill_uninitialized_memory = filled
