"""From the arguments that vary attention to a `Variant` and its tensors. Stays traceable by `torch.compile`."""

import numbers
from typing import Any

import torch
from torch import Tensor

from warpwave.attn.dropout import new_seed
from warpwave.attn.inputs import KeySpans
from warpwave.attn.mods.block_mask import BlockMask, captured_on
from warpwave.attn.mods.trace import trace_mask, trace_score
from warpwave.attn.variant import Variant

_NO_MOD = (None, (), (), ())


def gather(
    device: torch.device,
    dropout: Any,
    alibi: Any,
    softcap: Any,
    sinks: Any,
    bias: Any,
    mask: Any,
    score_mod: Any,
    max_lengths: tuple[int | None, int | None] = (None, None),
    draw: bool = True,
    shift: Tensor | None = None,
) -> tuple[Variant, tuple[Tensor, ...]]:
    """Without `draw`, torch's generator is left alone and the seed means nothing.

    `shift` has a number for each sequence, which is added to the q_idx that the user's functions get.
    """
    dropout = 0.0 if dropout == 0 else real_number("dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout}; it must be at least 0 and under 1")
    if softcap is not None:
        softcap = real_number("softcap", softcap)
        if not 0 < softcap < 1e30:
            raise ValueError(f"softcap is {softcap}; it must be positive and finite (under 1e30), or None")
    named = []
    for name, value in (("sinks", sinks), ("alibi", alibi), ("bias", bias)):
        if value is not None:
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
            named.append((name, value))

    masking: tuple[Any, ...] = _NO_MOD
    mask_shape: tuple[int, ...] = ()
    if isinstance(mask, Tensor):
        named.append(("mask", mask))
    elif isinstance(mask, BlockMask) and shift is not None:  # Its cells do not line up with these queries.
        masking = mask._mod
    elif isinstance(mask, BlockMask):
        masking, mask_shape = mask._mod, mask.shape
        named.append(("cells", mask._cells))
    elif callable(mask):
        masking = trace_mask(mask, device)
    elif mask is not None and not isinstance(mask, KeySpans):
        hint = "; pass its mask_mod to ww.block_mask" if hasattr(mask, "mask_mod") else ""
        raise TypeError(
            f"mask must be a bool tensor, a function, a ww.block_mask or a ww.KeySpans, not {type(mask).__name__}{hint}"
        )
    scoring: tuple[Any, ...] = _NO_MOD if score_mod is None else trace_score(score_mod, device)
    named += [("score_mod", x) for x in captured_on(device, scoring[3])]
    named += [("mask_fn", x.detach() if x.requires_grad else x) for x in captured_on(device, masking[3])]
    if shift is not None and not (masking[0] is scoring[0] is None):
        named.append(("shift", shift))
    if dropout:
        named.append(("seed", new_seed(device) if draw else torch.empty(2, dtype=torch.int32, device=device)))

    for name, x in named:
        if x.layout != torch.strided:
            raise ValueError(f"{name} has layout {x.layout}; it must be dense")
    tensors = tuple([x for _, x in named])
    gradients = tuple([slot for slot, x in enumerate(tensors) if x.requires_grad]) if torch.is_grad_enabled() else ()
    names = " ".join([name for name, _ in named])
    promised = () if mask is None else tuple([0 if length is None else length for length in max_lengths])
    mods = (scoring[0], scoring[1], scoring[2], masking[0], masking[1], masking[2])
    return Variant(names, dropout, softcap, *mods, mask_shape, promised, gradients), tensors


def real_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)
