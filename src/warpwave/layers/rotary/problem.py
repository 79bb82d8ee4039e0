"""What a rotation is given, and the checks that need only shapes. Holds no torch types."""

from typing import Any, NamedTuple

from warpwave.layers.layout import Axes

Extents = tuple[Any, ...]
"""cu_seqlens, lengths and starts of the queries' sequences, then of the keys'; None where absent.

Sequence i is `lengths[i]` rows from `starts[i]`: of batch row i, or in "thd" of the one axis of tokens, where the
default is end to end. Other rows are padding. A side that has none of the three fills its batch rows.
"""

NO_EXTENTS: Extents = (None,) * 6
PADDING = -(2**62)
"""The position of a row that is in no sequence, and of a query whose sequence has no keys."""


class Setting(NamedTuple):
    """Key j of a sequence has position j + kv_offset. Query i has i + q_offset, plus Lk - Lq if `bottom_right`."""

    layout: str = "bshd"
    interleaved: bool = False
    bottom_right: bool = True
    q_offset: int = 0
    kv_offset: int = 0
    backend: str | None = None
    transposed: bool = False  # Turns the other way, which is the gradient.


def count_sequences(cu_seqlens: Any, lengths: Any) -> int:
    return lengths.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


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
