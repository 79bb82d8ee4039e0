"""`jax.nn.dot_product_attention` on warpwave's kernels. Only Triton's interpreter brings in torch."""

from warpwave.compat.jax._api import dot_product_attention

__all__ = ["dot_product_attention"]
