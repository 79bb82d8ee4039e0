"""Rotary position embedding, as a pass over the queries and keys before attention."""

import torch
from torch import Tensor

from warpwave.attn import execute
from warpwave.attn.problem import Indices, Options, Problem
from warpwave.attn.rows import rows_of


class Rotary:
    """Turns pairs of channels of q and k by an angle that depends on their position.

    Args:
        cos, sin: (positions, rotary dim / 2), of any float dtype. Channels past the rotary dim are left as they are.
        interleaved: pair channel 2i with 2i + 1 (GPT-J). By default i pairs with i + rotary dim / 2 (GPT-NeoX, Llama).

    Positions count from the start of each sequence, and a query has that of the key on its diagonal.
    """

    __slots__ = ("cos", "interleaved", "sin")

    def __init__(self, cos: Tensor, sin: Tensor, interleaved: bool = False) -> None:
        for name, value in (("cos", cos), ("sin", sin)):
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        self.cos = cos
        self.sin = sin
        self.interleaved = bool(interleaved)

    def __repr__(self) -> str:
        return f"Rotary(cos={self.cos!r}, sin={self.sin!r}, interleaved={self.interleaved})"


def check_rotary(rotary: Rotary, problem: Problem) -> None:
    """Raise, naming the argument, unless `rotary` fits the problem."""
    if not isinstance(rotary, Rotary):
        raise TypeError(f"rotary must be a ww.Rotary, not {type(rotary).__name__}")
    if rotary.cos.dim() != 2 or rotary.cos.shape != rotary.sin.shape or 2 * rotary.cos.shape[1] > problem.q.dim:
        raise ValueError(f"rotary.cos and rotary.sin must both be (positions, at most {problem.q.dim // 2})")


def rotate(q: Tensor, k: Tensor, rotary: Rotary, indices: Indices, options: Options) -> tuple[Tensor, Tensor]:
    """q and k, turned; differentiable."""
    problem = execute.describe(q, k, k, indices, options)
    check_rotary(rotary, problem)
    queries, keys = (
        rows_of(problem, problem.q, indices[:3], q.device),
        rows_of(problem, problem.k, indices[3:6], q.device),
    )
    diagonal = (keys.lengths - queries.lengths)[queries.sequence] if options.bottom_right else 0
    positions = (queries.position + diagonal + options.q_offset, keys.position + options.kv_offset)
    order = [options.layout.index(axis) for axis in "bshd"] if not problem.packed else []
    turned = []
    for x, position, rows in zip((q, k), positions, (queries, keys), strict=True):
        y = torch.where(rows.real[..., None, None], x[None] if problem.packed else x.permute(order), 0).float()
        row, half = position.abs().clamp(max=rotary.cos.shape[0] - 1), rotary.cos.shape[1]
        cos, sin = (
            rotary.cos[row][:, :, None].float(),
            (rotary.sin[row] * position.sign()[..., None])[:, :, None].float(),
        )
        a, b = (
            (y[..., 0 : 2 * half : 2], y[..., 1 : 2 * half : 2])
            if rotary.interleaved
            else y[..., : 2 * half].chunk(2, -1)
        )
        pairs = torch.stack((a * cos - b * sin, a * sin + b * cos), -1 if rotary.interleaved else -2).flatten(-2)
        y = torch.cat((pairs, y[..., 2 * half :]), -1).to(x.dtype)
        turned.append(y[0] if problem.packed else y.permute(["bshd".index(axis) for axis in options.layout]))
    return turned[0], turned[1]
