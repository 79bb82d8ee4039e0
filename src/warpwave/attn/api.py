"""The public attention functions. They put the arguments in one form, and stay traceable by `torch.compile`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import execute
from warpwave.attn.autograd import attend
from warpwave.attn.extras import gather
from warpwave.attn.forms import FORMS
from warpwave.attn.inputs import KeySpans, Sequences, whole_number
from warpwave.attn.mods.block_mask import BlockMask
from warpwave.attn.plan import Plan
from warpwave.attn.problem import LAYOUTS, MAX_ROWS, NO_INDICES, Indices, Options
from warpwave.attn.rotary import Rotary, check_rotary, rotate
from warpwave.layers.autocast import followed


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bshd",
    causal: bool = False,
    align: str = "bottom_right",
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    seqs: Sequences | None = None,
    kv_seqs: Sequences | None = None,
    dropout: float = 0.0,
    alibi: Tensor | None = None,
    rotary: Rotary | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | Callable[..., Any] | BlockMask | KeySpans | None = None,
    score_mod: Callable[..., Any] | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """softmax(scale * q @ k.T) @ v over the keys that each query sees, in memory linear in length.

    Args:
        q, k, v: float16, bfloat16 or float32, with any strides. The heads of q are a multiple of those of k and v.
        layout: "bshd", "bhsd", "sbhd", or "thd" for packed tokens.
        causal: a query sees keys up to the diagonal.
        align: the diagonal joins the last query and key ("bottom_right") or the first ("top_left").
        window: (left, right) keys seen beside the diagonal; None on a side is unbounded.
        scale: by default 1 / sqrt(head dim of q).
        seqs: where the sequences of queries lie, and those of the keys unless `kv_seqs` is given.
        dropout: the share of weights dropped. Draws on torch's generator for the device.
        alibi: slopes, (H,) or (B, H): adds -slope * |distance from the diagonal|.
        rotary: a `Rotary`, which turns q and k first.
        softcap: c, for score -> c * tanh(score / c).
        sinks: (H,) logits that join the softmax and carry no value.
        bias: added to the scores; broadcasts to (B, H, Lq, Lk). Its dtype's lowest value hides a key.
        mask: a bool tensor like `bias` (True attends), f(b, h, q_idx, kv_idx), a `block_mask` or a `KeySpans`.
        score_mod: f(score, b, h, q_idx, kv_idx), applied after softcap, ALiBi and bias, and before the masks.
        deterministic: gradients repeat bit for bit. Also follows `torch.use_deterministic_algorithms`.
        return_lse: also return each query's log-sum-exp: float32, natural log, (B, H, Lq) or for "thd" (H, T).
        backend: "hopper", "portable" or "reference"; run there or raise. By default the fastest that serves.

    Returns:
        The output, contiguous in q's layout, or (output, lse). Both are differentiable, also by sinks, bias, ALiBi's
        slopes and what `score_mod` captures. Padding, and a query that sees no key, give output 0, LSE -inf (for the
        latter its sink, if any) and zero gradients.
    """
    q, k, v, options = normalise(q, k, v, layout, causal, align, window, scale, deterministic, backend)
    plain = alibi is softcap is sinks is bias is score_mod is None and dropout == 0
    if plain and seqs is kv_seqs is mask is rotary is None:
        return attend(q, k, v, NO_INDICES, (), options, (None, None), return_lse)
    indices = indices_of(seqs, kv_seqs, mask)
    keys = seqs if kv_seqs is None else kv_seqs
    max_lengths = (None if seqs is None else seqs.max_length, None if keys is None else keys.max_length)
    if rotary is not None:
        q, k = rotate(q, k, rotary, indices, options)
    extras: tuple[Tensor, ...] = ()
    if not plain or not (mask is None or isinstance(mask, KeySpans)):
        variant, extras = gather(q.device, dropout, alibi, softcap, sinks, bias, mask, score_mod, max_lengths)
        options = Options(*options[:-1], variant)
    return attend(q, k, v, indices, extras, options, max_lengths, return_lse)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Plan:
    """The plan that `attention` would follow for these arguments. Runs nothing.

    `.backend` names the backend. Printed, the plan shows its tiles and why each faster backend declined.
    """
    bound = _SIGNATURE.bind(q, k, v, **options)
    bound.apply_defaults()
    given = bound.arguments
    plain = (given[name] for name in ("layout", "causal", "align", "window", "scale", "deterministic", "backend"))
    q, k, v, normal = normalise(q, k, v, *plain)
    dropout, alibi, softcap, sinks, bias, mask, score_mod = (
        given[name] for name in ("dropout", "alibi", "softcap", "sinks", "bias", "mask", "score_mod")
    )
    variant, extras = gather(q.device, dropout, alibi, softcap, sinks, bias, mask, score_mod, draw=False)
    indices = indices_of(given["seqs"], given["kv_seqs"], mask)
    problem = execute.describe(q, k, v, indices, normal._replace(variant=variant), extras)
    if given["rotary"] is not None:
        check_rotary(given["rotary"], problem, q.device)
    return execute.plan_for(problem, q.device)


_LAYOUTS = (*LAYOUTS, *FORMS)
_SIGNATURE = inspect.signature(attention)


def normalise(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str,
    causal: bool,
    align: str,
    window: Any,
    scale: float | None,
    deterministic: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor, Options]:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(f"q, k and v must be tensors, not {', '.join(type(x).__name__ for x in (q, k, v))}")
    if layout not in _LAYOUTS:
        raise ValueError(f"layout is {layout!r}; it must be one of {', '.join(LAYOUTS)}")
    if align != "bottom_right" and align != "top_left":
        raise ValueError(f"align is {align!r}; it must be 'bottom_right' or 'top_left'")
    if torch._C._is_any_autocast_enabled():
        q, k, v = followed(q), followed(k), followed(v)
    left, right = (None, None) if window is None else _window(window)
    if scale is not None:
        q, scale = positive_scale(q, scale)
    right = 0 if causal else right
    deterministic = bool(deterministic) or torch.are_deterministic_algorithms_enabled()
    inference = not ((q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled())
    return (
        q,
        k,
        v,
        Options(layout, left, right, align == "bottom_right", scale, deterministic, backend, 0, 0, inference),
    )


def positive_scale(q: Tensor, scale: Any) -> tuple[Tensor, float]:
    if isinstance(scale, (Tensor, str)):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}; to learn one, multiply q by it")
    scale = float(scale)
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale is {scale}; it must be finite")
    # The kernels scale a row's maximum, and masked scores of -inf, so their scale is positive in float32.
    if abs(scale) < 1e-30:
        q, scale = q * scale, 1.0
    elif scale < 0:
        q, scale = -q, -scale
    return q, scale


def _window(window: Any) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"window is {window!r}; it must be (left, right), such as (127, 0) for the last 128 keys")
    return _bound(window[0]), _bound(window[1])


def _bound(side: Any) -> int | None:
    if side is None:
        return None
    side = whole_number("each bound of window", side)
    if side < 0:
        raise ValueError(f"window has a bound of {side}; it cannot be negative, and None means unbounded")
    return side if side < 2 * MAX_ROWS else None


def indices_of(seqs: Sequences | None, kv_seqs: Sequences | None, mask: Any) -> Indices:
    if seqs is None and kv_seqs is None and not isinstance(mask, KeySpans):
        return NO_INDICES
    spans = (mask.first, mask.end, mask.valid) if isinstance(mask, KeySpans) else (None, None, None)
    queries = _tensors_of("seqs", seqs)
    return Indices(*queries, *(queries if kv_seqs is None else _tensors_of("kv_seqs", kv_seqs)), *spans)


def _tensors_of(name: str, seqs: Sequences | None) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    if seqs is None:
        return None, None, None
    if not isinstance(seqs, Sequences):
        raise TypeError(f"{name} must be a ww.Sequences, not {type(seqs).__name__}")
    return seqs.cu_seqlens, seqs.lengths, seqs.starts
