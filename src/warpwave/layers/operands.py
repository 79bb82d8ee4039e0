"""What kernels that work on rows ask of their tensors: one stride between rows, and 16-byte alignment."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def signature(x: Tensor | None) -> object:
    """All that a bound launch depends on."""
    return None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)


def described(x: Tensor) -> str:
    return f"{x.dtype} {tuple(x.shape)} on {x.device}"


def check_floats(name: str, x: Tensor) -> None:
    if x.dtype not in FLOATS or not x.dim():
        raise ValueError(f"{name} is {described(x)}; it must be float16, bfloat16 or float32, with at least one axis")


def row_stride(x: Tensor, width: int) -> int | None:
    """None unless x is a matrix whose rows of `width` are contiguous, apart, and as aligned as a copy's would be."""
    if x.data_ptr() % 16:
        return None
    if x.is_contiguous():
        return width
    try:
        stride, inner = x.view(-1, width).stride()
    except RuntimeError:
        return None
    return stride if inner == 1 and width <= stride < 2**31 and stride % 8 == 0 else None


def is_tidy(x: Tensor | None) -> bool:
    return x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0)


def copied(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def tidied(x: Tensor) -> Tensor:
    """x, or a copy if a kernel could not read it. Autograd may hand over one that only a flag zeroes or negates."""
    return x if is_tidy(x) and not (x.is_neg() or x._is_zerotensor()) else copied(x)
