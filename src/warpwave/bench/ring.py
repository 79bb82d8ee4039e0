"""`warpwave bench ring`: one rank of a causal ring, timed on one GPU, and a model of the scaling built on that."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import warpwave as ww
from warpwave.attn.parallel.api import Call
from warpwave.attn.parallel.link import Parcel
from warpwave.attn.parallel.sharding import shard_of
from warpwave.attn.problem import Options
from warpwave.bench.meter import Meter, take_turns
from warpwave.bench.results import Result, Row

LINKS = {"PCIe 4 x16": 25e9, "NVLink 4": 360e9}
"""Bytes a second in each direction. Assumed, not measured: four fifths of the nominal 31.5 and 450 GB/s."""
PASSES = ("forward", "backward")
TOLERANCE = 0.02  # Of a shard's norm. Two roundings to bfloat16 differ by about 0.004.


class Replay:
    """Stands in for the other ranks, whose keys and values it copies from memory. They add nothing to dk and dv."""

    def __init__(self, rank: int, shards: Sequence[Sequence[Tensor]], sums: Sequence[Sequence[Tensor]] = ()) -> None:
        """`shards` has each rank's k and v. What this rank sends of dk and dv is added to their owner's `sums`."""
        self.rank, self.ranks = rank, len(shards)
        self.sent: list[int] = []  # the bytes of each transfer
        self._shards, self._sums = shards, sums

    def post(self, parcels: Sequence[Parcel]) -> Callable[[], None]:
        self.sent.append(sum(x.nbytes for parcel in parcels for x in parcel.held))
        for parcel in parcels:
            for i, (held, coming) in enumerate(zip(parcel.held, parcel.coming, strict=True)):
                if not parcel.gradients:
                    coming.copy_(self._shards[(parcel.owner - 1) % self.ranks][i])
                    continue
                coming.zero_()
                if self._sums:
                    self._sums[parcel.owner][i].add_(held)
        return lambda: None


class Step(NamedTuple):
    seconds: float  # of work
    sent: int  # bytes, meanwhile


def ring_rows(
    meter: Meter,
    lengths: Sequence[int] = (32768, 131072),
    ranks: Sequence[int] = (2, 4, 8),
    heads: tuple[int, int] = (32, 8),
    dim: int = 128,
) -> Iterator[Row]:
    for length in lengths:
        for count in ranks:
            if count < 2 or length % (2 * count):
                raise ValueError(
                    f"{length} tokens on {count} ranks: a ring has 2 or more ranks, and two equal chunks for each"
                )
    models: list[Row] = []
    for length in lengths:
        case = {"dim": dim, "heads": heads[0], "kv_heads": heads[1], "tokens": length, "dtype": "bfloat16"}
        yield from _measure(meter, case, ranks, models)
    yield from models


def steps_of(forward: float, backward: float, sent: Sequence[int], ranks: int) -> list[Step]:
    """Each pass's time, shared among its steps by their scores. `sent` is `Replay.sent` after both passes.

    The backward does a quarter of the rank's own scores first, and the rest last.
    """
    seconds = [forward / ranks] * ranks + [backward / ranks * share for share in (0.25, *[1] * (ranks - 1), 0.75)]
    sent = [*sent[: ranks - 1], 0, *sent[ranks - 1 :]]  # The forward's last step sends nothing.
    if ranks == 2:  # The keys have been round, and the sums are yet to start.
        sent.insert(-1, 0)
    return [Step(*step) for step in zip(seconds, sent, strict=True)]


def modelled_seconds(steps: Sequence[Step], speed: float, overlapped: bool) -> float:
    return sum((max if overlapped else sum)((step.seconds, step.sent / speed)) for step in steps)


def _measure(meter: Meter, case: dict[str, Any], ranks: Sequence[int], models: list[Row]) -> Iterator[Row]:
    """Adds the model's rows to `models`, which are printed apart."""
    torch.manual_seed(0)
    q, k, v, dout = (
        torch.randn(1, case["tokens"], case[name], case["dim"], dtype=torch.bfloat16, device=meter.device)
        for name in ("heads", "kv_heads", "kv_heads", "heads")
    )
    whole = _Passes(partial(ww.attention, causal=True), q, k, v, dout)
    backend, exact = ww.explain(*whole.leaves, causal=True).backend, (whole.out.detach(), *whole.backward())
    passes, sent, errors = {"1": whole}, {}, {}
    for count in ranks:
        shards = [[shard_of(x, 1, rank, count) for x in (k, v)] for rank in range(count)]
        errors[count], sent[count] = _check(q, dout, shards, exact)
        if errors[count] <= TOLERANCE:  # The last rank has the most to merge: all its queries, at every step.
            passes[str(count)] = _rank(Replay(count - 1, shards), q, shards[-1], dout)
    del exact
    seconds = {
        name: take_turns({who: partial(meter.wall_seconds, getattr(x, name)) for who, x in passes.items()})
        for name in PASSES
    }

    for name in PASSES:
        results = {backend: Result(True, value=1e3 * seconds[name]["1"], default=True)}
        yield Row("the whole, measured", f"{case['tokens']} tokens", case, name, "ms", results)
    for count in ranks:
        label, own_case = f"{case['tokens']} tokens, {count} ranks", case | {"ranks": count}
        for name in PASSES:
            ours = Result(True, "wrong", reason=f"a shard differs from the whole attention's by {errors[count]:.2g}")
            if str(count) in passes:
                ours = Result(True, value=1e3 * seconds[name][str(count)], error=errors[count], default=True)
            results = {backend: ours, "whole / ranks": Result(False, value=1e3 * seconds[name]["1"] / count)}
            yield Row("one rank, measured", label, own_case, name, "ms", results)
        if str(count) in passes:
            steps = steps_of(seconds["forward"][str(count)], seconds["backward"][str(count)], sent[count], count)
            models += _model_rows(label, own_case, steps, sum(seconds[name]["1"] for name in PASSES))


