"""The attention problems that are measured: their shapes, their work and their random inputs."""

import random
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

SHORTEST, LONGEST = 64, 8192  # Of a drawn sequence.
DRAWS = ("uniform", "log-uniform")
BACKWARD_WORK = 2.5  # Five matrix products to the forward's two, however many an implementation really does.


class Inputs(NamedTuple):
    """Each is (batch, length, heads, dim), or (tokens, heads, dim) when packed."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    grad_out: torch.Tensor


@dataclass(frozen=True)
class Case:
    """Self-attention over sequences of `lengths`, which are all equal unless `packed`."""

    lengths: tuple[int, ...]
    heads: int
    dim: int
    causal: bool
    dtype: torch.dtype
    packed: bool = False
    kv_heads: int | None = None  # if fewer than `heads`
    v_dim: int | None = None  # if other than `dim`

    @property
    def offsets(self) -> list[int]:
        """The token at which each sequence starts, and then the total."""
        return [0, *accumulate(self.lengths)]

    @property
    def flops(self) -> float:
        """Of the forward pass."""
        dims = self.dim + (self.v_dim or self.dim)
        return (1 if self.causal else 2) * self.heads * dims * sum(length**2 for length in self.lengths)

    def inputs(self, device: torch.device) -> Inputs:
        tokens = (sum(self.lengths),) if self.packed else (len(self.lengths), self.lengths[0])
        kv_heads, v_dim = self.kv_heads or self.heads, self.v_dim or self.dim
        shapes = ((self.heads, self.dim), (kv_heads, self.dim), (kv_heads, v_dim), (self.heads, v_dim))
        generator = torch.Generator(device).manual_seed(0)
        return Inputs(*(torch.randn(*tokens, *x, generator=generator, device=device, dtype=self.dtype) for x in shapes))


def draw_lengths(draw: str, tokens: int) -> tuple[int, ...]:
    """The same random lengths on every machine, until no more fit in `tokens`; the last is cut to fit."""
    rng, lengths = random.Random(0), []
    while tokens >= SHORTEST:
        u = rng.random()
        length = SHORTEST + u * (LONGEST - SHORTEST) if draw == "uniform" else SHORTEST * (LONGEST / SHORTEST) ** u
        lengths.append(min(round(length), tokens))
        tokens -= lengths[-1]
    return tuple(lengths)
