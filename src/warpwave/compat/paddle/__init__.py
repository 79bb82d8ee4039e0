"""Paddle's attention functions, with the signatures of release 3.3, on memory shared with torch."""

from warpwave.compat.paddle._flash import (
    flash_attention,
    flash_attn_qkvpacked,
    flash_attn_unpadded,
    flash_attn_varlen_qkvpacked,
)
from warpwave.compat.paddle._sdpa import scaled_dot_product_attention

__all__ = [
    "flash_attention",
    "flash_attn_qkvpacked",
    "flash_attn_unpadded",
    "flash_attn_varlen_qkvpacked",
    "scaled_dot_product_attention",
]
