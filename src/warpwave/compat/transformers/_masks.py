"""The mask builder: Transformers calls it once a forward for each kind of layer."""

from collections.abc import Callable
from typing import Any, cast

import torch
from transformers.masking_utils import causal_mask_function, sdpa_mask

from warpwave.compat.transformers import _documents, _keywords, _search, _strips, _tiles
from warpwave.compat.transformers._carrier import Band, Spans, pack
from warpwave.compat.transformers._patterns import Pattern, is_intersection, recognise


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> torch.Tensor:
    """Describe which keys each query sees, without writing out the mask.

    `mask_function(b, h, q, kv)` and the padding in `attention_mask` say it all, so `hints` go unread. Both index the
    whole sequence, in which the first query is token `q_offset` (a tensor under a static cache) and the first key is
    token `kv_offset`.
    """
    _keywords.check_outputs()
    pattern = recognise(mask_function)
    if use_vmap and pattern is not None and pattern.documents:
        pattern = None  # The model made part of this function, so its document numbers may be in any order (ESMC).
    shift = q_offset - kv_offset
    if pattern is not None and attention_mask is None and _is_band(pattern, shift, q_length, kv_length):
        return pack(pattern.band(), device)

    own_key = torch.arange(q_length, device=device)[None] + shift
    valid = None if attention_mask is None else _valid_keys(attention_mask, kv_offset, kv_length)
    if pattern is not None:
        first, end = _closed_form(pattern, own_key, kv_offset, kv_length)
    elif torch.compiler.is_compiling() and not use_vmap and is_intersection(mask_function):
        # Without `use_vmap` every part is one of Transformers' own, and each allows a run about the query's key.
        first, end = _search.around_own_key(mask_function, batch_size, own_key, kv_offset, kv_length)
    else:

        def strip(start: int, stop: int) -> torch.Tensor:
            rows = sdpa_mask(
                batch_size=batch_size,
                q_length=stop - start,
                kv_length=kv_length,
                q_offset=cast(int, q_offset + start),  # Its annotation leaves out the tensor of a static cache.
                kv_offset=kv_offset,
                mask_function=mask_function,
                allow_is_causal_skip=False,
                use_vmap=use_vmap,
                device=device,
            )
            assert rows is not None  # It may not skip the mask.
            return rows[:, 0]

        keys = own_key.new_ones((1, kv_length), dtype=torch.bool) if valid is None else valid
        first, end, gapped = _strips.scan(strip, batch_size, q_length, keys)
        if gapped:
            tiles = _tiles.compress(lambda start, stop: strip(start, stop) & keys[:, None], q_length)
            return pack(Spans(first, end, keys, own_key[:, :1], tiles), device)
    if valid is not None:
        first, end = _trim_padding(first, end, valid)
    return pack(Spans(first, end, valid, own_key[:, :1]), device)


def _is_band(pattern: Pattern, shift: int | torch.Tensor, q_len: int, kv_len: int) -> bool:
    if pattern.chunks or pattern.documents or not pattern.band().is_usual():
        return False
    if pattern.band() == Band(None, None):
        return True
    # A static cache has unused slots after the last query, which takes the diagonal away from the corner.
    return not isinstance(shift, torch.Tensor) and shift == kv_len - q_len


def _valid_keys(padding_mask: torch.Tensor, kv_offset: int, kv_len: int) -> torch.Tensor:
    if padding_mask.ndim != 2:
        raise ValueError(f"attention_mask must be (batch, length) or 4-D, got shape {tuple(padding_mask.shape)}")
    valid = padding_mask[:, kv_offset : kv_offset + kv_len].bool()
    unused_slots = kv_len - valid.shape[1]
    return torch.nn.functional.pad(valid, (0, unused_slots)) if unused_slots else valid


def _closed_form(
    pattern: Pattern, own_key: torch.Tensor, kv_offset: int, kv_len: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if pattern.chunks and pattern.documents:
        raise NotImplementedError(_documents.CHUNKS_REFUSAL)
    left, right = pattern.band()
    first = torch.zeros_like(own_key) if left is None else own_key - left
    end = torch.full_like(own_key, kv_len) if right is None else own_key + (right + 1)
    for size, origin in pattern.chunks:
        chunk_start = own_key - (own_key + kv_offset - origin[:, None]) % size
        first, end = first.maximum(chunk_start), end.minimum(chunk_start + size)
    for ids in pattern.documents:  # Transformers finds these only with no cache: queries and keys are the same tokens.
        document_first, document_end = _documents.bounds(ids)
        first, end = first.maximum(document_first), end.minimum(document_end)
    return first.clamp(0, kv_len), end.clamp(0, kv_len)


def _trim_padding(first: torch.Tensor, end: torch.Tensor, valid: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Move the spans off the padding at each end of a row, so that the kernel skips its tiles."""
    kv_len = valid.shape[1]
    keys = torch.arange(kv_len, device=valid.device)
    end = end.minimum(torch.where(valid, keys + 1, 0).amax(-1, keepdim=True))
    return first.maximum(torch.where(valid, keys, kv_len).amin(-1, keepdim=True)).minimum(end), end
