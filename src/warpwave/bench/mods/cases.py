"""The variants that are measured: their shapes, and the functions that both we and FlexAttention are given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.bench.cases import DRAWS, Inputs, draw_lengths

DROPOUT = 0.1
SOFTCAP = 5.0  # So low that leaving it out fails the check. Speed does not depend on it.
PAIRS_AT_ONCE = 1 << 26


class Mods(NamedTuple):
    """A variant as functions, and as built-in options where there are some."""

    mask: Callable[..., Any] | None = None
    score_mod: Callable[..., Any] | None = None
    options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Case:
    """Self-attention in bfloat16. Every variant but "no mod" and "prefix-LM" is causal."""

    variant: str
    batch: int
    heads: int
    length: int
    kv_heads: int
    dim: int

    @property
    def label(self) -> str:
        return f"{self.variant} ({self.batch},{self.heads},{self.length},{self.kv_heads},{self.dim})"

    @property
    def dropout(self) -> float:
        return DROPOUT if self.variant == "dropout" else 0.0

    def inputs(self, device: torch.device) -> Inputs:
        generator = torch.Generator(device).manual_seed(0)
        shapes = (
            (self.batch, self.length, h, self.dim) for h in (self.heads, self.kv_heads, self.kv_heads, self.heads)
        )
        return Inputs(*(torch.randn(x, generator=generator, device=device, dtype=torch.bfloat16) for x in shapes))

    def mods(self, device: torch.device) -> Mods:
        return _documents(self, device) if self.variant in DRAWS else _VARIANTS[self.variant](self, device)

    def row_blocks(self) -> Iterator[slice]:
        """Pieces of the queries, small enough to hold each one's scores."""
        block = max(1, PAIRS_AT_ONCE // self.length)
        return (slice(first, first + block) for first in range(0, self.length, block))

    def flops(self, device: torch.device) -> float:
        """Of the forward pass, counting only the scores that the mask leaves."""
        mask, at = self.mods(device).mask, torch.arange(self.length, device=device)
        if mask is None:
            pairs = self.length**2
        else:
            pairs = sum(int(mask(at[0], at[0], at[rows, None], at).count_nonzero()) for rows in self.row_blocks())
        return 4 * self.batch * self.heads * self.dim * pairs


def _causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return q_idx >= kv_idx


def _alibi(case: Case, device: torch.device) -> Mods:
    step = -8 / case.heads

    def alibi(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + torch.exp2((h + 1) * step) * (kv_idx - q_idx)

    slopes = torch.exp2(torch.arange(1, case.heads + 1, device=device) * step)
    return Mods(_causal, alibi, {"causal": True, "alibi": slopes})


def _window(case: Case, device: torch.device) -> Mods:
    left = case.length // 4

    def window(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (q_idx >= kv_idx) & (q_idx - kv_idx <= left)

    return Mods(window, None, {"window": (left, 0)})


def _documents(case: Case, device: torch.device) -> Mods:
    ends = torch.tensor([*accumulate(draw_lengths(case.variant, case.length))], device=device)
    ids = torch.searchsorted(ends, torch.arange(case.length, device=device), right=True, out_int32=True)

    def documents(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (ids[q_idx] == ids[kv_idx]) & (q_idx >= kv_idx)

    return Mods(documents)


def _captured_causal(case: Case, device: torch.device) -> Mods:
    positions = torch.arange(case.length, device=device, dtype=torch.int32)

    def captured_causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return positions[q_idx] >= positions[kv_idx]

    return Mods(captured_causal)


def _prefix_lm(case: Case, device: torch.device) -> Mods:
    prefix = case.length // 4

    def prefix_lm(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx < prefix) | (q_idx >= kv_idx)

    return Mods(prefix_lm)


def _bias(case: Case, device: torch.device) -> Mods:
    shape, generator = (case.heads, case.length, case.length), torch.Generator(device).manual_seed(1)
    table = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

    def bias(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + table[h, q_idx, kv_idx]

    return Mods(_causal, bias)


def _softcap(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return SOFTCAP * torch.tanh(score / SOFTCAP)


_VARIANTS: dict[str, Callable[[Case, torch.device], Mods]] = {
    "no mod": lambda case, device: Mods(),
    "causal": lambda case, device: Mods(_causal, None, {"causal": True}),
    "dropout": lambda case, device: Mods(_causal, None, {"causal": True, "dropout": DROPOUT}),
    "softcap": lambda case, device: Mods(_causal, _softcap),
    "ALiBi": _alibi,
    "window": _window,
    "captured causal": _captured_causal,
    "prefix-LM": _prefix_lm,
    "bias": _bias,
}


def _dense(*variants: str, lengths: tuple[int, ...] = (4096,)) -> tuple[Case, ...]:
    """As in `bench attention`: 16,384 tokens, and heads x dim of 2048."""
    return tuple(
        Case(variant, 16384 // length, 2048 // dim, length, 2048 // dim, dim)
        for variant, dim, length in product(variants, (64, 128), lengths)
    )


SECTIONS = {
    "flex": (
        Case("causal", 2, 16, 512, 16, 64),
        Case("causal", 2, 16, 512, 2, 128),
        Case("causal", 2, 16, 1024, 16, 64),
        Case("causal", 2, 16, 4096, 16, 128),
        Case("causal", 2, 16, 4096, 2, 64),
        Case("causal", 8, 16, 1024, 2, 64),
        Case("causal", 8, 16, 4096, 16, 128),
        Case("causal", 16, 16, 512, 16, 128),
        Case("causal", 16, 16, 1024, 16, 64),
        Case("causal", 16, 16, 4096, 2, 64),
        Case("causal", 1, 32, 16384, 4, 64),
        Case("no mod", 8, 16, 1024, 16, 128),
        Case("no mod", 16, 16, 4096, 16, 128),
        Case("ALiBi", 8, 16, 4096, 16, 64),
        Case("ALiBi", 16, 16, 1024, 2, 128),
        Case("window", 8, 16, 4096, 2, 64),
    ),
    "documents": tuple(Case(draw, 1, 16, 32768, 16, dim) for dim, draw in product((64, 128), DRAWS)),
    "general": _dense("captured causal", "prefix-LM", "softcap", "bias"),
    "dropout": _dense("dropout"),
    "alibi": _dense("ALiBi"),
    "window": _dense("window"),
    "deterministic": _dense("causal", lengths=(1024, 4096, 16384)),
}
SECTIONS["stages"] = SECTIONS["flex"]
