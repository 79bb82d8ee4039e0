"""Rotary one sequence at a time, as complex multiplication."""

import torch

from tests.attn.oracle import extents, from_bshd, to_bshd


def tables(positions, pairs, device, dtype=torch.float32, base=100.0):
    angles = torch.arange(positions).double()[:, None] * base ** -(torch.arange(pairs).double() / max(pairs, 1))
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


def _turned(x, positions, cos, sin, interleaved):
    pairs = torch.arange(cos.shape[1], device=x.device)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    cos, sin = (
        cos.to(x.dtype)[positions.abs(), None],
        (sin.to(x.dtype)[positions.abs()] * torch.where(positions < 0, -1, 1)[:, None])[:, None],
    )
    out = x.clone()
    out[..., real] = x[..., real] * cos - x[..., imaginary] * sin
    out[..., imaginary] = x[..., imaginary] * cos + x[..., real] * sin
    return out


def rotated(
    q, k, cos, sin, *, interleaved=False, layout="bshd", bottom_right=True, seqs=None, kv_seqs=None, offsets=(0, 0)
):
    """(q, k), wholly in their own dtype, with 0 in padding and in queries that have no keys."""
    queries, keys = extents(seqs, q, layout), extents(kv_seqs or seqs, k, layout)
    q, k = to_bshd(q, layout), to_bshd(k, layout)
    q_out, k_out = (torch.zeros_like(x) + x[:0].sum() for x in (q, k))
    for rows, columns in zip(queries, keys, strict=True):
        q_len, kv_len = len(q[rows]), len(k[columns])
        if kv_len:
            i, j = (torch.arange(n, device=q.device) + at for n, at in zip((q_len, kv_len), offsets, strict=True))
            q_out[rows] = _turned(q[rows], i + (kv_len - q_len if bottom_right else 0), cos, sin, interleaved)
            k_out[columns] = _turned(k[columns], j, cos, sin, interleaved)
    return from_bshd(q_out, layout), from_bshd(k_out, layout)
