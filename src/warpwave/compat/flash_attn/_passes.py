"""The two passes of `flash_attn_func`, unseen by autograd. Without them Diffusers turns the library down."""

import torch
from torch import Tensor

from warpwave.attn import ops
from warpwave.attn.api import normalise
from warpwave.attn.autograd import attend
from warpwave.attn.extras import gather
from warpwave.attn.problem import NO_INDICES, Options
from warpwave.compat.flash_attn._arguments import Keywords, scoring
from warpwave.compat.flash_attn._lse import batched_lse
from warpwave.layers.autocast import without_autocast


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(out, lse, an empty S_dmask, the rng_state for `backward`)."""
    if return_softmax:
        raise NotImplementedError("return_softmax is not supported here; use flash_attn_func(return_attn_probs=True)")
    keywords = scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    with torch.no_grad(), without_autocast(q.device):
        options, extras = _settings(q, k, v, keywords, dropout_p, False, draw=True)
        out, lse = attend(q, k, v, NO_INDICES, extras, options, (None, None), True)
        rng_state = extras[-1].long() if dropout_p else q.new_empty(2, dtype=torch.int64)
        return out, batched_lse(lse, keywords, k.shape[1], k.shape[1]), out.new_empty(0), rng_state


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    """Fill dq, dk and dv. Given the output and LSE of whole rows of keys, they are the gradients of one piece."""
    keywords = scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    with torch.no_grad(), without_autocast(q.device):
        options, extras = _settings(q, k, v, keywords, dropout_p, deterministic, draw=False)
        if dropout_p:
            if rng_state is None:
                raise ValueError("dropout_p needs the rng_state that the forward returned")
            extras = (*extras[:-1], rng_state.int())
        added = batched_lse(torch.zeros_like(softmax_lse), keywords, k.shape[1], k.shape[1])
        lse = (softmax_lse - added).masked_fill_(softmax_lse.isposinf(), -torch.inf)
        grads = ops.backward(q, k, v, out, lse, dout, None, *ops.pack(NO_INDICES, extras, options))
        for given, grad in zip((dq, dk, dv), grads, strict=True):
            if given is not None:
                given.copy_(grad)


def _settings(
    q: Tensor, k: Tensor, v: Tensor, keywords: Keywords, dropout: float, deterministic: bool, draw: bool
) -> tuple[Options, tuple[Tensor, ...]]:
    band = (keywords["causal"], "bottom_right", keywords["window"])
    scaled, _, _, options = normalise(q, k, v, "bshd", *band, keywords["scale"], deterministic, None)
    if scaled is not q:
        raise NotImplementedError(f"softmax_scale is {keywords['scale']}; outside flash_attn_func it must be positive")
    alibi, softcap = keywords["alibi"], keywords["softcap"]
    variant, extras = gather(q.device, dropout, alibi, softcap, None, None, None, None, draw=draw)
    return Options(*options[:-1], variant), extras
