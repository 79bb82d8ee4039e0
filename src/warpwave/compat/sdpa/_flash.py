"""The kernels behind PyTorch's hook for flash attention. They take (batch, length, heads, dim) or packed tokens.

PyTorch differentiates these ops itself, and may run one pass here and the other on its own kernel, if the switch moves
in between. So a call with dropout is left to it: its mask would not be ours.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import ops
from warpwave.attn.api import attention, indices_of, normalise
from warpwave.attn.problem import NO_INDICES
from warpwave.compat.sdpa._overrides import Overrides, warn_of_pytorch
from warpwave.compat.sdpa._varlen import AuxRequest, sequences_of, varlen_attn, window_of
from warpwave.layers.autocast import without_autocast


def register(key: str = "CUDA") -> Overrides:
    """Take over both ops for a dispatch key."""
    overrides, aten = Overrides(), torch.ops.aten
    for op, ours, dropout in (
        (aten._flash_attention_forward.default, forward, 7),
        (aten._flash_attention_backward.default, backward, 10),
    ):
        if op.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key)):  # A build for the CPU has none.
            kernel = functools.partial(_choose, ours, torch.library.get_kernel(op, key), dropout)
            overrides.add(op, kernel, key, with_keyset=True)
    return overrides


def _choose(ours: Callable[..., Any], theirs: Any, dropout: int, keys: Any, *args: Any, **options: Any) -> Any:
    """`dropout` is the place of the rate among the arguments."""
    if args[dropout] == 0:
        with torch.no_grad(), without_autocast(args[0].device):
            return ours(*args, **options)
    warn_of_pytorch("a direct call of its flash kernel with dropout")
    return theirs.call_boxed(keys, *args, **options)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    """Here `is_causal` joins the last query and key."""
    assert dropout_p == 0
    if return_debug_mask or alibi_slopes is not None:
        raise NotImplementedError("warpwave's flash kernel for PyTorch takes no return_debug_mask or alibi_slopes")
    window = (window_size_left, 0 if is_causal else window_size_right)
    if cum_seq_q is not None:
        out, lse = varlen_attn(
            *(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k),
            return_aux=AuxRequest(lse=True),
            scale=scale,
            window_size=window,
            enable_gqa=True,
            seqused_k=seqused_k,
            block_table=block_table,
            num_splits=num_splits,
        )
    elif seqused_k is block_table is None and not num_splits:
        out, lse = attention(query, key, value, window=window_of(*window), scale=scale, return_lse=True)
    else:
        raise NotImplementedError("seqused_k, block_table and num_splits need cum_seq_q")
    # Compiled code checks even the results that only dropout uses against the op's fake kernel.
    shape, dtype = ((), torch.int64) if torch.version.hip else ((2,), torch.uint64)
    unused = (query.new_empty(shape, dtype=dtype), query.new_empty((), dtype=dtype), query.new_empty(0))
    return _laid_out_like(query, out), lse.contiguous(), *unused


def backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    assert dropout_p == 0
    layout, indices = "bshd", NO_INDICES
    if cum_seq_q is not None:
        layout, indices = "thd", indices_of(*sequences_of(cum_seq_q, cum_seq_k, max_q, max_k, None), None)
    window = window_of(window_size_left, window_size_right)
    q, k, v, options = normalise(query, key, value, layout, is_causal, "bottom_right", window, scale, False, None)
    dq, dk, dv = ops.backward(q, k, v, out, logsumexp, grad_out, None, *ops.pack(indices, (), options))
    if scale is not None and options.scale and scale != options.scale:  # A scale that is not positive went into q.
        dq = dq * (scale / options.scale)
    return _laid_out_like(query, dq), _laid_out_like(key, dk), _laid_out_like(value, dv)


def _laid_out_like(model: Tensor, x: Tensor) -> Tensor:
    """The ops promise the strides of `empty_like`."""
    if model.is_contiguous() or model.shape != x.shape:
        return x
    result = torch.empty_like(model)
    return x if result.stride() == x.stride() else result.copy_(x)
