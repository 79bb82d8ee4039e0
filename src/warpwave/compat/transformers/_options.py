"""From a layer's mask and packing keywords to the masking options of `ww.attention`, worked out once a forward."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

import warpwave as ww
from warpwave.compat.transformers import _dense, _documents, _tiles
from warpwave.compat.transformers._carrier import Band, Spans, unpack
from warpwave.compat.transformers._documents import Packing

# Every layer of a forward gets the same mask tensor, and the entry goes when that tensor does.
_remembered = WeakIdKeyDictionary()


def for_tensor(mask: torch.Tensor, packing: Packing, q: torch.Tensor, kv_len: int) -> dict[str, Any]:
    """The options for a mask from our builder, or for a caller's own 4-D one. `q` is (batch, length, heads, dim)."""
    if torch.compiler.is_compiling() or mask.requires_grad:
        return _read(mask, packing, q, kv_len)
    # An inference tensor keeps no version, so a caller's change to their own mask would go unseen.
    if mask.is_inference() and mask.dtype != torch.int32:
        return _read(mask, packing, q, kv_len)
    stamp = (q.shape[:3], kv_len, q.device, torch.is_inference_mode_enabled(), *map(_identity, (mask, *packing)))
    entry = _remembered.get(mask)
    if entry is None or entry[0] != stamp:
        # Holding `packing` stops the ids in the stamp from passing to other tensors. Holding `mask` itself, as a bias
        # would, would keep the entry for ever.
        entry = _remembered[mask] = (stamp, packing, _read(mask.detach(), packing, q, kv_len))
    return entry[2]


def for_mask(mask: Band | Spans, packing: Packing, q: torch.Tensor, kv_len: int) -> dict[str, Any]:
    """The options that apply `mask` within each document."""
    batch, q_len = q.shape[:2]
    packing = Packing(*[None if marks is None else marks.to(q.device) for marks in packing])
    documents = _documents.find(packing, mask, batch, q_len, kv_len)
    if isinstance(mask, Spans):
        first, end = mask.first, mask.end
        if documents is not None:
            first, end = first.maximum(documents[0]), end.minimum(documents[1])
        if mask.tiles is None:
            return {"mask": ww.KeySpans(first, end, mask.valid)}
        sees = _tiles.mask_function(mask.tiles, first, end)
        return {"mask": ww.block_mask(sees, batch, None, q_len, kv_len, device=q.device)}

    options: dict[str, Any] = {"causal": mask.right == 0}
    if mask.left is not None or mask.right:
        options["window"] = (mask.left, mask.right)
    if documents is not None:
        options["mask"] = ww.KeySpans(*documents)
    return options


def _read(tensor: torch.Tensor, packing: Packing, q: torch.Tensor, kv_len: int) -> dict[str, Any]:
    tensor = tensor.to(q.device)
    batch, q_len, heads, _ = q.shape
    ours = unpack(tensor, batch, q_len, kv_len)
    if ours is not None:
        return for_mask(ours, packing, q, kv_len)

    _dense.check(tensor, batch, heads, q_len, kv_len)
    # Callers who write their own mask repeat positions for other ends, such as the branches of a draft tree.
    packing = packing._replace(position_ids=None)
    mask = _dense.simplify(tensor, q_len)
    if isinstance(mask, Spans):
        return for_mask(mask, packing, q, kv_len)
    options = for_mask(Band(None, None), packing, q, kv_len)
    if mask.dtype != torch.bool:
        options["bias"] = mask
    elif "mask" in options:  # The documents have taken its place.
        options["bias"] = _dense.as_bias(mask, q.dtype)
    else:
        options["mask"] = mask
    return options


def _identity(tensor: torch.Tensor | None) -> tuple[int, int] | None:
    return None if tensor is None else (id(tensor), 0 if tensor.is_inference() else tensor._version)
