"""The signature of `jax.nn.dot_product_attention`, put into one form."""

import math
import operator
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from warpwave.attn.problem import DTYPES, MAX_ROWS
from warpwave.compat.jax import _rules, _target
from warpwave.compat.jax._call import Inputs, Setting
from warpwave.runtime import backends

_IMPLEMENTATIONS = ("cudnn", "xla", *backends.BACKENDS)
_DETERMINISTIC = re.compile(r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=true|=1)?(\s|$)", re.I)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    query_offsets: ArrayLike | None = None,
    key_value_offsets: ArrayLike | None = None,
) -> Any:
    """As `jax.nn.dot_product_attention`, on (batch, length, heads, dim) or (length, heads, dim).

    Args:
        query_offsets, key_value_offsets: (batch, segments), for packed sequences. Each is the row at which a segment
            starts, and the lengths then have the same shape. One more column of offsets is ignored. A negative offset
            or length marks an unused segment. In self-attention the keys' offsets and lengths may be left out.
        implementation: None is the fastest that serves. "cudnn" asks for a fused kernel, which will be one of ours,
            and "xla" for JAX's own code. "hopper", "portable" and "reference" are our backends: run there, or raise.
    """
    if implementation is not None and implementation not in _IMPLEMENTATIONS:
        raise ValueError(
            f"implementation is {implementation!r}; it must be None or one of {', '.join(_IMPLEMENTATIONS)}"
        )
    packed = query_offsets is not None or key_value_offsets is not None
    if implementation == "xla":
        if packed:
            raise NotImplementedError("implementation='xla' is JAX's own, which takes no offsets")
        options: dict[str, Any] = {
            "query_seq_lengths": query_seq_lengths,
            "key_value_seq_lengths": key_value_seq_lengths,
        }
        options |= {"local_window_size": local_window_size, "return_residual": return_residual}
        return jax.nn.dot_product_attention(query, key, value, bias, mask, scale=scale, is_causal=is_causal, **options)

    q, k, v = _four_axes("query", query), _four_axes("key", key), _four_axes("value", value)
    _check_operands(q, k, v)
    if packed and not (bias is mask is None):
        raise NotImplementedError("packed sequences take no bias or mask")
    given = query_seq_lengths, key_value_seq_lengths
    rows = _segments(q, k, *given, query_offsets, key_value_offsets) if packed else _lengths(q, k, *given)
    q, scale = _positive_scale(q, scale)
    left, right = _window(local_window_size)
    deterministic = bool(_DETERMINISTIC.search(os.environ.get("XLA_FLAGS", "")))
    if bias is not None:
        bias = _four_axes("bias", bias)
        bias = bias if bias.dtype.name in DTYPES else bias.astype(jnp.float32)
    inputs = Inputs(q, k, v, bias, None if mask is None else _four_axes("mask", mask), *rows)
    right = 0 if is_causal else right
    setting = Setting(left, right, scale, deterministic, implementation, backends.best_allowed(), _target.current())

    out, lse = _rules.attend(setting, inputs)
    leading = jnp.shape(query)[:-1]
    out = out.reshape(*leading, v.shape[-1])
    return (out, jax.lax.stop_gradient(lse).mT.astype(out.dtype).reshape(leading)) if return_residual else out


def _four_axes(name: str, x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    if x.ndim > 4:
        raise ValueError(f"{name} has shape {x.shape}; it must have at most four axes, so use jax.vmap for more")
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def _check_operands(q: Array, k: Array, v: Array) -> None:
    """The faults that a packed call would hide, and those whose usual message speaks of torch."""
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"query, key and value have dtypes {q.dtype}, {k.dtype} and {v.dtype}; they must be the same")
    if len(q) != len(k) or k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"query, key and value have shapes {q.shape}, {k.shape} and {v.shape}; all need the same batch size, and "
            "key and value the same length and heads"
        )


def _integers(name: str, x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"{name} has dtype {x.dtype}; it must hold integers")
    return x.astype(jnp.int32)


def _lengths(q: Array, k: Array, q_lengths: ArrayLike | None, kv_lengths: ArrayLike | None) -> tuple[Array, ...]:
    if q_lengths is kv_lengths is None:
        return ()
    found = []
    for name, x, given in (("query_seq_lengths", q, q_lengths), ("key_value_seq_lengths", k, kv_lengths)):
        lengths = jnp.full(len(x), x.shape[1], jnp.int32) if given is None else _integers(name, given)
        if lengths.shape != (len(x),):
            raise ValueError(f"{name} has shape {lengths.shape}; with no offsets it must be ({len(x)},)")
        found.append(lengths)
    return tuple(found)


def _segments(q: Array, k: Array, q_lengths: Any, kv_lengths: Any, q_starts: Any, kv_starts: Any) -> tuple[Array, ...]:
    if kv_lengths is kv_starts is None and q.shape[1] == k.shape[1]:
        kv_lengths, kv_starts = q_lengths, q_starts
    found = []
    for side, lengths, starts in (("query", q_lengths, q_starts), ("key_value", kv_lengths, kv_starts)):
        if lengths is None or starts is None:
            raise ValueError(f"packed sequences need both {side}_seq_lengths and {side}_offsets")
        lengths = jnp.atleast_2d(_integers(f"{side}_seq_lengths", lengths))
        starts = jnp.atleast_2d(_integers(f"{side}_offsets", starts))
        batch, count = len(q), lengths.shape[-1]
        if lengths.shape != (batch, count) or starts.shape not in ((batch, count), (batch, count + 1)):
            raise ValueError(
                f"{side}_seq_lengths has shape {lengths.shape} and {side}_offsets {starts.shape}; they must be "
                f"({batch}, segments), and the offsets may have one column more"
            )
        found.append((lengths, starts[:, :count]))
    (q_lengths, q_starts), (kv_lengths, kv_starts) = found
    if q_lengths.shape != kv_lengths.shape:
        raise ValueError(f"the queries have {q_lengths.shape[1]} segments a row, but the keys {kv_lengths.shape[1]}")
    return q_lengths, kv_lengths, q_starts, kv_starts


def _positive_scale(q: Array, scale: Any) -> tuple[Array, float | None]:
    """The kernels take a positive number. Any other scale goes into q."""
    if scale is None:
        return q, None
    if jnp.ndim(scale):
        raise ValueError(f"scale has shape {jnp.shape(scale)}; it must be a scalar")
    if isinstance(scale, jax.core.Tracer):
        return (q.astype(jnp.float32) * scale).astype(q.dtype), 1.0
    scale = float(scale)
    if not math.isfinite(scale):
        raise ValueError(f"scale is {scale}; it must be finite")
    if abs(scale) < 1e-30:
        return q * scale, 1.0
    return (q, scale) if scale > 0 else (-q, -scale)


def _window(size: Any) -> tuple[int | None, int | None]:
    if size is None:
        return None, None
    sides = [operator.index(side) for side in (size if isinstance(size, tuple | list) else (size, size))]
    if len(sides) != 2 or min(sides) < 0:
        raise ValueError(f"local_window_size is {size!r}; it must be a number of keys, or (left, right), none negative")
    left, right = (side if side < 2 * MAX_ROWS else None for side in sides)
    return left, right
