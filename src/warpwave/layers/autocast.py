"""Following `torch.autocast` at an op's entry, and keeping it out of float32 arithmetic inside."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def followed(x: Tensor) -> Tensor:
    dtype = dtype_followed(x)
    return x if dtype == x.dtype else x.to(dtype)


def dtype_followed(x: Tensor) -> torch.dtype:
    kind = x.device.type
    if x.is_floating_point() and x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type in ("cuda", "cpu") or torch.amp.is_autocast_available(device.type):  # Torch 2.11 cannot trace that.
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
