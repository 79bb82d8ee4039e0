"""The checks of a rotation's tensors. None reads a value."""

import torch
from torch import Tensor

from warpwave.layers.operands import FLOATS
from warpwave.layers.rotary.problem import Extents, count_sequences

_INDEX_DTYPES = (torch.int32, torch.int64)


def fits(q: Tensor, k: Tensor, extents: Extents, layout: str) -> bool:
    """Whether q, k and their sequences agree with each other and with the layout."""
    q_shape, k_shape, device, packed = q.shape, k.shape, q.device, layout == "thd"
    if len(q_shape) != len(layout) or len(k_shape) != len(layout) or q_shape[-1] != k_shape[-1] or q_shape[-1] == 0:
        return False
    if q.dtype not in FLOATS or k.dtype != q.dtype or k.device != device:
        return False
    count = None if packed else q_shape[layout.index("b")]
    if not packed and k_shape[layout.index("b")] != count:
        return False
    for x in extents:
        if x is not None and (x.ndim != 1 or x.dtype not in _INDEX_DTYPES or x.device != device):
            return False
    for cu_seqlens, lengths, starts in (extents[:3], extents[3:]):
        if cu_seqlens is None and lengths is None:
            if packed or starts is not None:
                return False
            continue
        own = count_sequences(cu_seqlens, lengths)
        if own < 0 or (count is not None and own != count):
            return False
        if starts is not None and starts.shape[0] != own and not (packed and starts.shape[0] == own + 1):
            return False
        count = own
    return True


def check_tables(cos: Tensor, sin: Tensor, dim: int, device: torch.device) -> None:
    """Raise ValueError unless these are tables for heads of `dim` channels on `device`."""
    for name, table in (("rotary.cos", cos), ("rotary.sin", sin)):
        if table.ndim != 2:
            raise ValueError(f"{name} has shape {tuple(table.shape)}; it must be (positions, rotary dim / 2)")
        if table.dtype not in (*FLOATS, torch.float64):
            raise ValueError(f"{name} has dtype {table.dtype}; it must be float16, bfloat16, float32 or float64")
        if table.device != device:
            raise ValueError(f"q is on device {device} but {name} is on {table.device}")
    if cos.shape != sin.shape:
        raise ValueError(f"rotary.cos has shape {tuple(cos.shape)} but rotary.sin {tuple(sin.shape)}")
    if 2 * cos.shape[1] > dim:
        raise ValueError(
            f"rotary.cos has {cos.shape[1]} columns, which turn {2 * cos.shape[1]} channels, but the head dim is "
            f"{dim}; the tables are (positions, rotary dim / 2), with one column for each pair"
        )
