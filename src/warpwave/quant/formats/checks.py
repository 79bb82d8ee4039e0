"""What every format asks of a layer's tensors.

Each message opens with the name of the tensor at fault, so that a checkpoint can put the file and the layer before it.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.quant.problem import cdiv

WORDS = (torch.int32,)
SCALES = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def kind(name: str, x: Any, dtypes: Sequence[torch.dtype], rank: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {_name(x.dtype)}; it must be {' or '.join(map(_name, dtypes))}")
    if x.layout != torch.strided:
        raise ValueError(f"{name} has layout {x.layout}; it must be a dense tensor")
    if x.dim() != rank:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must have {rank} {'axis' if rank == 1 else 'axes'}")


def shape(name: str, x: Tensor, wanted: tuple[int, ...], because: str) -> None:
    if x.shape != wanted:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but {because} it must be {wanted}")


def bias(x: Any, outputs: int) -> None:
    if x is not None:
        kind("bias", x, (*SCALES, torch.float64), 1)
        shape("bias", x, (outputs,), f"for {outputs} outputs")


def together(**tensors: Tensor | None) -> None:
    """All are on the device of the first, which holds values."""
    (first, device), *rest = ((name, x.device) for name, x in tensors.items() if x is not None)
    if device.type == "meta":
        raise ValueError(f"{first} is on the meta device, so it has no values to read")
    for name, other in rest:
        if other != device:
            raise ValueError(f"{name} is on device {other} but {first} is on {device}")


def finite(**tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and not (good := x.isfinite()).all():
            place = (~good).nonzero()[0].tolist()
            raise ValueError(f"{name} holds {x[tuple(place)].item()} at {place}; every value must be finite")


def is_integer(x: object) -> bool:
    return isinstance(x, numbers.Integral) and not isinstance(x, bool)


def group_count(inputs: int, group_size: int) -> int:
    if not is_integer(group_size) or (group_size < 1 and group_size != -1):
        raise ValueError(f"group_size is {group_size!r}; it must be a positive integer, or -1 for one group")
    return 1 if group_size == -1 else cdiv(inputs, int(group_size))


def given_groups(name: str, g_idx: Tensor | None, count: int, unset: int = 0) -> Tensor | None:
    """`g_idx`, or None if it says nothing: some writers leave it empty, or filled with `unset`."""
    if g_idx is None or not len(g_idx):
        return None
    lowest, highest = map(int, g_idx.aminmax())
    if lowest == highest == unset:
        return None
    if lowest < 0 or highest >= count:
        value = lowest if lowest < 0 else highest
        raise ValueError(
            f"{name} is out of range: it puts input {int((g_idx == value).nonzero()[0])} in group {value}, "
            f"and the scales have groups 0 to {count - 1}"
        )
    return g_idx


def plain_groups(inputs: int, group_size: int, device: torch.device) -> Tensor:
    """The group of each input, where groups follow each other."""
    return torch.arange(inputs, device=device) // max(inputs if group_size == -1 else min(int(group_size), inputs), 1)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
