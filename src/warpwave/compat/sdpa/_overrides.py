"""Kernels put in the place of PyTorch's own."""

import torch

from warpwave.runtime.backends import warn_once


class Overrides:
    """What is registered with `library` stays until `remove`, which is the method that PyTorch's hook calls."""

    def __init__(self) -> None:
        self.library = torch.library.Library("aten", "IMPL")

    def remove(self) -> None:
        self.library._destroy()


def warn_of_pytorch(what: str) -> None:
    warn_once(f"warpwave leaves attention to PyTorch for {what}")
