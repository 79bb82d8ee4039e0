"""Queries, keys and values as views of the tensors that they arrive in."""

from typing import Any

from torch import Tensor


def unpack(q: Any, k: Any, v: Any, qkv: Tensor | None, kv: Tensor | None, axis: int, layout: str) -> tuple[Tensor, ...]:
    if axis not in (-3, -2):
        raise ValueError(f"qkv_interleave_dim is {axis}; it must be -3, before the heads, or -2, after them")
    if qkv is not None and q is None and k is None and v is None and kv is None:
        return _parts("qkv_layer", qkv, 3, axis, layout)
    if kv is not None and q is not None and k is None and v is None and qkv is None:
        return q, *_parts("kv_layer", kv, 2, axis, layout)
    raise ValueError("give query_layer, key_layer and value_layer; or query_layer and kv_layer; or qkv_layer alone")


def _parts(name: str, packed: Tensor, count: int, axis: int, layout: str) -> tuple[Tensor, ...]:
    if packed.dim() != len(layout) + 1 or packed.shape[axis] != count:
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}; in {layout!r} it must have {len(layout) + 1} axes, "
            f"with {count} at qkv_interleave_dim {axis}"
        )
    return packed.unbind(axis)
