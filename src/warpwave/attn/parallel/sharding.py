"""`shard` and `gather`: between a whole tensor and the rows of it that each rank holds."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from warpwave.attn.inputs import require_tensor
from warpwave.attn.parallel.agreement import agreeing
from warpwave.attn.parallel.link import Link, place_in
from warpwave.attn.parallel.zigzag import Zigzag
from warpwave.layers.first_order import first_order


def shard(x: Tensor, dim: int, *, group: Any = None) -> Tensor:
    """This rank's tokens of `x`, which is the same on every rank. Nothing is sent. Differentiable.

    `dim` is the axis of tokens, whose length is a multiple of twice the ranks. It serves q, k and v, and as well ids,
    positions and labels. Shift labels first: a token's successor may lie on another rank.
    """
    rank, ranks = place_in(group)
    return shard_of(x, _axis(x, dim), rank, ranks)


@torch.compiler.disable
def gather(x: Tensor, dim: int, *, group: Any = None) -> Tensor:
    """The whole tensor, on every rank, from each rank's shard `x`. Its gradient is summed over the ranks."""
    with agreeing(group) as facts:
        dim, link = _axis(x, dim), Link(group, x.device)
        chunk_of("x", x.shape[dim])
        facts.update({"the call": "gather", "x": (tuple(x.shape), x.dtype, x.device.type), "dim": dim})
        facts["whether gradients are wanted"] = x.requires_grad and torch.is_grad_enabled()
    return _Gather.apply(x, dim, link)


def shard_of(x: Tensor, dim: int, rank: int, ranks: int) -> Tensor:
    chunk, over = divmod(x.shape[dim], 2 * ranks)
    if over:
        raise ValueError(
            f"x has {x.shape[dim]} tokens along dim {dim}, and {ranks} ranks need a multiple of {2 * ranks}; "
            f"pad it to {(chunk + 1) * 2 * ranks}, and leave the padding out of seqs"
        )
    return torch.cat([x.narrow(dim, start, chunk) for start in Zigzag(ranks, chunk).starts(rank)], dim)


def joined(shards: list[Tensor], dim: int) -> Tensor:
    """The inverse of `shard_of`."""
    early, late = zip(*(x.tensor_split(2, dim) for x in shards), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


def chunk_of(name: str, tokens: int) -> int:
    if tokens % 2:
        raise ValueError(f"{name} has {tokens} tokens, but a rank holds two equal chunks; make it with parallel.shard")
    return tokens // 2


def _axis(x: Tensor, dim: int) -> int:
    require_tensor("x", x)
    if not isinstance(dim, Integral) or not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim is {dim!r}; it must be the axis of tokens in x, whose shape is {tuple(x.shape)}")
    return int(dim) % x.ndim


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, link: Link) -> Tensor:
        ctx.dim, ctx.link = dim, link
        return joined(link.from_all(x), dim).to(x.device)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return shard_of(ctx.link.summed(grad), ctx.dim, ctx.link.rank, ctx.link.ranks), None, None
