"""The calls that are compared. Each takes one cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import warpwave as ww
from warpwave.bench.decode.cases import Cache


def cached(cache: Cache, **options: Any) -> Tensor:
    q, k, v, lengths, page_table, scale = cache
    return ww.cached_attention(q, k, v, lengths, page_table=page_table, k_scale=scale, v_scale=scale, **options)


def uncached(cache: Cache) -> Tensor:
    return ww.attention(*cache[:3], causal=True)


def peers() -> dict[str, Callable[[Cache], Tensor]]:
    """They serve one query against full, contiguous caches. Their outputs have our order of elements."""
    kernels = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    if torch.version.hip:
        kernels = {"flash": SDPBackend.FLASH_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
    forms = {"gqa": False, "folded": True}
    return {f"{name} {form}": partial(_sdpa, kernels[name], forms[form]) for name in kernels for form in forms}


def _sdpa(kernel: SDPBackend, folded: bool, cache: Cache) -> Tensor:
    """Folded, the heads of a group stand as the queries of their kv head, so that any kernel reads it once."""
    q, k, v = (x.transpose(1, 2) for x in cache[:3])
    with sdpa_kernel(kernel):
        if folded:
            return scaled_dot_product_attention(q[:, :, 0].unflatten(1, (k.shape[1], -1)), k, v)
        return scaled_dot_product_attention(q, k, v, enable_gqa=True)
