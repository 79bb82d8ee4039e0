"""Turn a mask that has no closed form into spans, by reading it a strip of rows at a time.

This takes quadratic time and waits for the device, but holds only one strip.
"""

from collections.abc import Callable

import torch

from warpwave.compat.transformers._carrier import Spans

_MAX_ROWS = 128
_MAX_ELEMENTS = 1 << 24
# Older models hide a key by adding -10000, which bfloat16 rounds to -9984. Its weight is then exactly 0.
_HIDDEN = -9984.0


def scan(
    strip: Callable[[int, int], torch.Tensor], batch: int, q_len: int, valid: torch.Tensor, what: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query's first and end key, (batch, q_len). Raises if they skip a key that is `valid` (batch or 1, kv_len).

    `strip(start, stop)` gives those rows of the mask as bool (batch, rows, kv_len).
    """
    kv_len = valid.shape[1]
    keys = torch.arange(kv_len, dtype=torch.int32, device=valid.device)
    firsts, ends, counts = [], [], []
    for start, stop in _strips(batch, q_len, kv_len):
        seen = strip(start, stop) & valid[:, None]
        ends.append(torch.where(seen, keys + 1, 0).amax(-1))
        firsts.append(torch.where(seen, keys, kv_len).amin(-1).minimum(ends[-1]))
        counts.append(seen.sum(-1, dtype=torch.int32))
    first, end = torch.cat(firsts, dim=1), torch.cat(ends, dim=1)

    valid_before = torch.nn.functional.pad(valid.cumsum(-1), (1, 0)).expand(batch, -1)
    gapped = valid_before.gather(1, end.long()) - valid_before.gather(1, first.long()) != torch.cat(counts, dim=1)
    if gapped.any():
        row, query = gapped.nonzero()[0].tolist()
        raise NotImplementedError(
            f"warpwave needs each query to see one unbroken run of keys, but {what} leaves a gap for query {query} "
            f"of batch row {row}"
        )
    return first, end


def from_dense(mask: torch.Tensor, q_len: int, kv_len: int) -> Spans:
    """The spans of a caller's own (batch or 1, 1, q_len or 1, kv_len) mask: bool (True = attend) or additive."""
    _check_form(mask, q_len, kv_len)
    batch, _, rows, _ = mask.shape

    def strip(start: int, stop: int) -> torch.Tensor:
        part = mask[:, 0, start:stop]
        return part if mask.dtype == torch.bool else part == 0

    # A key that no query sees is padding, and may interrupt a run.
    valid = mask.new_zeros((batch, kv_len), dtype=torch.bool)
    is_bias = mask.new_zeros((), dtype=torch.bool)
    for start, stop in _strips(batch, rows, kv_len):
        seen = strip(start, stop)
        valid |= seen.any(1)
        if mask.is_floating_point():
            is_bias |= ~(seen | (mask[:, 0, start:stop] <= _HIDDEN)).all()
    if is_bias:
        raise NotImplementedError(
            "warpwave cannot add a bias yet, and this 4-D attention_mask holds values that neither keep a key (0) "
            "nor hide it (-10000 or less)"
        )
    first, end = scan(strip, batch, rows, valid, "this 4-D attention_mask")
    return Spans(first.expand(-1, q_len), end.expand(-1, q_len), valid, first.new_full((1, 1), kv_len - q_len))


def _check_form(mask: torch.Tensor, q_len: int, kv_len: int) -> None:
    if mask.ndim != 4 or mask.shape[1] != 1 or mask.shape[2] not in (1, q_len) or mask.shape[3] != kv_len:
        raise NotImplementedError(
            f"warpwave cannot apply an attention_mask of shape {tuple(mask.shape)}; it takes a 2-D padding mask "
            f"given to the model, or one mask for all heads, (batch, 1, {q_len}, {kv_len})"
        )
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"a 4-D attention_mask must be bool (True = attend) or floating (additive), got {mask.dtype}")
    if mask.requires_grad:
        raise NotImplementedError("warpwave cannot give a gradient to attention_mask, which requires one")


def _strips(batch: int, q_len: int, kv_len: int) -> list[tuple[int, int]]:
    rows = max(1, min(_MAX_ROWS, _MAX_ELEMENTS // max(1, batch * kv_len)))
    return [(start, min(start + rows, q_len)) for start in range(0, q_len, rows)]
