"""The attention function: Transformers calls it once a layer."""

from typing import Any

import torch

import warpwave as ww
from warpwave.compat.transformers import _keywords, _options, _watch
from warpwave.compat.transformers._carrier import Band
from warpwave.compat.transformers._documents import CHUNKS_REFUSAL, Packing


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    deterministic: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """Attend (batch, heads, length, dim) inputs; the output is (batch, length, heads, dim), with no weights.

    As in eager attention, a mask is the whole truth: `is_causal` and `sliding_window` count only without one.
    `s_aux` holds each head's sink. Keywords that are not named here are accounted for in `_keywords`.
    """
    _keywords.check(module, keywords)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    packing = _packing(module, keywords)
    if attention_mask is None:
        masking = _options.for_mask(_implied_band(module, is_causal, sliding_window), packing, q, k.shape[1])
    elif isinstance(attention_mask, torch.Tensor):
        masking = _options.for_tensor(attention_mask, packing, q, k.shape[1])
    else:
        raise NotImplementedError(f"warpwave cannot apply an attention_mask of type {type(attention_mask).__name__}")

    options: dict[str, Any] = {"layout": "bshd", "scale": scaling, "deterministic": bool(deterministic), **masking}
    if dropout and module.training:  # Some models pass their rate in eval mode too, where eager attention ignores it.
        options["dropout"] = dropout
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    out = ww.attention(q, k, v, **options)
    _watch.record(q, k, v, options)
    return out, None


def _implied_band(module: torch.nn.Module, is_causal: bool | None, sliding_window: int | None) -> Band:
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    reach = None if sliding_window is None else sliding_window - 1  # The window counts the query itself.
    return Band(reach, 0 if is_causal else reach)


def _packing(module: torch.nn.Module, keywords: dict[str, Any]) -> Packing:
    packing = Packing(*[keywords.get(name) for name in Packing._fields])
    if _is_cross_attention(module):
        if packing.is_explicit():
            raise NotImplementedError("warpwave cannot apply cu_seq_lens_q or seq_idx to cross-attention")
        return packing._replace(position_ids=None)  # They number the queries, and say nothing of these keys.
    if packing.is_explicit() and getattr(getattr(module, "config", None), "attention_chunk_size", None):
        raise NotImplementedError(CHUNKS_REFUSAL)
    return packing


def _is_cross_attention(module: torch.nn.Module) -> bool:
    """Models have three ways to say so: GPT-2's, BERT's and BART's."""
    # Not getattr, which costs a raised exception for each name that a Module lacks.
    flags = module.__dict__
    return bool(
        flags.get("is_cross_attention")
        or "CrossAttention" in type(module).__name__
        or (flags.get("is_decoder") and not flags.get("is_causal", True))
    )
