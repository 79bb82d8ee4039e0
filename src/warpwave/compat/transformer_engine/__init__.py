"""Transformer Engine's `DotProductAttention`, with the signatures of its PyTorch API at release 2.21."""

from warpwave.compat.transformer_engine._module import DotProductAttention

__all__ = ["DotProductAttention"]
