"""`warpwave bench ring`: one rank of a causal ring, timed on one GPU, and a model of the scaling built on that."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

import warpwave as ww
from warpwave.attn.parallel.api import Call
from warpwave.attn.parallel.link import Parcel
from warpwave.attn.parallel.sharding import shard_of
from warpwave.attn.problem import Options
from warpwave.bench.cases import Case, Inputs
from warpwave.bench.check import expected, tile_error, verdict
from warpwave.bench.meter import Meter, take_turns
from warpwave.bench.results import Result, Row

LINKS = {"PCIe 4 x16": 25e9, "NVLink 4": 360e9}
"""Bytes a second in each direction. Assumed, not measured: four fifths of the nominal 31.5 and 450 GB/s."""
PASSES = ("forward", "backward")
RESULTS = ("out", "dq", "dk", "dv")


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


class RingBench:
    """By default the heads are those of Llama-3-8B. `model` uses what `measured` found."""

    def __init__(
        self,
        meter: Meter,
        lengths: Sequence[int],
        ranks: Sequence[int],
        heads: tuple[int, int] = (32, 8),
        dim: int = 128,
    ) -> None:
        for length, count in product(lengths, ranks):
            if length % (2 * count):
                raise ValueError(f"{count} ranks need a multiple of {2 * count} tokens, not {length}")
        self._meter, self._lengths, self._ranks, self._heads, self._dim = meter, lengths, ranks, heads, dim
        self._alone: dict[int, float] = {}  # the seconds of both passes on one GPU, by length
        self._steps: dict[tuple[int, int], list[Step]] = {}  # by length and ranks

    def measured(self) -> Iterator[Row]:
        for length in self._lengths:
            yield from self._measure(length)

    def model(self) -> Iterator[Row]:
        for ((length, count), steps), overlapped in product(self._steps.items(), (True, False)):
            results = {
                f"{name}, {speed / 1e9:.0f} GB/s": Result(
                    True, value=self._alone[length] / modelled_seconds(steps, speed, overlapped)
                )
                for name, speed in LINKS.items()
            }
            measure = "full overlap" if overlapped else "no overlap"
            yield Row(
                "speed-up of both passes: a model, not measured", *self._case(length, count), measure, "x", results
            )

    def _measure(self, length: int) -> Iterator[Row]:
        """A ring of 1 stands for `ww.attention` on the whole."""
        inputs = self._inputs(length)
        passes = {1: _Passes(partial(ww.attention, causal=True), *inputs)}
        backend = ww.explain(*passes[1].leaves, causal=True).backend
        whole = (passes[1].out.detach(), *passes[1].backward())
        verdicts, sent = {1: _check_whole(inputs, whole)}, {}
        for count in self._ranks if verdicts[1].status == "ok" else ():
            shards = [[shard_of(x, 1, rank, count) for x in (inputs.k, inputs.v)] for rank in range(count)]
            verdicts[count], sent[count] = _check_ring(inputs, shards, whole)
            # The last rank has the most to merge: all its queries, at every step.
            passes[count] = _rank(Replay(count - 1, shards), inputs, shards[-1])
        seconds = self._seconds({count: x for count, x in passes.items() if verdicts[count].status == "ok"})

        for count, name in product(verdicts, PASSES):
            results = {backend: verdicts[count]}
            if count in seconds:
                results[backend] = replace(verdicts[count], value=1e3 * seconds[count][name], default=True)
            if count > 1:
                results["whole / ranks"] = Result(False, value=1e3 * seconds[1][name] / count)
            section = "one rank, measured" if count > 1 else "the whole, measured"
            yield Row(section, *self._case(length, count), name, "ms", results)
        for count, own in seconds.items():
            if count == 1:
                self._alone[length] = sum(own.values())
            else:
                self._steps[length, count] = steps_of(own["forward"], own["backward"], sent[count], count)

    def _inputs(self, length: int) -> Inputs:
        device, (heads, kv_heads) = self._meter.device, self._heads
        draw = partial(
            torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=torch.bfloat16
        )
        return Inputs(*(draw(1, length, count, self._dim) for count in (heads, kv_heads, kv_heads, heads)))

    def _seconds(self, passes: dict[int, "_Passes"]) -> dict[int, dict[str, float]]:
        """By the ring's size, and then by pass."""
        found = {
            name: take_turns({str(n): partial(self._meter.wall_seconds, getattr(x, name)) for n, x in passes.items()})
            for name in PASSES
        }
        return {count: {name: found[name][str(count)] for name in PASSES} for count in passes}

    def _case(self, length: int, count: int) -> tuple[str, dict[str, Any]]:
        heads, kv_heads = self._heads
        case = {"dim": self._dim, "heads": heads, "kv_heads": kv_heads, "tokens": length, "ranks": count}
        return f"{length} tokens" + (f", {count} ranks" if count > 1 else ""), case | {"dtype": "bfloat16"}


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


class _Passes:
    def __init__(self, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> None:
        self.leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        self.forward = partial(attend, *self.leaves)
        self.out = self.forward()
        self.backward = partial(torch.autograd.grad, self.out, self.leaves, dout, retain_graph=True)


def _rank(link: Replay, inputs: Inputs, kv: Sequence[Tensor]) -> _Passes:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return Call(link, q, k, v, Options(right=0)).run()[0]

    q, dout = (shard_of(x, 1, link.rank, link.ranks) for x in (inputs.q, inputs.grad_out))
    return _Passes(attend, q, kv[0], kv[1], dout)


def _check_whole(inputs: Inputs, results: Sequence[Tensor]) -> Result:
    """Against float32, on the last head of k and v and its queries. The rest must be finite."""
    (_, length, heads, dim), group = inputs.q.shape, inputs.q.shape[2] // inputs.k.shape[2]

    def sample(x: Tensor) -> Tensor:
        return x[0, :, -group:] if x.shape[2] == heads else x[0, :, -1:]

    repeated = Inputs(*(sample(x).expand(-1, group, -1) for x in inputs))
    out, dq, *dkv = expected(Case((length,), group, dim, True, inputs.q.dtype), repeated)
    wanted = (out, dq, *(x.sum(1, keepdim=True) for x in dkv))
    errors = [
        (tile_error(sample(x), right) if x.isfinite().all() else math.inf, name)
        for name, x, right in zip(RESULTS, results, wanted, strict=True)
    ]
    return verdict(True, *max(errors)[::-1])


def _check_ring(inputs: Inputs, shards: list[list[Tensor]], whole: Sequence[Tensor]) -> tuple[Result, list[int]]:
    """Run every rank in turn, against its shard of the `whole` results. Also returns what a rank sends."""
    count, errors = len(shards), []
    sums = [[torch.zeros_like(x, dtype=torch.float32) for x in kv] for kv in shards]

    def compare(rank: int, got: Sequence[Tensor], part: slice) -> None:
        for name, x, right in zip(RESULTS[part], got, whole[part], strict=True):
            errors.append((tile_error(x, shard_of(right, 1, rank, count)[0].float()), name))

    for rank in range(count):
        link = Replay(rank, shards, sums)
        own = _rank(link, inputs, shards[rank])
        dq, *dkv = own.backward()
        compare(rank, (own.out.detach(), dq), slice(2))
        for summed, part in zip(sums[rank], dkv, strict=True):
            summed.add_(part)
    for rank in range(count):
        compare(rank, sums[rank], slice(2, None))
    return verdict(True, *max(errors)[::-1]), link.sent
