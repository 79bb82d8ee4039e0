"""Keep the documents of a packed batch apart.

Transformers' own masks do so only when there is neither a cache nor an `attention_mask`, and a bare `model(**batch)`
makes a cache. So the boundaries are found again here, from the keywords that reach each layer.
"""

from typing import NamedTuple

import torch

from warpwave.compat.transformers._carrier import Band, Spans
from warpwave.layers.rows import may_read_values

CHUNKS_REFUSAL = "warpwave cannot pack documents under chunked attention, whose chunks ignore where a document begins"
_PAST_REFUSAL = "warpwave cannot add packed documents (position_ids that restart) to a cache that already holds tokens"


class Packing(NamedTuple):
    """The keywords that can mark documents, named as in Transformers, the most explicit first."""

    cu_seq_lens_q: torch.Tensor | None
    cu_seq_lens_k: torch.Tensor | None
    seq_idx: torch.Tensor | None
    position_ids: torch.Tensor | None

    def is_explicit(self) -> bool:
        return self.cu_seq_lens_q is not None or self.cu_seq_lens_k is not None or self.seq_idx is not None


def bounds(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The first and end index of each token's document, given (rows, length) numbers that never fall along a row."""
    ids = ids.contiguous()
    return torch.searchsorted(ids, ids, out_int32=True), torch.searchsorted(ids, ids, out_int32=True, right=True)


def find(
    packing: Packing, mask: Band | Spans, batch: int, q_len: int, kv_len: int
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The first and end key of each query's document, or None if the host can tell that there is only one."""
    if packing.is_explicit():
        if q_len != kv_len:
            raise NotImplementedError(
                f"warpwave takes cu_seq_lens_q or seq_idx only with as many keys as queries, got {kv_len} and {q_len}; "
                "pass use_cache=False"
            )
        return bounds(_from_keywords(packing, batch, q_len))

    positions = packing.position_ids
    # Positions of any other shape are coordinates in an image or a video.
    if positions is None or q_len == 1 or positions.shape not in ((1, q_len), (batch, q_len)):
        return None
    if q_len == kv_len:
        return bounds(_from_positions(positions, mask.valid if isinstance(mask, Spans) else None))
    return _find_with_cache(positions, mask, kv_len)


def _find_with_cache(
    positions: torch.Tensor, mask: Band | Spans, kv_len: int
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Documents can be told apart only if the cache was empty, and of a static cache only the device knows that."""
    if isinstance(mask, Band):
        if _may_read(positions) and _from_positions(positions, None).any():
            raise NotImplementedError(_PAST_REFUSAL)
        return None

    q_len, real = positions.shape[1], None
    if mask.valid is not None:
        own_key = torch.arange(q_len, device=positions.device) + mask.shift
        real = mask.valid.gather(1, own_key.clamp(0, kv_len - 1).expand(mask.valid.shape[0], -1))
    ids = _from_positions(positions, real)
    was_empty = mask.shift == 0
    if _may_read(ids) and (ids * ~was_empty).any():
        raise NotImplementedError(_PAST_REFUSAL)
    first, end = bounds(ids * was_empty)
    return first, torch.where(end == q_len, kv_len, end)


def _from_positions(positions: torch.Tensor, valid: torch.Tensor | None) -> torch.Tensor:
    """A document begins where a real token returns to its row's lowest position. A jump forward begins nothing."""
    if valid is None:
        restarts = positions == positions.amin(-1, keepdim=True)
        return restarts.cumsum(-1) - restarts[:, :1].long()
    real = valid != 0
    lowest = torch.where(real, positions, positions.amax()).amin(-1, keepdim=True)
    return ((positions == lowest) & real & (real.cumsum(-1) > 1)).cumsum(-1)


def _from_keywords(packing: Packing, batch: int, length: int) -> torch.Tensor:
    offsets, key_offsets, labels, _ = packing
    if offsets is None and key_offsets is None:
        assert labels is not None
        if labels.shape not in ((1, length), (batch, length)):
            raise ValueError(f"seq_idx must have shape ({batch}, {length}), got {tuple(labels.shape)}")
        return (labels.diff(prepend=labels[:, :1]) != 0).cumsum(-1)

    if offsets is None or key_offsets is None or offsets.ndim != 1 or offsets.shape != key_offsets.shape:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must both be given, as 1-D tensors of one length")
    if _may_read(offsets):
        _check_offsets(offsets, key_offsets, batch, length)
    tokens = torch.arange(batch * length, dtype=offsets.dtype, device=offsets.device).view(batch, length)
    return torch.searchsorted(offsets.contiguous(), tokens, right=True)


def _check_offsets(offsets: torch.Tensor, key_offsets: torch.Tensor, batch: int, length: int) -> None:
    if not torch.equal(offsets, key_offsets):
        raise NotImplementedError("warpwave needs cu_seq_lens_k to equal cu_seq_lens_q")
    values = offsets.tolist()
    # The last row may end in padding that belongs to no document.
    if values[:1] != [0] or values != sorted(values) or not (batch - 1) * length < values[-1] <= batch * length:
        raise ValueError(
            f"cu_seq_lens_q must rise from 0 to {batch * length}, the tokens of all rows end to end, got {values}"
        )


def _may_read(tensor: torch.Tensor) -> bool:
    """Values are checked where that costs no wait for a GPU, or on request."""
    return not torch.compiler.is_compiling() and may_read_values(tensor.device)