def _model_rows(label: str, case: dict[str, Any], steps: Sequence[Step], alone: float) -> Iterator[Row]:
    for measure, overlapped in (("full overlap", True), ("no overlap", False)):
        results = {
            f"{name}, {speed / 1e9:.0f} GB/s": Result(True, value=alone / modelled_seconds(steps, speed, overlapped))
            for name, speed in LINKS.items()
        }
        yield Row("speed-up of both passes: a model, not measured", label, case, measure, "x", results)


class _Passes:
    def __init__(self, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> None:
        self.leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        self.forward = partial(attend, *self.leaves)
        self.out = self.forward()
        self.backward = partial(torch.autograd.grad, self.out, self.leaves, dout, retain_graph=True)


def _rank(link: Replay, q: Tensor, kv: Sequence[Tensor], dout: Tensor) -> _Passes:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return Call(link, q, k, v, Options(right=0)).run()[0]

    q, dout = (shard_of(x, 1, link.rank, link.ranks) for x in (q, dout))
    return _Passes(attend, q, kv[0], kv[1], dout)


def _check(q: Tensor, dout: Tensor, shards: list[list[Tensor]], exact: Sequence[Tensor]) -> tuple[float, list[int]]:
    """Run every rank in turn. Returns the worst error in a shard of out, dq, dk or dv, and what a rank sends."""
    count, errors = len(shards), []
    sums = [[torch.zeros_like(x, dtype=torch.float32) for x in kv] for kv in shards]

    def compare(rank: int, got: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
        for x, whole in zip(got, wanted, strict=True):
            right = shard_of(whole, 1, rank, count).float()
            errors.append((x - right).norm() / right.norm())

    for rank in range(count):
        link = Replay(rank, shards, sums)
        own = _rank(link, q, shards[rank], dout)
        dq, *dkv = own.backward()
        compare(rank, (own.out.detach(), dq), exact[:2])
        for summed, part in zip(sums[rank], dkv, strict=True):
            summed.add_(part)
    for rank in range(count):
        compare(rank, sums[rank], exact[2:])
    return torch.stack(errors).max().item(), link.sent
