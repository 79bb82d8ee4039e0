"""`parallel.attention`: checking a call against the whole sequence, and putting it in the ring's form."""

import dataclasses
import zlib
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import execute, extras
from warpwave.attn.api import indices_of, normalise
from warpwave.attn.checks import check_values
from warpwave.attn.inputs import Sequences
from warpwave.attn.parallel.agreement import agreeing
from warpwave.attn.parallel.link import Link, Neighbours
from warpwave.attn.parallel.ring import AroundTheRing, Ring
from warpwave.attn.parallel.sharding import chunk_of, shard_of
from warpwave.attn.parallel.zigzag import Zigzag
from warpwave.attn.problem import NO_INDICES, Indices, Options, Problem
from warpwave.attn.reference import Reference
from warpwave.attn.rotary import Rotary, check_rotary, rotate
from warpwave.layers.rows import extents_of, may_read_values, rows_of


@torch.compiler.disable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    layout: str = "bshd",
    causal: bool = False,
    align: str = "bottom_right",
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    seqs: Sequences | None = None,
    kv_seqs: None = None,
    dropout: float = 0.0,
    alibi: Tensor | None = None,
    rotary: Rotary | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: None = None,
    mask: None = None,
    score_mod: None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """This rank's shard of what `ww.attention` gives for the whole q, k and v, from its shard of each.

    Every rank of `group` (by default, of the world) makes the same call, and later runs its backward. The other
    arguments are those of `ww.attention`, and speak of the whole: `seqs` and `rotary` are not sharded.
    `kv_seqs`, `dropout`, `bias`, `mask` and `score_mod` raise NotImplementedError.

    Returns:
        The output, or (output, lse). The gradients of q, k and v are those of the sum of all ranks' losses. Those of
        `sinks` and `alibi` are this rank's part, to be summed over the ranks like any other weight's.
    """
    with agreeing(group) as facts:
        refused = {"kv_seqs": kv_seqs, "dropout": dropout or None, "bias": bias, "mask": mask, "score_mod": score_mod}
        for name, value in refused.items():
            if value is not None:
                raise NotImplementedError(f"parallel.attention does not take {name}")
        q, k, v, options = normalise(q, k, v, layout, causal, align, window, scale, deterministic, backend)
        call = Call(Link(group, q.device), q, k, v, options, seqs, alibi, rotary, softcap, sinks)
        facts.update(call.facts())
    results = call.run()
    return results if return_lse else results[0]


