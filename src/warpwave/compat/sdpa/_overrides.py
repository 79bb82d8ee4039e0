"""Kernels put in the place of PyTorch's own."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from warpwave.runtime.backends import warn_once


class Overrides:
    """What is added stays until `remove`, which is the method that PyTorch's hook calls."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        self._ops: set[Any] = set()

    def add(self, op: Any, kernel: Callable[..., Any], key: str, with_keyset: bool = False) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(op, kernel, key, with_keyset=with_keyset)
        self._ops.add(op)
        self._forget_kernels()

    def remove(self) -> None:
        self._library._destroy()
        self._forget_kernels()

    def _forget_kernels(self) -> None:
        """Tracers dispatch in Python, where each op remembers which kernel a key led to."""
        for op in self._ops:
            op._dispatch_cache.clear()


def warn_of_pytorch(what: str) -> None:
    warn_once(f"warpwave leaves attention to PyTorch for {what}")
