"""`S_dmask`: every attention weight, signed by whether dropout kept it. A testing aid, in plain PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from warpwave.attn.api import indices_of, normalise
from warpwave.attn.autograd import attend
from warpwave.attn.chance import Rate
from warpwave.attn.dropout import kept
from warpwave.attn.extras import gather
from warpwave.attn.inputs import Sequences
from warpwave.attn.problem import Options
from warpwave.compat._tokens import rows_from
from warpwave.compat.flash_attn._arguments import Keywords
from warpwave.layers.autocast import without_autocast

_ROUNDING = 128  # of the last two axes
_SCORES_AT_ONCE = 2**25


def with_weights(
    q: Tensor, k: Tensor, v: Tensor, longest: tuple[Any, Any], keywords: Keywords
) -> tuple[Tensor, Tensor, Tensor]:
    """(out, lse, S_dmask) of `ww.attention(q, k, v, **keywords)`, whose steps are taken here to learn the seed."""
    seqs, kv_seqs, alibi = keywords.get("seqs"), keywords.get("kv_seqs"), keywords["alibi"]
    band = (keywords["causal"], "bottom_right", keywords["window"])
    layout = keywords.get("layout", "bshd")
    q, k, v, options = normalise(q, k, v, layout, *band, keywords["scale"], keywords["deterministic"], None)
    variant, extras = gather(
        q.device, keywords["dropout"], alibi, keywords["softcap"], keywords["sinks"], None, None, None
    )
    options = Options(*options[:-1], variant)
    promised = (None, None) if seqs is None or kv_seqs is None else (seqs.max_length, kv_seqs.max_length)
    out, lse = attend(q, k, v, indices_of(seqs, kv_seqs, None), extras, options, promised, True)
    with torch.no_grad(), without_autocast(q.device):
        queries, keys = _by_sequence(q, seqs, int(longest[0])), _by_sequence(k, kv_seqs, int(longest[1]))
        return out, lse, _signed_weights(*queries, *keys, alibi, extras[-1], options)


def _by_sequence(x: Tensor, seqs: Sequences | None, longest: int) -> tuple[Tensor, Tensor]:
    """x as (sequences, longest, heads, dim), and the lengths."""
    if seqs is None:
        return x, torch.full((len(x),), longest, device=x.device)
    indices = indices_of(seqs, None, None)
    lengths = indices.q_lengths if indices.q_cu_seqlens is None else indices.q_cu_seqlens.diff()
    return rows_from(x, indices.q_cu_seqlens[:-1] if seqs.starts is None else seqs.starts, longest), lengths


def _signed_weights(
    q: Tensor, q_lengths: Tensor, k: Tensor, kv_lengths: Tensor, alibi: Tensor | None, seed: Tensor, options: Options
) -> Tensor:
    """exp(score - the row's maximum), negative where dropped and 0 where hidden."""
    (batch, q_len, heads, dim), kv_len = q.shape, k.shape[1]
    weights = q.new_zeros(batch, heads, *(-(-size // _ROUNDING) * _ROUNDING for size in (q_len, kv_len)))
    if weights.numel() == 0:
        return weights
    h, q_idx, kv_idx = (
        torch.arange(size, device=q.device).view(shape)
        for size, shape in ((heads, (1, -1, 1, 1)), (q_len, (1, 1, -1, 1)), (kv_len, (1, 1, 1, -1)))
    )
    scale, softcap = dim**-0.5 if options.scale is None else options.scale, options.variant.softcap
    least = 2.0**-24  # The least in float16. A weight that rounded to 0 would lose its sign.
    step = max(_SCORES_AT_ONCE // (heads * q_len * kv_len), 1)
    for first in range(0, batch, step):
        part = slice(first, first + step)
        b = torch.arange(batch, device=q.device)[part].view(-1, 1, 1, 1)
        behind = q_idx + (kv_lengths - q_lengths)[b] - kv_idx
        hidden = (q_idx >= q_lengths[b]) | (kv_idx >= kv_lengths[b])
        if options.left is not None:
            hidden |= behind > options.left
        if options.right is not None:
            hidden |= behind < -options.right
        keys = k[part].float().repeat_interleave(heads // k.shape[2], dim=2)
        s = torch.einsum("bqhd,bkhd->bhqk", q[part].float() * scale, keys)
        if softcap is not None:
            s = softcap * torch.tanh(s / softcap)
        if alibi is not None:
            s -= alibi.float().expand(batch, heads)[b, h] * behind.abs()
        s.masked_fill_(hidden, -math.inf)
        p = s.sub_(s.amax(-1, keepdim=True)).exp_().clamp_(min=least)
        stays = kept(seed, Rate.of(options.variant.dropout), b, h, q_idx, kv_idx, kv_len)
        weights[part, :, :q_len, :kv_len] = torch.where(stays, p, -p).masked_fill_(hidden, 0)
    return weights
