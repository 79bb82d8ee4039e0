"""Rings of any size in one process, a rank at a time, with the transport replaced."""

import contextlib
import inspect
import math
import random
import weakref
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import warpwave as ww
from tests.attn.parallel.cases import Case, documents, learned, rotary
from warpwave.attn.parallel import api
from warpwave.attn.parallel.sharding import joined, shard_of
from warpwave.attn.parallel.total import Total
from warpwave.attn.parallel.zigzag import Zigzag
from warpwave.attn.problem import Options
from warpwave.bench.ring import Replay


class Stopped(Exception):
    pass


class Lockstep:
    """A link for ranks that take turns in one process. It stops one whose neighbour has not got as far."""

    def __init__(self, rank, ranks, mail):
        self.rank, self.ranks, self.mail, self.posts = rank, ranks, mail, 0

    def post(self, parcels):
        self.posts += 1
        self.mail[self.rank, self.posts] = [x.clone() for parcel in parcels for x in parcel.held]
        if (received := self.mail.get(((self.rank - 1) % self.ranks, self.posts))) is None:
            raise Stopped
        for x, arrived in zip([x for parcel in parcels for x in parcel.coming], received, strict=True):
            x.copy_(arrived)
        return lambda: None


def stand_in(monkeypatch, link):
    monkeypatch.setattr(api, "Link", lambda group, device: link)
    monkeypatch.setattr(api, "agreeing", lambda group: contextlib.nullcontext({}))


def in_turns(case, ranks, monkeypatch):
    """The whole results. A rank that has to wait for its neighbour starts again at its next turn."""
    mail, results = {}, {}
    attend = partial(ww.parallel.attention, return_lse=True, backend="reference")
    while len(results) < ranks:
        for rank in sorted(set(range(ranks)) - set(results)):
            stand_in(monkeypatch, Lockstep(rank, ranks, mail))
            try:
                results[rank] = case.run(attend, partial(shard_of, rank=rank, ranks=ranks))
            except Stopped:
                continue
    parts = list(zip(*(results[rank] for rank in range(ranks)), strict=True))
    return [*map(joined, parts, case.axes()), *map(sum, parts[5:])]


@pytest.mark.parametrize("seed", range(40))
def test_random_calls_equal_one_process(seed, device, monkeypatch):
    draw = random.Random(seed)
    ranks, layout = draw.choice([1, 2, 3, 3, 5]), draw.choice(["bshd", "bhsd", "sbhd", "thd", "thd"])
    length, batch = 2 * ranks * draw.randint(1, 6), 1 if layout == "thd" else draw.randint(1, 3)
    ints = partial(torch.tensor, device=device)
    options = {
        "causal": True,
        "window": tuple(draw.choice([None, draw.randint(0, length)]) for _ in range(2)),
        "alibi": learned(device, 4, 0.3),
        "sinks": learned(device, 4),
        "softcap": 2.0,
        "rotary": rotary(device, length, 3, draw.random() < 0.5),
        "through_lse": True,
        "align": "top_left",
    }
    options = {name: value for name, value in options.items() if draw.random() < (0.7 if name == "causal" else 0.35)}
    if layout == "thd":  # Documents in any order, with gaps between some.
        cuts = sorted([0, length, *(draw.randint(0, length) for _ in range(draw.randint(0, 5)))])
        places = [(a, b - a - (b - a > 2 and draw.random() < 0.3)) for a, b in pairwise(cuts)]
        starts, lengths = zip(*draw.sample(places, len(places)), strict=True)
        options["seqs"] = ww.Sequences(lengths=ints(lengths), starts=ints(starts))
    elif draw.random() < 0.5:
        lengths = [draw.randint(2, length) for _ in range(batch)]
        options["seqs"] = ww.Sequences(
            lengths=ints(lengths), starts=ints([draw.randint(0, length - n) for n in lengths])
        )
    heads = (4, draw.choice([1, 2, 4]))
    case = Case(device, length, batch=batch, heads=heads, dims=(8, 5), dtype=torch.float32, layout=layout, **options)
    case.assert_right(in_turns(case, ranks, monkeypatch))


def test_with_no_sequences_everything_is_padding(device, monkeypatch):
    case = Case(device, 8, layout="thd", seqs=documents(device), sinks=learned(device, 4).detach())
    out, lse, *grads = in_turns(case, 2, monkeypatch)
    assert lse.isneginf().all()
    assert not any(x.any() for x in (out, *grads))


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_pieces_cover_each_visible_score_once_and_none_is_idle(ranks):
    zigzag, length = Zigzag(ranks, 3), 6 * ranks
    sides = [None, 0, 1, 2, 3, 4, 7, 100]

    def visible(ahead, left, right):
        return (ahead <= (math.inf if left is None else left)) & (-ahead <= (math.inf if right is None else right))

    position = torch.arange(length)
    held = [shard_of(position, 0, rank, ranks) for rank in range(ranks)]
    for left, right in [(left, right) for left in sides for right in (None, 0, 4)]:
        covered = torch.zeros(length, length, dtype=torch.int64)
        for rank, owner in [(rank, owner) for rank in range(ranks) for owner in range(ranks)]:
            for rows, keys, options in zigzag.pieces(rank, owner, Options(left=left, right=right)):
                queries, columns = held[rank][rows], held[owner][keys]
                ahead = position[: len(queries), None] + options.q_offset - position[: len(columns)] - options.kv_offset
                seen = visible(ahead, options.left, options.right)
                assert seen.any(0).all()
                assert seen.any(1).all()
                covered[queries[:, None], columns] += seen
        assert covered.equal(visible(position[:, None] - position, left, right).long())


