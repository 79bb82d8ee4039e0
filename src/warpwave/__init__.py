"""Fused attention and 4-bit layers for AMD and NVIDIA. Names load on first use: this imports no torch or Triton."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warpwave import masks, parallel
    from warpwave.attn.api import attention, explain
    from warpwave.attn.cache.api import cached_attention
    from warpwave.attn.inputs import KeySpans, Sequences
    from warpwave.attn.merge import merge
    from warpwave.attn.mods.block_mask import block_mask
    from warpwave.attn.rotary import Rotary
    from warpwave.llm.loader import load
    from warpwave.quant.linear import QuantLinear

__version__ = "0.1.0"
__all__ = [
    "KeySpans",
    "QuantLinear",
    "Rotary",
    "Sequences",
    "attention",
    "block_mask",
    "cached_attention",
    "explain",
    "load",
    "masks",
    "merge",
    "parallel",
]

_HOMES = {
    "KeySpans": "attn.inputs",
    "Sequences": "attn.inputs",
    "attention": "attn.api",
    "explain": "attn.api",
    "cached_attention": "attn.cache.api",
    "merge": "attn.merge",
    "Rotary": "attn.rotary",
    "block_mask": "attn.mods.block_mask",
    "QuantLinear": "quant.linear",
    "load": "llm.loader",
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "masks", "parallel"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
