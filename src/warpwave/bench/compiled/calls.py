"""Calls to compile, described in plain values. This file imports torch only to make one."""

import dataclasses
from typing import Any

OPTIONS = (
    "causal",
    "packed",
    "window",
    "spans",
    "dropout",
    "alibi",
    "rotary",
    "softcap",
    "sinks",
    "bias",
    "score-mod",
    "mask-mod",
    "deterministic",
)
_BATCH, _LENGTH, _HEADS, _KV_HEADS = 2, 300, 4, 2  # None of these changes a kernel.


@dataclasses.dataclass(frozen=True)
class Call:
    """Attention with grouped heads, forward and backward."""

    dim: int
    dtype: str = "bfloat16"
    options: tuple[str, ...] = ("causal",)
    large: bool = False  # Tensors of 2 GiB or more, which AMD's buffer instructions cannot address.
    backend: str | None = None

    def __str__(self) -> str:
        return ", ".join([f"head dim {self.dim}", self.dtype, *self.options, *(["large"] if self.large else [])])

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """For `ww.attention`, on the CPU."""
        import torch

        import warpwave as ww

        dtype, chosen = getattr(torch, self.dtype), set(self.options)
        rows = (_BATCH * _LENGTH,) if "packed" in chosen else (_BATCH, _LENGTH)
        heads = (_HEADS, _KV_HEADS, _KV_HEADS)
        qkv = tuple(torch.empty(*rows, h, self.dim, dtype=dtype, requires_grad=True) for h in heads)
        ids, by_gap = torch.zeros(_LENGTH, dtype=torch.int32), torch.zeros(_HEADS, 32)
        tables = torch.zeros(2, _LENGTH, max(self.dim // 2, 1))
        every: dict[str, dict[str, Any]] = {
            "causal": {"causal": True},
            "packed": {"layout": "thd", "seqs": ww.Sequences(lengths=torch.full((_BATCH,), _LENGTH))},
            "window": {"window": (9, 0)},
            "spans": {"mask": ww.KeySpans(*torch.zeros(3, _BATCH, _LENGTH, dtype=torch.int32))},
            "dropout": {"dropout": 0.1},
            "alibi": {"alibi": torch.ones(_HEADS)},
            "rotary": {"rotary": ww.Rotary(*tables)},
            "softcap": {"softcap": 30.0},
            "sinks": {"sinks": torch.zeros(_HEADS, requires_grad=True)},
            "bias": {"bias": torch.zeros(_BATCH, _HEADS, _LENGTH, _LENGTH, dtype=dtype, requires_grad=True)},
            "score-mod": {"score_mod": lambda s, b, h, i, j: s + by_gap[h, (i - j).abs().clamp(max=31)]},
            "mask-mod": {"mask": lambda b, h, i, j: ids[i] == ids[j]},
            "deterministic": {"deterministic": True},
        }
        if {"spans", "mask-mod"} <= chosen:
            raise ValueError("spans and mask-mod are both masks, and a call has one")
        return qkv, {"backend": self.backend, **{k: v for name in self.options for k, v in every[name].items()}}
