"""The values that describe sequences and masks to `attention`."""

import operator
from typing import Any

import torch


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def whole_number(name: str, value: Any) -> Any:
    """NumPy's integers count too. A tensor does not, since reading it would stall its device."""
    if isinstance(value, (bool, torch.Tensor)) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an int or None, not {type(value).__name__}")
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)


class Sequences:
    """Where each sequence lies: sequence i is rows `starts[i]` to `starts[i] + length[i]`, and the rest is padding.

    Args:
        cu_seqlens: (N + 1,) running total of the lengths, from 0. Give this or `lengths`.
        lengths: (N,) length of each sequence, which may be 0.
        starts: (N,) first row of each sequence. In "thd" the default is end to end, and one extra final entry is
            ignored. In the other layouts sequence i lies in batch row i, and the default is 0.
        max_length: an upper bound on the lengths. Never needed; under a mask function it saves memory.

    The tensors are int32 or int64, on the device of the queries, and are never read on the host.
    """

    __slots__ = ("cu_seqlens", "lengths", "max_length", "starts")

    def __init__(
        self,
        cu_seqlens: torch.Tensor | None = None,
        *,
        lengths: torch.Tensor | None = None,
        starts: torch.Tensor | None = None,
        max_length: int | None = None,
    ) -> None:
        if cu_seqlens is None and lengths is None:
            raise ValueError("Sequences needs cu_seqlens or lengths")
        if cu_seqlens is not None and lengths is not None:
            raise ValueError("Sequences takes cu_seqlens or lengths, not both; for offsets and lengths use starts=")
        for name, value in (("cu_seqlens", cu_seqlens), ("lengths", lengths), ("starts", starts)):
            if value is not None:
                require_tensor(name, value)
        if max_length is not None:
            max_length = whole_number("max_length", max_length)
            if not torch.compiler.is_compiling() and max_length < 0:  # Compiled code may not know its value yet.
                raise ValueError(f"max_length is {max_length}; it cannot be negative")
        self.cu_seqlens = cu_seqlens
        self.lengths = lengths
        self.starts = starts
        self.max_length = max_length

    def __repr__(self) -> str:
        given = (f"{name}={getattr(self, name)!r}" for name in self.__slots__ if getattr(self, name) is not None)
        return f"Sequences({', '.join(given)})"


class KeySpans:
    """A mask: query i of sequence b sees key j if `first[b, i] <= j < end[b, i]` and `valid[b, j]`.

    Args:
        first, end: (B, Lq) int32 or int64. A span may be empty, or reach past the keys.
        valid: (B, Lk) bool or integer; non-zero keys are visible. The default is all of them.

    B is the number of sequences, or 1 for a mask that they share. Positions count from the start of each sequence.
    """

    __slots__ = ("end", "first", "valid")

    def __init__(self, first: torch.Tensor, end: torch.Tensor, valid: torch.Tensor | None = None) -> None:
        require_tensor("first", first)
        require_tensor("end", end)
        if valid is not None:
            require_tensor("valid", valid)
        self.first = first
        self.end = end
        self.valid = valid

    def __repr__(self) -> str:
        return f"KeySpans(first={self.first!r}, end={self.end!r}, valid={self.valid!r})"
