"""The order of work, run through the interpreter with an H100's numbers: hopper's kernels cannot run without a card."""

import itertools
import random

import pytest
import torch

from tests.attn.oracle import random_qkv
from warpwave.attn import execute, operands, tuning
from warpwave.attn.operands import Divisor, Strides
from warpwave.attn.problem import NO_INDICES, Indices, Options
from warpwave.runtime import queues, versions
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from warpwave.attn.tiles import schedule  # noqa: E402


@triton.jit
def record_tiles(seen, sizes, order, OF_KEYS: tl.constexpr):
    work = schedule.first_work(order)
    while work < order.total:
        tile, head, kv_head = schedule.locate(work, None, order, sizes, 128, OF_KEYS)
        for i, value in ((0, tl.program_id(0)), (1, tile.batch), (2, head), (3, kv_head), (4, tile.first)):
            tl.store(seen + 5 * work + i, value)
        work = schedule.next_work(work, None, order)


@pytest.mark.skipif(not versions.interpreting(), reason="the kernel above is written for the interpreter")
@pytest.mark.parametrize("splits", [0, 1, 2])
@pytest.mark.parametrize(("batch", "length", "right"), [(2, 640, None), (2, 768, 0), (2, 385, 0), (1, 385, 0)])
def test_persistent_programs_take_every_tile_once_in_pairs_of_equal_work(batch, length, right, splits):
    inputs = random_qkv("cpu", batch=batch, q_len=length, heads=(6, 3))
    problem = execute.describe(*inputs, NO_INDICES, Options(right=right))
    spec = operands.spec_of(problem, tuning.Tiles(128, 128, 8, 2), [Strides(0, 0, 0)])
    sweep = operands.pass_of(problem, Target("nvidia", "sm90", "", units=4), spec, splits=splits, persistent=True)
    seen = torch.full((sweep.order.total, 5), -1, dtype=torch.int32)
    launch = Launch(record_tiles, sweep.grid, (operands.sizes_of(problem), sweep.order), splits > 0, {})
    queues.queue_of(seen.device).bind(launch)(0, seen)

    heads = 3 * splits or 6
    wanted = itertools.product(range(batch), range(heads), range(0, length, 128))
    assert sorted(seen[:, 1:].tolist()) == [[b, h, h * 3 // heads, first] for b, h, first in wanted]
    assert bool(sweep.order.paired) == (right == 0 and batch * heads % 2 == 0)
    if sweep.order.paired:
        assert torch.equal(seen[::2, 0], seen[1::2, 0])
        assert (seen[::2, 4] + seen[1::2, 4]).eq((length - 1) // 128 * 128).all()


def test_one_long_sequence_among_many_short_ones_wastes_no_grid():
    lengths = torch.tensor([1] * 500 + [32768])
    x = torch.empty(int(lengths.sum()), 1, 8)
    problem = execute.describe(x, x, x, Indices(q_lengths=lengths, kv_lengths=lengths), Options("thd"))
    real_tiles = int((lengths / 128).ceil().sum())
    assert real_tiles <= operands.table_slots(problem, problem.q, 128) <= real_tiles + 4


def test_division_by_multiplication_is_exact():
    rng = random.Random(0)
    for value in (1, 2, 3, 7, 132, 65537, 2**30, 2**31 - 1, *(rng.randint(1, 2**20) for _ in range(200))):
        by = Divisor.of(value)
        assert 2**31 <= by.factor < 2**32  # One width for every divisor, so that none compiles anew.
        for n in (0, value - 1, value, 2**31 - 1, (2**31 - 1) // value * value - 1, rng.randrange(2**31)):
            assert n * by.factor >> by.shift == n // value
