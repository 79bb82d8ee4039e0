"""`cached_attention`. It puts the arguments in one form, and stays traceable by `torch.compile`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpwave.attn.api import normalise, positive_scale
from warpwave.attn.cache import execute, ops
from warpwave.attn.cache.problem import MAX_SPLITS, Setting, Tensors
from warpwave.attn.extras import gather, real_number
from warpwave.attn.inputs import KeySpans, require_tensor, whole_number
from warpwave.attn.mods.block_mask import BlockMask
from warpwave.attn.problem import Options
from warpwave.attn.rotary import Rotary, require_rotary
from warpwave.layers.eager import unobserved
from warpwave.layers.operands import FLOATS


def cached_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    splits: int | None = None,
    causal: bool = True,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    alibi: Tensor | None = None,
    rotary: Rotary | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | Callable[..., Any] | BlockMask | KeySpans | None = None,
    score_mod: Callable[..., Any] | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Append `k` and `v` to a cache, and attend its last tokens' queries to it. There are no gradients.

    Args:
        q: (batch, queries, heads, dim).
        k_cache, v_cache: (batch, capacity, kv heads, dim), or with `page_table` (pages, page size, kv heads, dim).
            Their dtype is that of q, or any float8.
        lengths: (batch,) slots in use before this call. It is left as it is, and never read on the host.
        k, v: (batch, new tokens, kv heads, dim), written from slot `lengths` on. Keys are stored turned by `rotary`.
        starts: (batch,) slots of left padding, which `lengths` counts. Positions count from there.
        page_table: (batch, pages). Slot s of request b is row s % page size of page page_table[b, s // page size].
        k_scale, v_scale: for float8, value = stored * scale: a number, or a tensor with one value or one a kv head.
        splits: the most pieces that each request's keys are cut into. By default the GPU's work is evened out.
        deterministic: a request's bits do not depend on the rest of the batch.

    The other arguments are those of `attention`. A mod's `q_idx` is the query's position in its request, and a mask
    tensor or `KeySpans` has a row for each query, or else for each position.

    Returns:
        The output, (batch, queries, heads, dim of v), or (output, lse) with the LSE as (batch, heads, queries).
    """
    for name, value in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache), ("lengths", lengths)):
        require_tensor(name, value)
    for name, given in (("k", k), ("v", v), ("starts", starts), ("page_table", page_table)):
        if given is not None:
            require_tensor(name, given)
    original = q
    q, _, _, options = normalise(q, q, q, "bshd", causal, "bottom_right", window, None, deterministic, backend)
    result_dtype = q.dtype
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(q.device.type):
        dtype = k_cache.dtype if k_cache.dtype in FLOATS else q.dtype  # A cache is too large to convert.
        q, k, v = _cast(original, dtype), _cast(k, dtype), _cast(v, dtype)
    if scale is not None:
        q, scale = positive_scale(q, scale)
    if splits is not None and not 1 <= (splits := whole_number("splits", splits)) <= MAX_SPLITS:
        raise ValueError(f"splits is {splits}; it must be from 1 to {MAX_SPLITS}, or None")
    cos = sin = None
    if rotary is not None:
        require_rotary(rotary)
        cos, sin = rotary.cos, rotary.sin
    (k_scale, k_factor), (v_scale, v_factor) = _scale("k_scale", k_scale), _scale("v_scale", v_scale)
    setting = Setting(k_factor, v_factor, rotary is not None and rotary.interleaved, splits)

    spans: tuple[Tensor | None, ...] = (None, None, None)
    extras: tuple[Tensor, ...] = ()
    variant, shift = options.variant, None
    if isinstance(mask, KeySpans):
        spans, mask = (mask.first, mask.end, mask.valid), None
    if not (mask is score_mod is None) and q.ndim == 4 and lengths.ndim == 1:
        shift = lengths + ((0 if k is None or k.ndim < 2 else k.shape[1]) - q.shape[1])
        if starts is not None and starts.shape == shift.shape and starts.device == shift.device:
            shift = shift - starts
        mask = _by_position(mask, q)
    if not (alibi is softcap is sinks is mask is score_mod is None):
        variant, extras = gather(q.device, 0.0, alibi, softcap, sinks, None, mask, score_mod, shift=shift)
    options = Options(*options[:4], scale, *options[5:-2], False, variant._replace(gradients=()))

    tensors = Tensors(q, k_cache, v_cache, lengths, k, v, starts, page_table, k_scale, v_scale, cos, sin, *spans)
    if unobserved(*tensors, *extras):
        out, lse = execute.run(tensors, setting, options, extras, return_lse)
        if k is not None:
            torch.autograd.graph.increment_version((k_cache, v_cache))  # Autograd does not see what a kernel writes.
    else:
        out, lse = ops.call(tensors, setting, options, extras)
    if starts is not None and (options.right != 0 or (sinks is not None and return_lse)):
        # Queries in the left padding. Under a causal mask they see nothing, and need no more.
        slot = lengths[:, None] + torch.arange(-q.shape[1], 0, device=q.device) + (0 if k is None else k.shape[1])
        padding = slot < starts[:, None]
        out = out.masked_fill(padding[:, :, None, None], 0)
        lse = lse.masked_fill(padding[:, None], -math.inf) if return_lse else lse
    out = out if out.dtype == result_dtype else out.to(result_dtype)
    return (out, lse) if return_lse else out


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if x is not None and x.dtype in FLOATS and dtype in FLOATS else x


def _scale(name: str, given: Any) -> tuple[Tensor | None, float]:
    if given is None or isinstance(given, Tensor):
        return given, 1.0
    factor = real_number(name, given)
    if not 1e-30 < factor < 1e30:
        raise ValueError(f"{name} is {factor}; it must be positive and finite (between 1e-30 and 1e30)")
    return None, factor


def _by_position(mask: Any, q: Tensor) -> Any:
    """A mask tensor with a row for each position becomes a function, since functions are given positions."""
    if not isinstance(mask, Tensor) or not 2 <= mask.ndim <= 4 or mask.shape[-2] == 1 or mask.shape[-2] == q.shape[1]:
        return mask
    table = mask[(None,) * (4 - mask.ndim)]
    by_b, by_h, _, by_key = (size != 1 for size in table.shape)
    if (by_b and table.shape[0] != q.shape[0]) or (by_h and table.shape[1] != q.shape[2]):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; it must broadcast to "
            f"({q.shape[0]}, {q.shape[2]}, queries or positions, keys)"
        )
    if mask.dtype != torch.bool or mask.device != q.device:
        return mask  # Validation will say why not.
    return lambda b, h, i, j: table[b if by_b else 0, h if by_h else 0, i, j if by_key else 0]
