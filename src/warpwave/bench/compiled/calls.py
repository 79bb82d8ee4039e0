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
    "paged",
    "append",
    "float8",
)
LAYER_OPTIONS = ("act-order", "uneven", "bias")
_OF_A_CACHE, _OF_TRAINING = {"paged", "append", "float8"}, {"packed", "dropout", "bias"}
_BATCH, _LENGTH, _HEADS, _KV_HEADS = 2, 300, 4, 2  # None of these changes a kernel.
GROUP, _PAGE = 4, 16  # of a call on a cache
_OUTPUTS = 64  # of a layer. Only whether 8 divides it changes a kernel.


@dataclasses.dataclass(frozen=True)
class Call:
    """Attention with grouped heads, forward and backward; or with `queries`, on a cache."""

    dim: int
    dtype: str = "bfloat16"
    options: tuple[str, ...] = ("causal",)
    large: bool = False  # Tensors of 2 GiB or more, which AMD's buffer instructions cannot address.
    backend: str | None = None
    queries: int = 0  # of each request

    def __post_init__(self) -> None:
        if self.queries and (wrong := _OF_TRAINING.intersection(self.options)):
            raise ValueError(f"a call on a cache (--queries) cannot have {' or '.join(sorted(wrong))}")
        if not self.queries and (wrong := _OF_A_CACHE.intersection(self.options)):
            raise ValueError(f"only a call on a cache can have {' or '.join(sorted(wrong))}; give --queries")

    def __str__(self) -> str:
        cached = [f"{self.queries} {'query' if self.queries == 1 else 'queries'} on a cache"] if self.queries else []
        large = ["large"] if self.large else []
        return ", ".join([*cached, f"head dim {self.dim}", self.dtype, *self.options, *large])

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """For `ww.attention`, on the CPU."""
        import torch

        dtype = getattr(torch, self.dtype)
        rows = (_BATCH * _LENGTH,) if "packed" in self.options else (_BATCH, _LENGTH)
        heads = (_HEADS, _KV_HEADS, _KV_HEADS)
        qkv = tuple(torch.empty(*rows, h, self.dim, dtype=dtype, requires_grad=True) for h in heads)
        return qkv, self._keywords(_HEADS, _LENGTH)

    def cached_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """For `ww.cached_attention`, on the CPU. Each kv head has four query heads."""
        import torch

        dtype, heads, pages = getattr(torch, self.dtype), GROUP * _KV_HEADS, (_LENGTH + self.queries) // _PAGE + 1
        slots = (_BATCH * pages, _PAGE) if "paged" in self.options else (_BATCH, pages * _PAGE)
        stored = torch.float8_e4m3fn if "float8" in self.options else dtype
        caches = (torch.empty(*slots, _KV_HEADS, self.dim, dtype=stored) for _ in "kv")
        keywords = {"causal": False, **self._keywords(heads, pages * _PAGE)}
        if "paged" in self.options:
            keywords["page_table"] = torch.arange(slots[0], dtype=torch.int32).view(_BATCH, pages)
        if "append" in self.options:
            keywords |= {name: torch.empty(_BATCH, self.queries, _KV_HEADS, self.dim, dtype=dtype) for name in "kv"}
        q = torch.empty(_BATCH, self.queries, heads, self.dim, dtype=dtype)
        return (q, *caches, torch.full((_BATCH,), _LENGTH, dtype=torch.int32)), keywords

    def _keywords(self, heads: int, length: int) -> dict[str, Any]:
        import torch

        import warpwave as ww

        dtype, chosen = getattr(torch, self.dtype), [name for name in self.options if name not in _OF_A_CACHE]
        ids, by_gap = torch.zeros(length, dtype=torch.int32), torch.zeros(heads, 32, dtype=dtype, requires_grad=True)
        tables = torch.zeros(2, length, max(self.dim // 2, 1))
        every: dict[str, dict[str, Any]] = {
            "causal": {"causal": True},
            "packed": {"layout": "thd", "seqs": ww.Sequences(lengths=torch.full((_BATCH,), _LENGTH))},
            "window": {"window": (9, 0)},
            "spans": {"mask": ww.KeySpans(*torch.zeros(3, _BATCH, length, dtype=torch.int32))},
            "dropout": {"dropout": 0.1},
            "alibi": {"alibi": torch.ones(heads)},
            "rotary": {"rotary": ww.Rotary(*tables)},
            "softcap": {"softcap": 30.0},
            "sinks": {"sinks": torch.zeros(heads, requires_grad=not self.queries)},
            "bias": {"bias": torch.zeros(_BATCH, _HEADS, _LENGTH, _LENGTH, dtype=dtype, requires_grad=True)},
            "score-mod": {"score_mod": lambda s, b, h, i, j: s + by_gap[h, (i - j).abs().clamp(max=31)]},
            "mask-mod": {"mask": lambda b, h, i, j: ids[i] == ids[j]},
            "deterministic": {"deterministic": True},
        }
        if {"spans", "mask-mod"} <= set(chosen):
            raise ValueError("spans and mask-mod are both masks, and a call has one")
        return {"backend": self.backend, **{k: v for name in chosen for k, v in every[name].items()}}


@dataclasses.dataclass(frozen=True)
class Layer:
    """A `QuantLinear`, and the dtype of its inputs."""

    dtype: str = "bfloat16"
    bits: int = 4
    group_size: int = 128
    inputs: int = 4096
    options: tuple[str, ...] = ()
    large: bool = False
    backend: str | None = None

    def __str__(self) -> str:
        groups = "one group" if self.group_size == -1 else f"groups of {self.group_size}"
        large = ["large"] if self.large else []
        return ", ".join([f"{self.bits} bits", groups, f"{self.inputs} inputs", self.dtype, *self.options, *large])

    def build(self) -> Any:
        """On the CPU, with weights of 0."""
        import torch

        import warpwave as ww

        g_idx = torch.arange(self.inputs) // (self.inputs if self.group_size == -1 else self.group_size)
        groups = int(g_idx[-1]) + 1
        if groups == 1 and (wrong := {"act-order", "uneven"}.intersection(self.options)):
            raise ValueError(f"a layer with one group cannot be {' or '.join(sorted(wrong))}")
        if "uneven" in self.options:
            g_idx[:2] = 1
        return ww.QuantLinear.from_gptq(
            torch.zeros(-(-self.inputs * self.bits // 32), _OUTPUTS, dtype=torch.int32),
            torch.zeros(groups, _OUTPUTS * self.bits // 32, dtype=torch.int32),
            torch.zeros(groups, _OUTPUTS, dtype=torch.float16),
            g_idx.flip(0) if "act-order" in self.options else g_idx,
            torch.zeros(_OUTPUTS, dtype=getattr(torch, self.dtype)) if "bias" in self.options else None,
            bits=self.bits,
            group_size=self.group_size,
            backend=self.backend,
        )
