"""The cases that each section times, and the case that each is held against."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import torch

from warpwave.bench.cases import Case

ODD_DIMS = (40, 72, 80, 96, 160, 192)
IN_TWO_PIECES = (96, 192)  # Sums of two powers of two, which a kernel need not pad.
TWO_DIMS = (192, 128)  # of q and k, and of v
LARGE_DIMS = (64, 128)
GROUPED_HEADS = (32, 8)


class Trial(NamedTuple):
    case: Case
    base: Case | None = None  # Timed in turns with it.


@dataclass(frozen=True)
class Grid:
    """The defaults are what the targets are for."""

    dims: tuple[int, ...] = (64, 128, 256)
    lengths: tuple[int, ...] = (512, 1024, 2048, 4096, 8192, 16384, 32768)
    dtype: torch.dtype = torch.bfloat16
    tokens: int = 16384  # in a batch
    width: int = 2048  # heads x dim
    paired_lengths: tuple[int, ...] = (512, 1024, 4096, 16384, 32768)  # of a case that has a base
    plain_dims: tuple[int, ...] = (64, 128, 256)  # of the grouped, fp16 and edge cases
    edge_lengths: tuple[int, ...] = (4096, 16384, 32768)
    large_lengths: tuple[int, ...] = (1024, 2048, 4096, 8192, 16384)
    large_batch: tuple[int, int] = (4, 48)  # sequences, heads
    blas_sizes: tuple[int, ...] = (4096, 8192)

    def case(self, lengths: tuple[int, ...], dim: int, causal: bool, *, packed: bool = False) -> Case:
        return Case(lengths, max(1, self.width // dim), dim, causal, self.dtype, packed)

    def trials(self, section: str) -> list[Trial]:
        """Empty for a section that does not time each pass of a dense batch."""
        if section == "dense":
            return [Trial(case) for case in self._batches(self.dims, self.lengths)]
        if section == "odd-dims":
            return [trial for dim in ODD_DIMS for trial in self._narrowed(dim, None)]
        if section == "v-dim":
            return self._narrowed(*TWO_DIMS)
        if section == "large":
            (batch, heads), (small, large) = self.large_batch, LARGE_DIMS
            shapes = product((False, True), self.large_lengths)
            bases = [Case((length,) * batch, heads, small, causal, self.dtype) for causal, length in shapes]
            return [Trial(replace(base, dim=large), base) for base in bases]
        plain = self._batches(self.plain_dims, self.edge_lengths if section == "edge" else self.paired_lengths)
        if section == "grouped":
            heads, kv_heads = GROUPED_HEADS
            return [Trial(replace(x, heads=heads, kv_heads=kv_heads), replace(x, heads=heads)) for x in plain]
        if section == "fp16":
            return [Trial(replace(x, dtype=torch.float16), replace(x, dtype=torch.bfloat16)) for x in plain]
        if section == "edge":
            return [Trial(replace(x, lengths=tuple(length + 1 for length in x.lengths)), x) for x in plain]
        return []

    def first_calls(self) -> list[Case]:
        return [self.case((self.large_lengths[0],), dim, True) for dim in self.dims]

    def _batches(self, dims: tuple[int, ...], lengths: tuple[int, ...]) -> list[Case]:
        shapes = product(dims, (False, True), lengths)
        return [self.case((length,) * max(1, self.tokens // length), dim, causal) for dim, causal, length in shapes]

    def _narrowed(self, dim: int, v_dim: int | None) -> list[Trial]:
        """Each has as many heads as its base, whose dim is the next power of two."""
        bases = self._batches((1 << (dim - 1).bit_length(),), self.paired_lengths)
        return [Trial(replace(base, dim=dim, v_dim=v_dim), base) for base in bases]


def facts_of(case: Case, draw: str | None = None) -> dict[str, Any]:
    """The `case` of its rows. `draw` is how a packed batch's lengths were drawn."""
    dense = {"batch": len(case.lengths), "length": case.lengths[0]}
    size = {"draw": draw, "lengths": list(case.lengths)} if case.packed else dense
    rare = {name: value for name, value in (("kv_heads", case.kv_heads), ("v_dim", case.v_dim)) if value}
    dtype = str(case.dtype).removeprefix("torch.")
    return {"dim": case.dim, "heads": case.heads, **rare, "causal": case.causal, **size, "dtype": dtype}


def label_of(case: Case, draw: str | None = None) -> str:
    size = draw if case.packed else f"length {case.lengths[0]}"
    return f"{dims_of(case)}, {size}{', causal' if case.causal else ''}"


def dims_of(case: Case) -> str:
    return f"dim {case.dim}/{case.v_dim}" if case.v_dim else f"dim {case.dim}"
