"""Rotary position embedding, as a pass over the queries and keys before attention."""

import torch
from torch import Tensor

from warpwave.attn.problem import NO_INDICES, Indices, Options, Problem
from warpwave.layers.rotary import ops
from warpwave.layers.rotary.checks import check_tables, fits
from warpwave.layers.rotary.problem import (
    NO_EXTENTS,
    Setting,
    check_constant,
    check_known_positions,
)


class Rotary:
    """Turns pairs of channels of q and k by an angle that depends on their position.

    Args:
        cos, sin: (positions, rotary dim / 2), of any float dtype. Channels past the rotary dim are left as they are.
        interleaved: pair channel 2i with 2i + 1 (GPT-J). By default i pairs with i + rotary dim / 2 (GPT-NeoX, Llama).

    Positions count from the start of each sequence, and a query has that of the key on its diagonal. A
    negative position, which comes of more queries than keys, turns the other way. The tables get no gradients.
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


def check_rotary(rotary: Rotary, problem: Problem, device: torch.device) -> None:
    """Raise what `rotate` would for this problem, short of reading any tensor. `device` is that of q."""
    require_rotary(rotary)
    cos, sin = rotary.cos, rotary.sin
    if torch.is_grad_enabled():
        check_constant(cos.requires_grad, sin.requires_grad)
    check_tables(cos, sin, problem.q.dim, device)
    check_known_positions(len(cos), problem.q, problem.k, problem.indices[:6], _setting(rotary, problem.options))


def rotate(q: Tensor, k: Tensor, rotary: Rotary, indices: Indices, options: Options) -> tuple[Tensor, Tensor]:
    """q and k turned, with 0 in their padding; differentiable.

    Tensors that make no call come back as they are, for `problem.validate` to say why with v at hand too.
    """
    require_rotary(rotary)
    extents = NO_EXTENTS if indices is NO_INDICES else indices[:6]
    if not fits(q, k, extents, options.layout):
        return q, k
    return ops.rotate(q, k, rotary.cos, rotary.sin, extents, _setting(rotary, options))


def require_rotary(rotary: object) -> None:
    if not isinstance(rotary, Rotary):
        raise TypeError(f"rotary must be a ww.Rotary(cos, sin), not {type(rotary).__name__}")


def _setting(rotary: Rotary, options: Options) -> Setting:
    return Setting(
        options.layout, rotary.interleaved, options.bottom_right, options.q_offset, options.kv_offset, options.backend
    )
