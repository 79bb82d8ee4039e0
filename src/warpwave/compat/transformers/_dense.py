"""A 4-D mask that a caller or the model wrote out in full: bool (True = attend) or additive."""

import torch

from warpwave.compat.transformers import _strips
from warpwave.compat.transformers._carrier import Spans

# Older models hide a key by adding -10000, which bfloat16 rounds to -9984. Its weight is then exactly 0.
_HIDDEN = -9984.0


def check(mask: torch.Tensor, batch: int, heads: int, q_len: int, kv_len: int) -> None:
    """Raise unless `mask` fits the scores. What a model makes by editing a mask from our builder never does."""
    fits = mask.ndim == 4 and mask.shape[3] == kv_len
    if not (fits and mask.shape[0] in (1, batch) and mask.shape[1] in (1, heads) and mask.shape[2] in (1, q_len)):
        raise NotImplementedError(
            f"warpwave cannot apply an attention_mask of shape {tuple(mask.shape)}; it takes a 2-D padding mask "
            f"given to the model, or a 4-D one that broadcasts to ({batch}, {heads}, {q_len}, {kv_len})"
        )
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"a 4-D attention_mask must be bool (True = attend) or floating (additive), got {mask.dtype}")


def simplify(mask: torch.Tensor, q_len: int) -> Spans | torch.Tensor:
    """The cheapest form of `mask`: spans, else a bool tensor, else the bias that it is. Waits for the device."""
    if mask.shape[1] != 1 or mask.requires_grad or torch.compiler.is_compiling():
        return mask
    batch, _, rows, kv_len = mask.shape

    def strip(start: int, stop: int) -> torch.Tensor:
        part = mask[:, 0, start:stop]
        return part if mask.dtype == torch.bool else part == 0

    # A key that no query sees is padding, and may interrupt a run.
    valid = mask.new_zeros((batch, kv_len), dtype=torch.bool)
    is_bias = mask.new_zeros((), dtype=torch.bool)
    for start, stop in _strips.bounds(batch, rows, kv_len):
        seen = strip(start, stop)
        valid |= seen.any(1)
        if mask.is_floating_point():
            is_bias |= ~(seen | (mask[:, 0, start:stop] <= _HIDDEN)).all()
    if is_bias:
        return mask
    first, end, gapped = _strips.scan(strip, batch, rows, valid)
    if gapped:
        return mask if mask.dtype == torch.bool else mask == 0
    return Spans(first.expand(-1, q_len), end.expand(-1, q_len), valid, first.new_full((1, 1), kv_len - q_len))


def as_bias(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A bool mask in additive form."""
    return torch.full_like(mask, torch.finfo(dtype).min, dtype=dtype).masked_fill(mask, 0)
