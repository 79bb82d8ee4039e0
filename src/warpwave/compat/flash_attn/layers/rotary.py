"""The counterpart of `flash_attn.layers.rotary`. Tables are (positions, rotary dim / 2), and get no gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.compat.flash_attn._turning import overwrite, turned

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turn x, (batch, length, heads, dim) or with `cu_seqlens` (tokens, heads, dim).

    Each sequence's positions count from `seqlen_offsets`: a number, or one for each. `max_seqlen` bounds the lengths
    of packed sequences, so that tables too short for a number's offset can be refused.
    """
    new = turned(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens)
    if cu_seqlens is not None and isinstance(max_seqlen, int):
        needed = max_seqlen + (0 if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
        if needed > len(cos):
            raise ValueError(f"max_seqlen and seqlen_offsets need {needed} positions, but cos and sin have {len(cos)}")
    if not inplace:
        return new
    overwrite(x, new)
    return new if new.requires_grad else x


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turn q and k in place. qkv is (batch, length, 3, heads, dim), or has all heads of q, k and v on one axis."""
    if qkv.ndim == 5 and qkv.shape[2] == 3 and num_heads_q in (None, qkv.shape[3]):
        q_size = k_size = 1
    elif qkv.ndim == 4 and num_heads_q and num_heads_q < qkv.shape[2] and (qkv.shape[2] - num_heads_q) % 2 == 0:
        q_size, k_size = num_heads_q, (qkv.shape[2] - num_heads_q) // 2
    else:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; qkv must be "
            "(batch, length, 3, heads, dim) or (batch, length, num_heads_q + 2 * kv heads, dim)"
        )
    if cos_k is None and sin_k is None:
        return _turn_parts(qkv, [(q_size + k_size, cos, sin)], interleaved, seqlen_offsets)
    keys = (k_size, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    return _turn_parts(qkv, [(q_size, cos, sin), keys], interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turn k in place. kv is (batch, length, 2, heads, dim)."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {tuple(kv.shape)}; it must be (batch, length, 2, heads, dim)")
    return _turn_parts(kv, [(1, cos, sin)], interleaved, seqlen_offsets)


def _turn_parts(
    x: Tensor, parts: Sequence[tuple[int, Tensor, Tensor]], interleaved: bool, offsets: int | Tensor
) -> Tensor:
    """`parts` has the size and the tables of each leading piece of axis 2. The values follow them."""
    sizes = [size for size, _, _ in parts]
    *old, values = x.split([*sizes, x.shape[2] - sum(sizes)], dim=2)
    new = [
        turned(piece.flatten(2, -2), cos, sin, interleaved, offsets).view(piece.shape)
        for piece, (_, cos, sin) in zip(old, parts, strict=True)
    ]
    result = torch.cat([*new, values], dim=2) if new[0].requires_grad else x
    for i, piece in enumerate(new):
        overwrite(x.narrow(2, sum(sizes[:i]), sizes[i]), piece)
    return result


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """A quarter turn of each pair of channels: (a, b) becomes (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-b, a), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """In plain PyTorch. The tables have a row for each token of x, and may have its batch axis too."""
    cos, sin = (torch.stack((y, y), -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for y in (cos, sin))
    turning, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], dim=-1)
    return torch.cat((turning * cos + rotate_half(turning, interleaved) * sin, rest), dim=-1)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `dim` channels, and turns q and k in place. `scale_base` adds the decay of XPos.

    The attributes have the original's names, the private ones too: models read its tables to hand them to a kernel.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        decay = None if scale_base is None else (self._shares(device) + 0.4) / 1.4
        for name, value in (("inv_freq", self._compute_inv_freq(device)), ("scale", decay)):
            self.register_buffer(name, value, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _shares(self, device: Any) -> Tensor:
        """How far along the channels each pair lies, from 0 to under 1."""
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._shares(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held = self._cos_cached
        fits = held is not None and seqlen <= self._seq_len_cached and (held.device, held.dtype) == (device, dtype)
        if fits and (torch.compiler.is_compiling() or not (torch.is_grad_enabled() and held.is_inference())):
            return
        # A module that was converted to 16 bits has rounded its frequencies, which far positions would magnify.
        exact = self.inv_freq.dtype == torch.float32
        position = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angle = position * (self.inv_freq.to(position.device) if exact else self._compute_inv_freq(device))
        tables = torch.stack((angle.cos(), angle.sin()))
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(position) ** ((position - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns qkv, or if `kv` is given (q, kv), of which the first argument is then q.

        The tables grow to `max_seqlen`, or else as far as a number's offset needs.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, so the first call needs max_seqlen to size the tables")
        cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        if cos_k is None:
            cos_k, sin_k = cos, sin
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
