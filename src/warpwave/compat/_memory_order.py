"""PyTorch's attention takes (batch, heads, length, dim) views, and lays its output out in memory as the query is."""

from torch import Tensor


def in_memory_order(q: Tensor, k: Tensor, v: Tensor) -> tuple[str, Tensor, Tensor, Tensor]:
    """The layout that q has in memory, and views of all three in it."""
    batch, head, row, _ = q.stride()
    if row <= head or q.shape[2] == 1 or q.is_contiguous():
        return "bhsd", q, k, v
    if row <= batch:
        return "bshd", q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return "sbhd", q.permute(2, 0, 1, 3), k.permute(2, 0, 1, 3), v.permute(2, 0, 1, 3)


def as_bhsd(out: Tensor, layout: str) -> Tensor:
    return out if layout == "bhsd" else out.transpose(1, 2) if layout == "bshd" else out.permute(1, 2, 0, 3)