class Call:
    """One rank's call. Making it raises for bad input and sends nothing."""

    def __init__(
        self,
        link: Neighbours,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: Options,
        seqs: Sequences | None = None,
        alibi: Tensor | None = None,
        rotary: Rotary | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self._link, self._rotary, self._sinks, self._device = link, rotary, sinks, q.device
        self._shapes = [tuple(x.shape) for x in (q, k, v)]
        self._indices = indices = indices_of(seqs, None, None)
        variant, tensors = extras.gather(q.device, 0.0, alibi, softcap, sinks, None, None, None)
        self._whole = whole = _whole(link.ranks, (q, k, v), indices, options._replace(variant=variant), tensors)
        if seqs is not None:
            check_values(whole, indices, (seqs.max_length, seqs.max_length), q.device)
        if rotary is not None:
            self._check_rotary(rotary)
        if whole.packed and alibi is not None and alibi.numel() != whole.q.head:
            raise NotImplementedError("in layout 'thd' parallel.attention takes alibi of shape (H,), not per sequence")

        self._qkv = q, k, v = tuple(_as_bshd(x, options.layout) for x in (q, k, v))
        self._learning = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, *tensors))
        # The ring counts the sinks once, so no piece has them.
        variant, self._extras = extras.gather(q.device, 0.0, alibi, softcap, None, None, None, None)
        options = options._replace(layout="bshd", inference=False, variant=variant)
        backend = execute.prepare(q, k, v, NO_INDICES, options, self._extras).backend
        zigzag = Zigzag(link.ranks, chunk_of("q", q.shape[1]))
        self._ring = Ring(link, zigzag, options, fused=not isinstance(backend, Reference))

    def facts(self) -> dict[str, object]:
        """What every rank must have alike."""
        whole, options = self._whole, self._whole.options
        seqs = None if self._indices is NO_INDICES else f"{whole.sequences} sequences"
        if seqs is not None and may_read_values(self._device):
            extents = torch.stack(self._extents()).tolist()
            seqs += f" of {sum(extents[1])} tokens (crc {zlib.crc32(str(extents).encode())})"
        return {
            "the call": "attention",
            "layout": options.layout,
            **{f"the shape of {name}": shape for name, shape in zip("qkv", self._shapes, strict=True)},
            "dtype": whole.dtype,
            "the type of device": self._device.type,
            "causal or window": (options.left, options.right),
            "scale": whole.scale,
            "seqs": seqs,
            "softcap": options.variant.softcap,
            "alibi or sinks": options.variant.names or None,
            "rotary": self._rotary and f"{self._rotary.cos.shape[1]} pairs, interleaved={self._rotary.interleaved}",
            "whether gradients are wanted": self._learning,
        }

    def run(self) -> tuple[Tensor, Tensor]:
        (q, k, v), whole, link = self._qkv, self._whole, self._link
        spans = positions = None
        if self._indices is not NO_INDICES:
            spans, positions, real = self._documents()
            # Kernels read the keys that a span hides, and padding may hold NaN.
            q, k, v = (torch.where(real[..., None, None], x, 0) for x in (q, k, v))
        if self._rotary is not None:
            if positions is None:
                positions = shard_of(torch.arange(whole.q.row, device=q.device), 0, link.rank, link.ranks)[None]
            q, k = _rotated(q, k, self._rotary, positions, self._ring.options)
        out, lse = AroundTheRing.apply(self._ring, q, k, v, spans, self._sinks, *self._extras)
        if whole.packed:
            return out.squeeze(0), lse.squeeze(0)
        return out.permute(["bshd".index(axis) for axis in whole.options.layout]).contiguous(), lse

    def _extents(self) -> tuple[Tensor, Tensor]:
        """Of at least one sequence."""
        if self._whole.sequences == 0:
            nothing = torch.zeros(1, dtype=torch.int64, device=self._device)
            return nothing, nothing
        return extents_of(self._whole.q, self._whole.packed, self._indices[:3], self._device)

    def _documents(self) -> tuple[Tensor, Tensor, Tensor]:
        """For this rank's rows: `Share.spans`, the position within the sequence, and whether the row is in one."""
        whole, options, link = self._whole, self._whole.options, self._link
        rows = rows_of(whole.q, whole.packed, *self._extents())
        sequence, position, real = (shard_of(x, 1, link.rank, link.ranks) for x in rows[2:])
        first, end = torch.zeros_like(position), rows.lengths[sequence]
        if options.left is not None:
            first = first.maximum(position - options.left)
        if options.right is not None:
            end = end.minimum(position + (options.right + 1))
        return ((torch.stack([first, end]) + rows.starts[sequence]) * real).int(), position, real

    def _check_rotary(self, rotary: Rotary) -> None:
        check_rotary(rotary, self._whole, self._device)
        if self._indices is not NO_INDICES and may_read_values(self._device):
            longest = int(self._extents()[1].max())
            if longest > len(rotary.cos):
                raise ValueError(f"rotary has tables for {len(rotary.cos)} positions, but a sequence has {longest}")


def _whole(
    ranks: int, qkv: tuple[Tensor, Tensor, Tensor], indices: Indices, options: Options, tensors: tuple[Tensor, ...]
) -> Problem:
    """The call that one process would make."""
    own = execute.describe(*qkv, indices, options, tensors)
    if own.q.row != own.k.row:
        raise NotImplementedError(
            f"q has {own.q.row} tokens and k has {own.k.row}; parallel.attention needs them to be the same tokens"
        )
    q, k, v = (x._replace(row=x.row * ranks) for x in (own.q, own.k, own.v))
    return dataclasses.replace(own, q=q, k=k, v=v)


def _as_bshd(x: Tensor, layout: str) -> Tensor:
    return x[None] if layout == "thd" else x.permute([layout.index(axis) for axis in "bshd"])


def _rotated(q: Tensor, k: Tensor, rotary: Rotary, positions: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Turned by tables with a row for each token. `positions` is (batch or 1, rows)."""
    at = positions.flatten().clamp(0, len(rotary.cos) - 1)
    tables = Rotary(rotary.cos[at], rotary.sin[at], rotary.interleaved)
    if len(positions) == 1:
        return rotate(q, k, tables, NO_INDICES, options)
    turned = rotate(q.flatten(0, 1)[None], k.flatten(0, 1)[None], tables, NO_INDICES, options)
    return turned[0].view(q.shape), turned[1].view(k.shape)
