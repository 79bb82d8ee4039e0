"""`flex_attention`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from warpwave.attn.api import attention
from warpwave.attn.forms import following
from warpwave.compat.flex._translation import translated

# These allow a kernel a short cut, and demand nothing of it.
_PERMISSIONS = ("PRESCALE_QK", "ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS")


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """As compiled `torch.nn.attention.flex_attention.flex_attention`, on (batch, heads, length, dim).

    Returns the output, or (output, lse) for `return_lse`, or (output, AuxOutput) for `return_aux`.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.is_nested or x.ndim != 4:
            raise NotImplementedError(f"{name} must be a plain tensor of (batch, heads, length, dim)")
    (batch, heads, q_len, _), (kv_batch, kv_heads, kv_len, _) = query.shape, key.shape
    if heads != kv_heads and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key {kv_heads}, which needs enable_gqa=True")
    if kv_batch == 1 and batch != 1:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    if kernel_options:
        _check_kernel_options(kernel_options)
    if return_aux is not None:
        if return_lse:
            raise ValueError("return_lse and return_aux are both given; use return_aux=AuxRequest(lse=True) alone")
        if return_aux.max_scores:
            raise NotImplementedError("return_aux asks for max_scores, which the kernels do not keep")
        return_lse = return_aux.lse
    mask = None if block_mask is None else translated(block_mask, (batch, heads, q_len, kv_len))

    results = attention(
        query, key, value, layout=following(query), scale=scale, mask=mask, score_mod=score_mod, return_lse=return_lse
    )
    if return_aux is None:
        return results
    out, lse = results if return_lse else (results, None)
    return out, AuxOutput(lse=lse)


def _check_kernel_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in _PERMISSIONS and (name, value) not in (("BACKEND", "AUTO"), ("FORCE_USE_FLEX_ATTENTION", False)):
            raise NotImplementedError(
                f"kernel_options has {name}={value!r}, a setting of PyTorch's kernels; leave it out. "
                "warpwave picks its own kernel and tiles"
            )
