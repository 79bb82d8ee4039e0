"""From flash-attention's arguments to the keywords of `ww.attention`."""

from typing import Any

from torch import Tensor

from warpwave.attn.inputs import Sequences
from warpwave.compat._scale import scale_of

Keywords = dict[str, Any]


def scoring(
    softmax_scale: float | None, causal: bool, window_size: Any, softcap: float, alibi_slopes: Tensor | None
) -> Keywords:
    """The keywords that `attention` and `cached_attention` share."""
    if isinstance(alibi_slopes, Tensor) and alibi_slopes.requires_grad:
        alibi_slopes = alibi_slopes.detach()  # Slopes that never had a gradient must not begin to learn.
    if softmax_scale is not None and type(softmax_scale) is not float:
        softmax_scale = scale_of(softmax_scale)
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": _window(window_size),
        "softcap": None if softcap is None or softcap <= 0 else softcap,
        "alibi": alibi_slopes,
    }


def _window(window_size: Any) -> tuple[int | None, int | None] | None:
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise ValueError(f"window_size is {window_size!r}; it must be (left, right), with -1 for no bound") from None
    if left < 0 and right < 0:
        return None
    return _bound(left), _bound(right)


def _bound(side: Any) -> int | None:
    return None if side < 0 else int(side) if isinstance(side, Tensor) else side


def bounds(keywords: Keywords, longest: Any) -> tuple[int | None, int | None]:
    """The window as flash-attention classes it: `causal` is a right bound of 0, and one of `longest` keys is none."""
    left, right = keywords["window"] or (None, None)
    return (
        None if left is None or left >= longest else left,
        0 if keywords["causal"] else None if right is None or right >= longest else right,
    )


def sequences(cu_seqlens: Tensor, max_seqlen: int | Tensor) -> Sequences:
    """No kernel needs the longest length, so one that comes as a tensor is not waited for."""
    return Sequences(cu_seqlens, max_length=None if isinstance(max_seqlen, Tensor) else max_seqlen)


def unpacked(name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    """A view for each letter of `name`. Autograd joins their gradients in one pass, where indexing would take many."""
    shape = packed.shape
    if len(shape) != rank or shape[-3] != len(name):
        tokens = "batch, length" if rank == 5 else "tokens"
        raise ValueError(f"{name} has shape {tuple(shape)}; it must be ({tokens}, {len(name)}, heads, dim)")
    return packed.unbind(-3)
