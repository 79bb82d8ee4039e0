"""What a rotation is given, and the checks that need no tensor's values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.layers.layout import Axes

Extents = tuple[Any, ...]
"""cu_seqlens, lengths and starts of the queries' sequences, then of the keys'; None where absent.

Sequence i is `lengths[i]` rows from `starts[i]`: of batch row i, or in "thd" of the one axis of tokens, where the
default is end to end. Other rows are padding. A side that has none of the three fills its batch rows.
"""

NO_EXTENTS: Extents = (None,) * 6
PADDING = -(2**62)
"""The position of a row that is in no sequence, and of a query whose sequence has no keys."""

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_INDEX_DTYPES = (torch.int32, torch.int64)


class Setting(NamedTuple):
    """Key j of a sequence has position j + kv_offset. Query i has i + q_offset, plus Lk - Lq if `bottom_right`."""

    layout: str = "bshd"
    interleaved: bool = False
    bottom_right: bool = True
    q_offset: int = 0
    kv_offset: int = 0
    backend: str | None = None
    transposed: bool = False  # Turns the other way, which is the gradient.


def fits(q: Tensor, k: Tensor, extents: Extents, layout: str) -> bool:
    """Whether q, k and their sequences agree with each other and with the layout."""
    q_shape, k_shape, device, packed = q.shape, k.shape, q.device, layout == "thd"
    if len(q_shape) != len(layout) or len(k_shape) != len(layout) or q_shape[-1] != k_shape[-1] or q_shape[-1] == 0:
        return False
    if q.dtype not in _DTYPES or k.dtype != q.dtype or k.device != device:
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


def count_sequences(cu_seqlens: Any, lengths: Any) -> int:
    return lengths.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def check_tables(cos: Tensor, sin: Tensor, dim: int, device: torch.device) -> None:
    """Raise ValueError unless these are tables for heads of `dim` channels on `device`."""
    for name, table in (("rotary.cos", cos), ("rotary.sin", sin)):
        if table.ndim != 2:
            raise ValueError(f"{name} has shape {tuple(table.shape)}; it must be (positions, rotary dim / 2)")
        if table.dtype not in (*_DTYPES, torch.float64):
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


def check_constant(cos_needs_grad: bool, sin_needs_grad: bool) -> None:
    if cos_needs_grad or sin_needs_grad:
        name = "rotary.cos" if cos_needs_grad else "rotary.sin"
        raise NotImplementedError(f"{name} requires gradients, which the tables do not get; pass it detached")


def check_known_positions(table_rows: int, q: Axes, k: Axes, extents: Extents, setting: Setting) -> None:
    """Raise ValueError if the shapes alone show that the tables are too short."""
    whole_q, whole_k = (all(x is None for x in side) for side in (extents[:3], extents[3:]))
    if q.batch == 0 or k.row == 0 or not whole_k:
        return
    check_positions(table_rows, "key", setting.kv_offset, setting.kv_offset + k.row - 1)
    if whole_q and q.row:
        first = first_query(q, k, setting)
        check_positions(table_rows, "query", first, first + q.row - 1)


def first_query(q: Axes, k: Axes, setting: Setting) -> int:
    """Its position, when the sequences fill their batch rows."""
    return setting.q_offset + (k.row - q.row) * setting.bottom_right


def check_positions(table_rows: int, what: str, least: int, most: int) -> None:
    farthest = max(most, least, key=abs)
    if abs(farthest) >= table_rows:
        raise ValueError(
            f"rotary.cos and rotary.sin have {table_rows} positions, but a {what} lies at position {farthest}, "
            f"which needs {abs(farthest) + 1}"
        )
