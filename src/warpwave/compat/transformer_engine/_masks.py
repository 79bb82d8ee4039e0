"""From mask types, windows, masks and offsets to what `attention` takes. There, True in a mask means hidden."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.attn.inputs import KeySpans, Sequences, require_tensor


class MaskType(NamedTuple):
    name: str
    padding: bool
    causal: bool
    align: str | None  # None leaves it to `bottom_right_diagonal`


_TYPES = {
    kind.name: kind
    for kind in (
        MaskType("no_mask", False, False, None),
        MaskType("arbitrary", False, False, None),
        MaskType("padding", True, False, None),
        MaskType("causal", False, True, "top_left"),
        MaskType("padding_causal", True, True, "top_left"),
        MaskType("causal_bottom_right", False, True, "bottom_right"),
        MaskType("padding_causal_bottom_right", True, True, "bottom_right"),
    )
}


def mask_type(name: str) -> MaskType:
    kind = _TYPES.get(name) or _TYPES.get(str(name).replace(",", "_").replace("causal_padding", "padding_causal"))
    if kind is None:
        raise ValueError(f"attn_mask_type is {name!r}; it must be one of {', '.join(_TYPES)}")
    return kind


def window_of(window_size: Any) -> tuple[int | None, int | None] | None:
    """(-1, 0) is no window: it is how a causal mask type is spelt, and means nothing under another."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}; it must be (left, right)")
    left, right = window_size
    if left < -1 or right < -1:
        raise ValueError(f"window_size is {window_size!r}; each side must be at least 0, or -1 for no bound")
    if left == -1 and right <= 0:
        return None
    return None if left == -1 else left, None if right == -1 else right


def sequences(side: str, layout: str, x: Tensor, cu_seqlens: Any, offsets: Any, longest: Any) -> Sequences | None:
    """`side` is "q" or "kv", and `x` its tensor."""
    if type(longest) is Tensor:  # The bound is never needed, so it is not worth a wait for the device.
        longest = None
    if layout == "thd":
        if cu_seqlens is None:
            raise ValueError(f"qkv_format 'thd' needs cu_seqlens_{side}")
    elif offsets is not None:
        raise ValueError(f"cu_seqlens_{side}_padded is for qkv_format 'thd'; in {layout!r} each sequence has its row")
    elif cu_seqlens is None:
        if longest is not None and longest < (rows := x.shape[layout.index("s")]):
            raise ValueError(f"max_seqlen_{side} is {longest}, but the sequences have {rows} rows")
        return None
    return Sequences(cu_seqlens, starts=offsets, max_length=longest)


def masking(
    kind: MaskType, layout: str, given: Any, seqs: Sequences | None, kv_seqs: Sequences | None, q: Tensor, k: Tensor
) -> tuple[Sequences | None, Sequences | None, Tensor | KeySpans]:
    """The sequences of queries and keys, and the mask, once `attention_mask` is taken into account."""
    if kind.name == "no_mask":
        raise ValueError("attention_mask was given with attn_mask_type 'no_mask'; pass None, or use 'arbitrary'")
    if not kind.padding:
        return seqs, kv_seqs, _shown(given)
    pair = isinstance(given, (tuple, list))
    if pair and len(given) != 2:
        raise ValueError(f"attention_mask holds {len(given)} masks; it must be one, or (of queries, of keys)")
    queries = _real_tokens(given[0] if pair else given, layout, q)
    keys = _real_tokens(given[1] if pair else given, layout, k) if pair or k.shape[:2] != q.shape[:2] else queries
    if layout != "thd":
        seqs = _up_to_the_last(queries)
        kv_seqs = seqs if keys is queries else _up_to_the_last(keys)
    # Padding before the last real token keeps its place, as the positions of a bias require.
    end = queries * keys.shape[1]
    return seqs, kv_seqs, KeySpans(torch.zeros_like(end), end, keys)


def _shown(hidden: Any) -> Tensor:
    require_tensor("attention_mask", hidden)
    if hidden.dtype != torch.bool:
        raise ValueError(f"attention_mask has dtype {hidden.dtype}; it must be bool, where True hides")
    # An expanded axis stays unexpanded.
    return ~hidden[tuple([slice(None) if stride else slice(1) for stride in hidden.stride()])]


def _real_tokens(hidden: Any, layout: str, x: Tensor) -> Tensor:
    shown = _shown(hidden)
    sizes = hidden.shape[:1] + hidden.shape[-1:] if layout == "thd" else [x.shape[layout.index(a)] for a in "bs"]
    if hidden.dim() != 4 or hidden.shape != (sizes[0], 1, 1, sizes[1]):
        raise ValueError(
            f"attention_mask has shape {tuple(hidden.shape)} for a tensor of {tuple(x.shape)} in {layout!r}; "
            "a padding mask must be (batch, 1, 1, length), or a pair of them for queries and keys"
        )
    return shown[:, 0, 0].expand(*sizes)


def _up_to_the_last(real: Tensor) -> Sequences:
    return Sequences(lengths=real.flip(1).cumsum(1).count_nonzero(1))
