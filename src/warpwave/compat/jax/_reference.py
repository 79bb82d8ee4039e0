"""The reference backend, in plain JAX and blocks of rows. A callback into PyTorch's can deadlock XLA's threads."""

import jax
import jax.numpy as jnp
from jax import Array

from warpwave.compat.jax._call import Inputs, Setting

SCORES_AT_ONCE = 2**24


def forward(setting: Setting, inputs: Inputs) -> tuple[Array, Array]:
    q, k, v, bias, mask = inputs[:5]
    (batch, rows, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    if 0 in (*q.shape, keys):
        return jnp.zeros_like(q, shape=(*q.shape[:3], v.shape[3])), jnp.full_like(
            q, -jnp.inf, "float32", (batch, heads, rows)
        )
    q_segment, q_position = _places(q, inputs.q_lengths, inputs.q_starts)
    kv_segment, kv_position = _places(k, inputs.kv_lengths, inputs.kv_starts)
    q, k, v = _cleared(q, q_segment), _cleared(k, kv_segment), _cleared(v, kv_segment)
    scale = dim**-0.5 if setting.scale is None else setting.scale

    @jax.checkpoint
    def block(index: Array) -> tuple[Array, Array]:
        grouped = q[:, index].reshape(batch, len(index), kv_heads, -1, dim)
        s = scale * jnp.einsum("btkgd,bskd->bkgts", grouped, k, precision="highest").reshape(batch, heads, -1, keys)
        segment, gap = q_segment[:, None, index, None], kv_position[:, None, None] - q_position[:, None, index, None]
        seen = (segment >= 0) & (segment == kv_segment[:, None, None])
        seen &= (setting.left is None or gap >= -setting.left) & (setting.right is None or gap <= setting.right)
        if mask is not None:
            seen &= _rows_of(mask, index)
        if bias is not None:
            seen &= _rows_of(bias, index) != jnp.finfo(bias.dtype).min
            s += _rows_of(bias.astype(jnp.float32), index)
        s = jnp.where(seen, s, -jnp.inf)
        top = jax.lax.stop_gradient(jnp.nan_to_num(s.max(-1, keepdims=True), neginf=0))
        total = (p := jnp.exp(s - top)).sum(-1, keepdims=True)
        p = (p / jnp.where(total == 0, 1, total)).reshape(batch, kv_heads, -1, len(index), keys)
        out = jnp.einsum("bkgts,bskd->tbkgd", p, v, precision="highest").reshape(len(index), batch, heads, -1)
        return out, jax.lax.stop_gradient(top + jnp.log(total))[..., 0].transpose(2, 0, 1)

    size = min(max(SCORES_AT_ONCE // (batch * heads * keys), 1), rows)
    indices = jnp.arange(-(-rows // size) * size).clip(max=rows - 1).reshape(-1, size)
    out, lse = (x.reshape(-1, *x.shape[2:])[:rows] for x in jax.lax.map(block, indices))
    return _cleared(out.swapaxes(0, 1), q_segment).astype(inputs.q.dtype), lse.transpose(1, 2, 0)


def backward(setting: Setting, inputs: Inputs, out: Array, lse: Array, dout: Array) -> tuple[Array, ...]:
    count = 3 + setting.trains_bias
    _, pull = jax.vjp(lambda *trained: forward(setting, Inputs(*trained, *inputs[count:]))[0], *inputs[:count])
    return pull(dout)


def _places(x: Array, lengths: Array | None, starts: Array | None) -> tuple[Array, Array]:
    """Each row's segment, which for padding is -1, and its position in that."""
    lengths = jnp.full((len(x), 1), x.shape[1]) if lengths is None else jnp.atleast_2d(lengths.T).T
    starts = jnp.zeros_like(lengths) if starts is None else starts
    position = jnp.arange(x.shape[1])[None, :, None] - starts[:, None]
    inside = (starts[:, None] >= 0) & (position >= 0) & (position < lengths[:, None])
    segment = jnp.where(inside, jnp.arange(lengths.shape[1])[None, None], -1).max(-1, initial=-1)
    return segment, jnp.where(inside, position, 0).sum(-1)


def _cleared(x: Array, segment: Array) -> Array:
    return jnp.where(segment[..., None, None] >= 0, x.astype(jnp.float32), 0)


def _rows_of(x: Array, index: Array) -> Array:
    return x if x.shape[2] == 1 else x[:, :, index]
