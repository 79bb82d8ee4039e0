"""The ring, forward and backward: queries stay, and keys and values go round. Tensors here are in "bshd"."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpwave.attn import execute, ops
from warpwave.attn.parallel.link import Neighbours, Parcel
from warpwave.attn.parallel.total import Total
from warpwave.attn.parallel.zigzag import Piece, Zigzag
from warpwave.attn.problem import NO_INDICES, Indices, Options
from warpwave.attn.reference import sink_gradient
from warpwave.layers.first_order import first_order


class Share(NamedTuple):
    """One rank's part of a call."""

    q: Tensor
    k: Tensor
    v: Tensor
    spans: Tensor | None  # (2, batch or 1, rows): each query sees the keys at positions [first, end); none in padding
    sinks: Tensor | None
    extras: tuple[Tensor, ...]


@dataclasses.dataclass(frozen=True)
class Ring:
    link: Neighbours
    zigzag: Zigzag
    options: Options
    fused: bool  # whether the backend runs kernels

    def forward(self, share: Share) -> tuple[Tensor, Tensor]:
        q, ranks = share.q, self.link.ranks
        total = Total((*q.shape[:3], share.v.shape[3]), q.device, self.fused)
        if share.sinks is not None:  # A sink is a piece whose output is 0.
            total.lse.copy_(share.sinks[:, None])
            if share.spans is not None:
                total.lse.masked_fill_(_padding(share.spans)[:, None], -math.inf)
        keys = self._own_keys(share)
        for step in range(ranks):
            with self._passing([keys] if step < ranks - 1 else []):
                for piece in self._pieces(keys.owner):
                    backend, inputs, indices = self._prepared(share, piece, keys.held, keys.owner)
                    total.add(piece.rows, *backend.forward(*inputs, indices, share.extras, True))
        return total.out.to(q.dtype), total.lse

    def backward(self, share: Share, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None) -> list[Tensor]:
        """Float32 dq, dk, dv, and then the gradients of the extras that want one.

        The sums for a rank's dk and dv start at the next rank, and follow its keys a step behind until they are home.
        A rank's work on its own keys is cut in two, which hide the first transfer and the last.
        """
        rank, ranks = self.link.rank, self.link.ranks
        dq, *dextras = map(_zeros, (share.q, *(share.extras[slot] for slot in self.options.variant.gradients)))

        def gradients(pieces: Sequence[Piece], kv: Sequence[Tensor], owner: int) -> list[tuple[slice, Tensor, Tensor]]:
            found = []
            for piece in pieces:
                backend, inputs, indices = self._prepared(share, piece, kv, owner)
                rows = piece.rows
                grads = dout[:, rows], None if dlse is None else dlse[..., rows]
                given = (*inputs, out[:, rows], lse[..., rows], *grads)
                own_dq, dk, dv, *others = backend.backward(*given, indices, share.extras)
                for summed, part in zip((dq[:, rows], *dextras), (own_dq, *others), strict=True):
                    summed.add_(part)
                found.append((piece.keys, dk, dv))
            return found

        own, own_kv = self._pieces(rank), (share.k, share.v)
        keys, sums = self._own_keys(share), Parcel(map(_zeros, own_kv), (rank - 1) % ranks, gradients=True)
        with self._passing([keys]):
            early = gradients([x for x in own if x.rows.start < self.zigzag.chunk], own_kv, rank)
        for step in range(1, ranks):
            with self._passing([keys] * (step < ranks - 1) + [sums] * (step > 1)):
                found = gradients(self._pieces(keys.owner), keys.held, keys.owner)
            _move_into(sums, found)
        with self._passing([sums]):
            late = gradients([x for x in own if x.rows.start >= self.zigzag.chunk], own_kv, rank)
        _move_into(sums, early + late)
        return [dq, *sums.held, *dextras]

    @contextlib.contextmanager
    def _passing(self, parcels: Sequence[Parcel]) -> Iterator[None]:
        """The parcels move on one rank while the body runs, which may read what they held."""
        if not parcels or self.link.ranks == 1:
            yield
            return
        wait = self.link.post(parcels)
        yield
        wait()
        for parcel in parcels:
            parcel.arrived(self.link.ranks)

    def _own_keys(self, share: Share) -> Parcel:
        copies = (x.clone(memory_format=torch.contiguous_format) for x in (share.k, share.v))
        return Parcel(copies, self.link.rank, gradients=False)

    def _pieces(self, owner: int) -> list[Piece]:
        return self.zigzag.pieces(self.link.rank, owner, self.options)

    def _prepared(
        self, share: Share, piece: Piece, kv: Sequence[Tensor], owner: int
    ) -> tuple[execute.Backend, tuple[Tensor, Tensor, Tensor], Indices]:
        inputs = (share.q[:, piece.rows], kv[0][:, piece.keys], kv[1][:, piece.keys])
        indices, options = NO_INDICES, piece.options
        if share.spans is not None:
            # The owner's rows ascend in position, so a span of positions is a span of rows: count those before it.
            spans, chunk = share.spans[..., piece.rows], self.zigzag.chunk
            early, late = ((spans - start).clamp_(0, chunk) for start in self.zigzag.starts(owner))
            first, end = early.add_(late).sub_(piece.keys.start)
            indices, options = Indices(first=first, end=end), options._replace(left=None, right=None)
        return execute.prepare(*inputs, indices, options, share.extras).backend, inputs, indices


class AroundTheRing(torch.autograd.Function):
    """Takes a `Ring`, and then the fields of a `Share` with the extras spread out."""

    @staticmethod
    def forward(ctx: Any, ring: Ring, *tensors: Any) -> tuple[Tensor, Tensor]:
        out, lse = ring.forward(_share(tensors))
        ctx.ring = ring
        ctx.save_for_backward(out, lse, *tensors)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        share, ring = _share(tensors), dataclasses.replace(ctx.ring, options=ops.for_backward(ctx.ring.options))
        dout = torch.zeros_like(out) if dout is None else dout.resolve_neg()
        if share.spans is not None:
            dout = dout.masked_fill(_padding(share.spans)[..., None, None], 0)
        dlse = None if dlse is None else dlse.resolve_neg()
        grads = ring.backward(share, out, lse, dout.contiguous(), dlse)
        dq, dk, dv = (x.to(share.q.dtype) for x in grads[:3])
        dsinks = None
        if share.sinks is not None and ctx.needs_input_grad[1 + Share._fields.index("sinks")]:
            delta = (out.float() * dout).sum(-1).mT
            dsinks = sink_gradient(share.sinks, lse, delta if dlse is None else delta - dlse)
        by_slot = dict(zip(ring.options.variant.gradients, grads[3:], strict=True))
        return None, dq, dk, dv, None, dsinks, *map(by_slot.get, range(len(share.extras)))


def _share(tensors: Sequence[Any]) -> Share:
    return Share._make((*tensors[:5], tuple(tensors[5:])))


def _padding(spans: Tensor) -> Tensor:
    return spans[0] >= spans[1]


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)


def _move_into(sums: Parcel, found: list[tuple[slice, Tensor, Tensor]]) -> None:
    """Empties `found`, so that one step's dk and dv are freed before the next step makes its own."""
    while found:
        keys, *parts = found.pop()
        for summed, part in zip(sums.held, parts, strict=True):
            summed[:, keys].add_(part)