class Gauge(TorchDispatchMode):
    """The most bytes that tensors made inside held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(results) if isinstance(x, torch.Tensor)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return results


def test_memory_does_not_grow_with_the_ranks():
    def peak(ranks):
        q, k, v = (x.requires_grad_() for x in Case("cpu", 16).qkv)
        with Gauge() as gauge:
            others = Replay(ranks - 1, [(k.detach(), v.detach())] * ranks)
            api.Call(others, q, k, v, Options(right=0, backend="reference")).run()[0].sum().backward()
        return gauge.peak

    assert 0 < peak(3) == peak(12)


@pytest.mark.parametrize("dim", [64, 20])
def test_the_merge_kernel_equals_ww_merge(dim, device, launched):
    pytest.importorskip("triton")
    totals = [Total((2, 45, 3, dim), torch.empty(0, device=device).device, fused) for fused in (True, False)]
    for rows, size in ((slice(0, 40), 1), (slice(3, 45), 1), (slice(7, 8), 1e8), (slice(0, 45), 50)):
        out = torch.randn(2, rows.stop - rows.start, 3, dim).to(device, torch.bfloat16)
        lse = torch.randn(2, 3, rows.stop - rows.start, device=device) * size
        lse[torch.rand_like(lse) < 0.4] = -math.inf
        for total in totals:
            total.add(rows, out.masked_fill(lse.isneginf().mT[..., None], math.nan), lse)
    assert launched == ["merge_piece"] * 4
    assert totals[1].lse.isneginf().any()
    torch.testing.assert_close(*((total.out, total.lse) for total in totals))


@pytest.mark.gpu
def test_nothing_is_read_on_the_host(monkeypatch):
    monkeypatch.delenv("WARPWAVE_CHECK", raising=False)
    q, k, v = (x.requires_grad_() for x in Case("cuda", 64, layout="thd", seqs=documents("cuda", 64)).qkv)
    others, seqs = Replay(1, [(k.detach()[None], v.detach()[None])] * 3), documents("cuda", 70, 100)
    more = {"rotary": rotary("cuda", 100, 8), "sinks": learned("cuda", 4)}
    torch.cuda.set_sync_debug_mode("error")
    try:
        call = api.Call(others, q, k, v, Options("thd", right=0, backend="reference"), seqs, **more)
        facts = call.facts()
        call.run()[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert facts["seqs"] == "2 sequences"
    assert q.grad.any()


def test_the_arguments_are_those_of_attention_and_a_group():
    ours, theirs = (inspect.signature(f).parameters for f in (ww.parallel.attention, ww.attention))
    assert {name: x.default for name, x in ours.items()} == {"group": None} | {n: x.default for n, x in theirs.items()}


X, PACKED = torch.zeros(1, 8, 2, 8), {"layout": "thd", **dict.fromkeys("qkv", torch.zeros(8, 2, 8))}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dropout": 0.1}, NotImplementedError, "does not take dropout"),
        ({"bias": X}, NotImplementedError, "does not take bias"),
        ({"mask": print}, NotImplementedError, "does not take mask"),
        ({"score_mod": print}, NotImplementedError, "does not take score_mod"),
        ({"kv_seqs": documents("cpu", 3)}, NotImplementedError, "does not take kv_seqs"),
        ({"q": X[:, :4]}, NotImplementedError, "q has 4 tokens and k has 8"),
        ({"q": None}, TypeError, "must be tensors, not NoneType"),
        (dict.fromkeys("qkv", X[:, :7]), ValueError, "q has 7 tokens.*parallel.shard"),
        ({"backend": "hopper"}, NotImplementedError, "'hopper' cannot run"),
        ({"sinks": torch.zeros(3)}, ValueError, "sinks has shape"),
        ({"rotary": rotary("cpu", 15, 4)}, ValueError, "15"),
        (PACKED, ValueError, "needs seqs"),
        (PACKED | {"seqs": documents("cpu", 9, 8)}, ValueError, "sequence 1 .* 16 rows"),
        (PACKED | {"seqs": documents("cpu", 9, 7), "rotary": rotary("cpu", 8, 4)}, ValueError, "a sequence has 9"),
        (PACKED | {"seqs": documents("cpu", 9, 7), "alibi": torch.ones(2, 2)}, NotImplementedError, "alibi of shape"),
    ],
)
def test_bad_input_raises_before_anything_is_sent(arguments, error, message, monkeypatch):
    mail = {}
    stand_in(monkeypatch, Lockstep(0, 2, mail))
    with pytest.raises(error, match=message):
        ww.parallel.attention(**dict.fromkeys("qkv", X) | arguments)
    assert not mail


def test_groups_and_axes_are_checked(monkeypatch):
    with pytest.raises(RuntimeError, match="init_process_group"):
        ww.parallel.shard(X, 1)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    with pytest.raises(TypeError, match="group must be a ProcessGroup or None, not list"):
        ww.parallel.attention(X, X, X, group=[0, 1])
    monkeypatch.setattr(dist, "get_rank", lambda group: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    with pytest.raises(ValueError, match="dim is 4"):
        ww.parallel.shard(X, 4)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    with pytest.raises(ValueError, match="on cpu, which group has no backend for: it has cuda:nccl"):
        ww.parallel.attention(X, X, X)
