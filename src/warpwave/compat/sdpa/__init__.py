"""PyTorch's `scaled_dot_product_attention` and `varlen_attn`, and a switch that routes a whole program's calls here."""

from warpwave.compat.sdpa._dense import scaled_dot_product_attention
from warpwave.compat.sdpa._switch import enable
from warpwave.compat.sdpa._varlen import AuxRequest, varlen_attn

__all__ = ["AuxRequest", "enable", "scaled_dot_product_attention", "varlen_attn"]
