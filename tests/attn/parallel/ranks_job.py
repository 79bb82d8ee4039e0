"""Run by test_processes.py as `ranks_job.py FOLDER JOB RANK...`: four gloo processes on loopback go through a job.

A check asserts only after its last transfer, so that one rank's failure leaves no other waiting.
"""

import datetime
import faulthandler
import json
import math
import multiprocessing
import os
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import warpwave as ww
from tests.attn.parallel.cases import Case, documents, learned, rotary
from warpwave.attn.parallel.link import Link, Parcel
from warpwave.attn.reference import Reference

RANKS = 4
KERNEL_CASES = ("causal", "full", "packed", "varied")


def kernel_case(name, device, interpreted=False):
    """Each adds one variant of the kernels, which keeps a GPU's compiles few. Chunks end inside tiles."""
    length, batch, heads = (8 * 7, 1, (2, 1)) if interpreted else (8 * (147 if device == "cuda" else 19), 2, (4, 2))
    dim = 128 if device == "cuda" else 64
    shape = {"heads": heads, "dims": (dim, dim), "dtype": torch.float16 if interpreted else torch.bfloat16}
    if name == "packed":
        seqs = documents(device, 1, length // 3, 0, 3, length // 2)
        return Case(device, length, layout="thd", causal=True, seqs=seqs, **shape)
    if name == "varied":
        slopes, sinks = learned(device, heads[0], 0.05).detach(), learned(device, heads[0])
        more = {"alibi": slopes, "sinks": sinks, "softcap": 5.0, "through_lse": True}
        return Case(device, length, batch=batch, window=(length // 5, 7), **more, **shape)
    return Case(device, length, batch=batch, causal=name == "causal", **shape)


def assert_ring_is_right(case, group, backend="reference", wrap=lambda attend: attend):
    attend = partial(ww.parallel.attention, group=group, backend=backend, return_lse=True)
    own = case.run(wrap(attend), partial(ww.parallel.shard, group=group))
    got = [ww.parallel.gather(x, dim, group=group) for x, dim in zip(own, case.axes(), strict=False)]
    got += [Link(group, x.device).summed(x) for x in own[5:]]
    assert all(x.is_contiguous() for x in own[:2])
    if dist.get_rank(group) == 0:
        case.assert_right(got)


def values(name, backend, ranks, device, groups):
    interpreted = device == "cpu" and backend != "reference"
    if not (interpreted and ranks == 2 and dist.get_rank() % 2):  # The interpreter is slow, so one pair sits out.
        assert_ring_is_right(kernel_case(name, device, interpreted), groups[ranks], backend)


def alone(backend, device, groups):
    """Each process takes another case, so on a GPU they share the compiles out."""
    assert_ring_is_right(kernel_case(KERNEL_CASES[dist.get_rank()], device), groups[1], backend)


def nccl_carries_a_parcel_from_a_rank_to_itself(device, groups):
    """NCCL refuses two ranks on one GPU."""
    group = dist.new_group([0], backend="nccl")
    if dist.get_rank() == 0:
        sent = [torch.randn(2, 999, 8, device=device).to(dtype) for dtype in (torch.bfloat16, torch.float32)]
        parcels = [Parcel([x.clone()], 0, gradients=False) for x in sent]
        Link(group, sent[0].device).post(parcels)()
        assert all(parcel.coming[0].equal(x) for parcel, x in zip(parcels, sent, strict=True))


def every_option(device):
    seqs = ww.Sequences(lengths=torch.tensor([29, 0, 40], device=device), starts=torch.tensor([6, 3, 0], device=device))
    more = {"alibi": learned(device, 4), "sinks": learned(device, 4), "rotary": rotary(device, 40, 4), "softcap": 3.0}
    shape = {"batch": 3, "dims": (16, 8), "dtype": torch.float32, "layout": "bhsd"}
    return Case(device, 40, causal=True, window=(17, None), scale=-0.3, seqs=seqs, through_lse=True, **more, **shape)


def check_every_option_at_once_equals_one_process(device, groups):
    for group in (groups[2], None):
        assert_ring_is_right(every_option(device), group)


def check_no_tokens(device, groups):
    assert_ring_is_right(Case(device, 0, causal=True), None)


def check_staging_through_the_host(device, groups):
    real = Link.__init__

    def staged(self, *arguments):
        real(self, *arguments)
        self._staged = True

    with mock.patch.object(Link, "__init__", staged):
        assert_ring_is_right(every_option(device), None)


def check_activation_checkpointing(device, groups):
    def plain(attend):
        return partial(checkpoint, attend, use_reentrant=False)

    assert_ring_is_right(every_option(device), None, wrap=plain)
    attend, grads = partial(ww.parallel.attention, causal=True, backend="reference"), []
    qkv = [ww.parallel.shard(x, 1) for x in Case(device, 24).qkv]
    for call in (attend, partial(checkpoint, attend, use_reentrant=True)):
        leaves = [x.detach().requires_grad_() for x in qkv]
        call(*leaves).sum().backward()
        grads.append([x.grad for x in leaves])
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def check_autocast(device, groups):
    q, k, v = (ww.parallel.shard(x, 1).requires_grad_() for x in Case(device, 24, dtype=torch.bfloat16).qkv)
    wanted = ww.parallel.attention(q, k, v, causal=True, backend="reference")
    wanted_grads = torch.autograd.grad(wanted.sum(), (q, k, v))
    mixed = [q.float(), k.float(), v]
    with torch.autocast(device, torch.bfloat16):
        out = ww.parallel.attention(*mixed, causal=True, backend="reference")
        grads = torch.autograd.grad(out.sum(), mixed)
    assert out.dtype == torch.bfloat16
    assert out.equal(wanted)
    assert [x.dtype for x in grads] == [x.dtype for x in mixed]
    assert all(x.bfloat16().equal(y) for x, y in zip(grads, wanted_grads, strict=True))


def check_torch_compile_runs_it_between_graphs(device, groups):
    def compiled(attend):
        return torch.compile(lambda q, k, v, **options: attend(q + 0, k, v, **options), backend="eager")

    assert_ring_is_right(Case(device, 24, causal=True, dtype=torch.float32), groups[2], wrap=compiled)


def check_shard_and_gather(device, groups):
    rank, ids = dist.get_rank(), torch.arange(16, device=device).expand(2, -1)
    own, of_pair = ww.parallel.shard(ids, 1), ww.parallel.shard(ids, -1, group=groups[2])
    whole, flags = ww.parallel.gather(own, -1), ww.parallel.gather(own % 3 == 0, 1)
    x = own.float().requires_grad_()
    (ww.parallel.gather(x, 1) * ids * (rank + 1)).sum().backward()
    assert own[0].tolist() == [2 * rank, 2 * rank + 1, 14 - 2 * rank, 15 - 2 * rank]
    assert of_pair[0].tolist() == ([0, 1, 2, 3, 12, 13, 14, 15] if rank < 2 else [*range(4, 12)])
    assert whole.equal(ids)
    assert flags.equal(ids % 3 == 0)
    assert x.grad.equal(own * (1.0 + 2 + 3 + 4))


def check_any_dtype_is_gathered_whole(device, groups):
    """Files of token ids are often in uint16."""
    dtypes = (torch.uint16, torch.int16, torch.bool, torch.float8_e4m3fn, torch.float64, torch.complex64)
    wholes = [torch.arange(48).view(3, 16).to(dtype).T for dtype in dtypes] + [torch.zeros(0, 3), torch.zeros(8, 0)]
    with torch.inference_mode():
        found = [ww.parallel.gather(ww.parallel.shard(x, np.int64(0)), np.int64(-2)) for x in wholes]
    assert [(x.dtype, x.shape, x.tolist()) for x in found] == [(x.dtype, x.shape, x.tolist()) for x in wholes]


def check_function_transforms_are_refused(device, groups):
    x = torch.zeros(1, 8, 2, 8)
    for call in (lambda q: ww.parallel.attention(q, x, x).sum(), lambda q: ww.parallel.gather(q, 1).sum()):
        for transform in (torch.vmap, torch.func.grad):
            with pytest.raises(NotImplementedError, match=r"vmap or torch\.func"):
                transform(call)(x)


def check_transfers_arrive_while_kernels_run(device, groups):
    """Inside each call of the backend, and with no wait on the transfer, its buffers fill with the neighbour's data."""
    events, coming, real_post = [], [], Link.post

    def post(self, parcels):
        coming[:] = [x.fill_(math.nan) for parcel in parcels for x in parcel.coming]
        wait = real_post(self, parcels)
        events.append(" + ".join(f"{x.held[0].dtype} x {x.held[0].shape[2]}" for x in parcels))
        return lambda: (events.append("wait"), coming.clear(), wait())

    def watched(real):
        def kernel(*arguments):
            deadline = time.monotonic() + 10
            while (missing := any(x.isnan().any() for x in coming)) and time.monotonic() < deadline:
                time.sleep(0.001)
            events.append("stalled" if missing else "kernel")
            return real(*arguments)

        return kernel

    case, kernels = Case("cpu", 32, causal=True), {x: watched(getattr(Reference, x)) for x in ("forward", "backward")}
    with mock.patch.object(Link, "post", post), mock.patch.multiple(Reference, **kernels):
        case.run(partial(ww.parallel.attention, backend="reference", return_lse=True), ww.parallel.shard)
    keys, sums = "torch.float16 x 2", "torch.float32 x 2"  # Of the 4 heads of q, only the 2 of k and v travel.
    forward = [keys, "kernel", "kernel", "wait", *[keys, "kernel", "wait"] * 2, "kernel"]
    backward = [x for sent in (keys, keys, f"{keys} + {sums}", sums, sums) for x in (sent, "kernel", "wait")]
    assert events == forward + backward


def check_every_rank_has_the_same_work_at_every_step(device, groups):
    """Counts the scores that each call of the backend is asked for."""
    steps, real_post, real_blocks = [], Link.post, Reference._blocks

    def post(self, parcels):
        wait = real_post(self, parcels)
        return lambda: (wait(), steps.append(0))

    def blocks(*arguments):
        for block in real_blocks(*arguments):
            steps[-1] += int(block.scores.isfinite().sum())
            yield block

    steps.append(0)
    with mock.patch.object(Link, "post", post), mock.patch.object(Reference, "_blocks", blocks):
        attend = partial(ww.parallel.attention, backend="reference", return_lse=True)
        Case(device, 80, heads=(1, 1), causal=True).run(attend, ww.parallel.shard)
    everyone = [x.tolist() for x in Link(None, torch.device("cpu")).from_all(torch.tensor(steps))]
    assert everyone == [steps] * RANKS
    assert sum(steps) * RANKS == 2 * (80 * 81 // 2)  # Each visible score once in each pass.


def check_ranks_that_disagree_all_get_an_error(device, groups):
    def attend(length=8, heads=2, dtype=torch.float16, grad=False, **options):
        x = torch.zeros(1, length, heads, 8, device=device, dtype=dtype, requires_grad=grad)
        return ww.parallel.attention(options.pop("q", x), x, x, backend="reference", **options)

    def lengths(n):
        return {"seqs": ww.Sequences(lengths=torch.tensor([n], device=device))}

    odd_one_out, messages = dist.get_rank() == 2, {}
    for wanted, own, others in [
        ("shape of q: rank 0 of the group has (1, 8, 2, 8), and rank 2 has (1, 10, 2, 8)", {"length": 10}, {}),
        ("disagree on the shape of q", {"heads": 1}, {}),
        ("disagree on dtype", {"dtype": torch.bfloat16}, {}),
        ("disagree on causal or window", {"causal": True}, {}),
        ("disagree on seqs", lengths(5), lengths(6)),
        ("disagree on whether gradients", {"grad": True}, {}),
        ("q has 7 tokens", {"length": 7}, {}),
        ("does not take dropout", {"dropout": 0.1}, {}),
        ("must be tensors, not NoneType", {"q": None}, {}),
        ("disagree on rotary", {"rotary": rotary(device, 32, 4, True)}, {"rotary": rotary(device, 32, 4)}),
    ]:
        with (
            mock.patch.dict(os.environ, WARPWAVE_CHECK="1"),
            pytest.raises((TypeError, ValueError, NotImplementedError)) as raised,
        ):
            attend(**(own if odd_one_out else others))
        messages[wanted] = str(raised.value)
    with pytest.raises(ValueError, match="disagree on x"):
        ww.parallel.gather(torch.zeros(2 + 2 * odd_one_out, device=device), 0)
    with pytest.raises((TypeError, ValueError), match="x must be a tensor"):
        ww.parallel.gather([] if odd_one_out else torch.zeros(2, device=device), 0)
    with pytest.raises(ValueError, match="disagree on the call"):
        attend() if odd_one_out else ww.parallel.gather(torch.zeros(2, device=device), 0)
    assert not attend().any()  # The group is still in step.
    assert all(wanted in message for wanted, message in messages.items()), messages


def check_ranks_that_agree_exchange_only_a_checksum(device, groups):
    x = torch.ones(1, 8, 2, 8)
    with mock.patch.object(dist, "all_gather_object") as exchange:
        assert ww.parallel.attention(x, x, x, backend="reference").allclose(x)
    exchange.assert_not_called()


def check_a_length_that_does_not_divide_and_a_foreign_group_are_refused(device, groups):
    with pytest.raises(ValueError, match="20 tokens along dim 1, and 4 ranks need a multiple of 8; pad it to 24"):
        ww.parallel.shard(torch.zeros(1, 20), 1)
    with pytest.raises(ValueError, match="not a member of group"):
        ww.parallel.shard(torch.zeros(8), 0, group=groups["foreign"])


def check_a_model_gets_the_gradients_of_one_process(device, groups):
    """By the manual's recipe, on packed documents."""
    embed, project, head = model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 64), nn.Linear(32, 50))
    ids, options = torch.randint(50, (48,)), {"seqs": documents(device, 5, 30, 13), "rotary": rotary(device, 30, 4)}
    targets = nn.functional.pad(ids[1:], (0, 1), value=-100)

    def gradients(attend, own):
        q, k, v = project(embed(own(ids))).unflatten(1, (8, 8)).split([4, 2, 2], 1)
        out = attend(q, k, v, layout="thd", causal=True, backend="reference", **options)
        loss = (
            nn.functional.cross_entropy(head(out.flatten(1)), own(targets), reduction="sum") / (targets != -100).sum()
        )
        return torch.autograd.grad(loss, list(model.parameters()))

    parts = gradients(ww.parallel.attention, partial(ww.parallel.shard, dim=0))
    for part in parts:
        dist.all_reduce(part)
    torch.testing.assert_close(parts, gradients(ww.attention, lambda x: x), rtol=1e-5, atol=1e-7)


def check_the_manual(device, groups):
    page, names = (Path(__file__).parents[3] / "docs/parallel.md").read_text(), {}
    with (
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch("torch.cuda.is_available", return_value=False),
        mock.patch.dict(os.environ, WARPWAVE_BACKEND="reference"),
    ):
        for example in page.split("```python\n")[1:]:
            exec(example.partition("```")[0], names)
    assert names["q"].grad.any()
    assert names["whole"].shape[1] == RANKS * names["out"].shape[1]


def rings(backend, sizes, names=KERNEL_CASES):
    return {f"{backend}, {n} ranks, {name}": partial(values, name, backend, n) for n in sizes for name in names}


def every_size(backend):
    return {f"{backend}, 1 rank": partial(alone, backend), **rings(backend, (2, 4))}


CHECKS = {name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")}
ON_A_GPU = ("every_option_at_once_equals_one_process", "shard_and_gather", "ranks_that_disagree_all_get_an_error")
JOBS = {
    "reference": {**every_size("reference"), **CHECKS},
    "interpreter": {**rings("portable", [4], ["causal", "packed"]), **rings("portable", [2], ["full", "varied"])},
    "portable": {
        **every_size("portable"),
        **{name: CHECKS[name] for name in ON_A_GPU},
        "nccl": nccl_carries_a_parcel_from_a_rank_to_itself,
    },
    "hopper": every_size("hopper"),
}
GPU_JOBS = ("portable", "hopper")


def serve(rank, folder, job):
    faulthandler.dump_traceback_later(300, exit=True)  # A rank that hangs says where, and ends.
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=patience)
    # A pair's ranks differ from their ranks in the world.
    pairs = [dist.new_group(members, patience) for members in ([0, 2], [1, 3])]
    singles = [dist.new_group([member], patience) for member in range(RANKS)]
    groups = {1: singles[rank], 2: pairs[rank % 2], 4: None, "foreign": pairs[1 - rank % 2]}
    with (folder / f"{rank}.jsonl").open("w") as report:
        for name, check in JOBS[job].items():
            torch.manual_seed(0)
            failure, start = None, time.monotonic()
            try:
                check("cuda" if job in GPU_JOBS else "cpu", groups)
            except (Exception, pytest.fail.Exception):
                failure = traceback.format_exc()
            print(json.dumps([name, failure]), file=report, flush=True)
            print(f"rank {rank}, {name}: {time.monotonic() - start:.1f} s", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, job, *numbers = sys.argv[1:]
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    fork = multiprocessing.get_context("fork")
    others = [fork.Process(target=serve, args=(int(rank), Path(folder), job), daemon=True) for rank in numbers[1:]]
    for process in others:
        process.start()
    serve(int(numbers[0]), Path(folder), job)
    for process in others:
        process.join()
