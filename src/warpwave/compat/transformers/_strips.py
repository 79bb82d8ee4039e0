"""Turn a mask that has no closed form into spans, by reading it a strip of rows at a time.

This takes quadratic time and waits for the device, but holds only one strip.
"""

from collections.abc import Callable

import torch

_MAX_ROWS = 128
_MAX_ELEMENTS = 1 << 24


def scan(
    strip: Callable[[int, int], torch.Tensor], batch: int, q_len: int, valid: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """Each query's first and end key, (batch, q_len), and whether any skips a key that is `valid` (batch or 1, kv_len).

    `strip(start, stop)` gives those rows of the mask as bool (batch, rows, kv_len).
    """
    kv_len = valid.shape[1]
    keys = torch.arange(kv_len, dtype=torch.int32, device=valid.device)
    firsts, ends, counts = [], [], []
    for start, stop in bounds(batch, q_len, kv_len):
        seen = strip(start, stop) & valid[:, None]
        ends.append(torch.where(seen, keys + 1, 0).amax(-1))
        firsts.append(torch.where(seen, keys, kv_len).amin(-1).minimum(ends[-1]))
        counts.append(seen.sum(-1, dtype=torch.int32))
    first, end = torch.cat(firsts, dim=1), torch.cat(ends, dim=1)

    valid_before = torch.nn.functional.pad(valid.cumsum(-1), (1, 0)).expand(batch, -1)
    gapped = valid_before.gather(1, end.long()) - valid_before.gather(1, first.long()) != torch.cat(counts, dim=1)
    return first, end, bool(gapped.any())


def bounds(batch: int, q_len: int, kv_len: int) -> list[tuple[int, int]]:
    """The first and end row of each strip."""
    rows = max(1, min(_MAX_ROWS, _MAX_ELEMENTS // max(1, batch * kv_len)))
    return [(start, min(start + rows, q_len)) for start in range(0, q_len, rows)]
