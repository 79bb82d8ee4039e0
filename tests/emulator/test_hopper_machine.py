"""The PTX emulator on small Gluon kernels: it agrees with the compiler and torch, and each of its checks can fail."""

import re

import pytest
import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from tests.emulator.emulation import emulating
from tests.emulator.faults import Deadlock, Fault, OutOfBounds, Race, Unknown
from warpwave.runtime import pipeline, renamed
from warpwave.runtime.launch import Box, Launch

pytestmark = pytest.mark.compiles


def launch(kernel, buffers, spec, boxes=(), options=(), **how):
    """Returns the PTX."""
    with emulating("sm90", **how) as emulator:
        emulator.bind(Launch(kernel, 1, (), spec, {"num_warps": 4, **dict(options)}, boxes))(0, *buffers)
    return emulator.kernels[0].asm["ptx"]


def box(x, block, swizzle=128):
    return Box(tuple(x.shape), x.stride(), tuple(block), gl.NVMMASharedLayout(swizzle, 8 * x.itemsize))


def small_integers(*shape):
    """Whose products are exact."""
    return torch.randint(-4, 5, shape).half()


@gluon.jit
def _fetched(descriptor, row=0, column=0):
    buffer = gl.allocate_shared_memory(descriptor.dtype, descriptor.block_shape, descriptor.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    mbarrier.expect(barrier, descriptor.block_type.nbytes)
    renamed.tma_load(descriptor, [row, column], barrier, buffer)
    mbarrier.wait(barrier, 0)
    mbarrier.invalidate(barrier)
    return buffer


@gluon.jit
def _places(out, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return out + rows[:, None] * COLUMNS + columns[None, :]


@gluon.jit
def products(a, a_turned, b, b_turned, out, N: gl.constexpr):
    SUMS: gl.constexpr = pipeline.accumulator(N)
    left, right = _fetched(a), _fetched(b)
    left_turned, right_turned = _fetched(a_turned).permute((1, 0)), _fetched(b_turned).permute((1, 0))
    total = hopper.warpgroup_mma(left, right_turned, gl.zeros([64, N], gl.float32, SUMS))
    total = hopper.warpgroup_mma(left_turned, right, total)
    total = hopper.warpgroup_mma(left_turned.load(pipeline.left_operand(N)), right, total)
    total = hopper.warpgroup_mma(left.load(pipeline.left_operand(N)), right_turned, total)
    gl.store(_places(out, 64, N, SUMS), total)


def run_products(swizzle, columns, **how):
    a, b, out = small_integers(64, 64), small_integers(64, columns), torch.empty(64, columns)
    inputs = (a, a.T.contiguous(), b, b.T.contiguous())
    text = launch(products, (*inputs, out), columns, tuple(box(x, x.shape, swizzle) for x in inputs), **how)
    assert f"m64n{columns}k16" in text
    assert torch.equal(out, 4 * a.float() @ b.float())


@pytest.mark.parametrize(
    ("swizzle", "columns"),
    [(64, 32), *(pytest.param(*x, marks=pytest.mark.slow) for x in ((32, 16), (32, 64), (64, 128), (128, 256)))],
)
def test_wgmma_takes_either_order_of_each_operand(swizzle, columns):
    """The compiler's own addresses, for the loads into registers, tie the swizzles of TMA and wgmma to the card's."""
    run_products(swizzle, columns)


def test_overwriting_an_operand_of_a_running_wgmma_is_caught():
    def edit(name, text):
        return re.sub(r"wgmma.mma_async.*\}, \{(%r\d+).*", r"\g<0> mov.b32 \1, 0;", text)

    with pytest.raises(Race, match="overwritten while a wgmma"):
        run_products(64, 32, edit=edit)


@gluon.jit
def logarithms_during_a_product(a, xs, logs, out, N: gl.constexpr):
    SUMS: gl.constexpr = pipeline.accumulator(N)
    left, at = _fetched(a), gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    started = hopper.warpgroup_mma(left, left, gl.zeros([64, N], gl.float32, SUMS), is_async=True)
    gl.store(logs + at, gl.log2(gl.load(xs + at)))
    gl.store(_places(out, 64, N, SUMS), hopper.warpgroup_mma_wait(0, deps=[started]))


def test_warps_that_branch_apart_while_a_wgmma_runs_meet_again():
    """`log2` branches for infinity, which two warps have. So does a forward whose bias is NaN on rows of padding."""
    a, x, logs, out = small_integers(64, 64), torch.rand(128) + 1, torch.empty(128), torch.empty(64, 64)
    x[32:96] = torch.inf
    launch(logarithms_during_a_product, (a, x, logs, out), 64, (box(a, a.shape),))
    assert torch.equal(out, a.float() @ a.float())
    torch.testing.assert_close(logs, x.log2())


@gluon.jit
def edges(source, stored, added, out, SIZE: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    buffer = _fetched(source, -3, 8)
    gl.store(_places(out, SIZE, SIZE, LAYOUT), buffer.load(LAYOUT))
    renamed.tma_store(stored, [5, 4], buffer)
    renamed.tma_add(added, [5, 4], buffer)
    tma.store_wait(0)


@pytest.mark.parametrize("swizzle", [32, *(pytest.param(x, marks=pytest.mark.slow) for x in (0, 64, 128))])
def test_tma_fills_with_zeros_and_clips(swizzle):
    source, out, whole = torch.randn(20, 28), torch.empty(32, 32), torch.randn(2, 40, 40)
    expected, block = whole.clone(), torch.zeros(32, 32)
    tensors = (source, whole[0, :25, :16], whole[1, :25, :16])
    launch(edges, (*tensors, out), 32, tuple(box(x, (32, 32), swizzle) for x in tensors))
    block[3:23, :20] = source[:, 8:]
    expected[0, 5:25, 4:16] = block[:20, :12]
    expected[1, 5:25, 4:16] += block[:20, :12]
    assert torch.equal(out, block)
    assert torch.equal(whole, expected)


@gluon.jit
def _producer(source, tiles, ring, FAULT: gl.constexpr):
    at = pipeline.start()
    for turn in range(3 if FAULT == "a block too few" else 4):
        pipeline.acquire(ring, at)
        pipeline.expect(ring, at, source.block_type.nbytes * (2 if FAULT == "too many bytes" else 1))
        renamed.tma_load(source, [64 * turn, 0], ring.full.index(at.slot), tiles.index(at.slot))
        at = pipeline.advance(ring, at)


@gluon.jit
def _consumer(result, tiles, staging, ring, FAULT: gl.constexpr):
    at = pipeline.start()
    for turn in range(4):
        tile, zeros = tiles.index(at.slot), gl.zeros([64, 64], gl.float32, pipeline.accumulator(64))
        if FAULT != "a late wait for the load":
            pipeline.wait(ring, at)
        square = hopper.warpgroup_mma(tile, tile, zeros, is_async=True)
        if FAULT == "a late wait for the load":
            pipeline.wait(ring, at)
        if FAULT == "an early release":
            pipeline.release(ring, at)
        square = hopper.warpgroup_mma_wait(1 if FAULT == "no wait for the product" else 0, deps=[square])
        if FAULT != "no wait for the store":
            tma.store_wait(0)
        staging.store(square.to(gl.float16))
        hopper.fence_async_shared()
        renamed.tma_store(result, [64 * turn, 0], staging)
        if FAULT != "an early release":
            pipeline.release(ring, at)
        at = pipeline.advance(ring, at)
    if FAULT != "no last wait":
        tma.store_wait(0)


@gluon.jit
def squares(source, result, FAULT: gl.constexpr):
    tiles, staging = pipeline.buffers(gl.float16, 2, 64, 64), pipeline.buffers(gl.float16, 1, 64, 64).index(0)
    ring = pipeline.ring(2, 1, 1)
    gl.warp_specialize(
        [(_consumer, (result, tiles, staging, ring, FAULT)), (_producer, (source, tiles, ring, FAULT))], [1], [24]
    )


def run_squares(fault="", rows=256, **how):
    x, out = small_integers(256, 64), torch.zeros(256, 64).half()
    launch(squares, (x[:rows], out), fault, (box(x, (64, 64)), box(out, (64, 64))), {"maxnreg": 128}, **how)
    x = x.view(4, 64, 64).float()
    assert torch.equal(out.view_as(x).float(), x @ x)


def test_a_sound_pipeline_is_right_in_any_order():
    for seed in range(8):
        run_squares(seed=seed)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("a late wait for the load", Race, "a TMA load .* writes"),
        ("an early release", Race, "a TMA load .* writes .* a wgmma of warp . reads"),
        ("no wait for the product", Race, "reads the result of a wgmma"),
        ("no wait for the store", Race, "warp . writes .* a TMA store of warp 0 reads"),
        ("no last wait", Race, "a TMA store may still be reading"),
        ("a block too few", Deadlock, r"pipeline.py:\d+\): .* phase 1 lacks 1 arrivals and 0 bytes"),
        ("too many bytes", Deadlock, "lacks 0 arrivals and 8192 bytes"),
    ],
)
def test_a_broken_pipeline_is_caught_in_any_order(fault, error, message):
    for seed in range(4):
        with pytest.raises(error, match=message):
            run_squares(fault, seed=seed)


SKIPPED_BY_WARP_0 = (
    "{ .reg .pred first; .reg .b32 thread; mov.u32 thread, %tid.x; setp.lt.u32 first, thread, 32; "
    r"@first bra $L__past; \g<0>\n$L__past:\n}"
)


@pytest.mark.parametrize(
    ("pattern", "replacement", "error", "message"),
    [
        (r"bar.sync\s+0, 128;", "", Race, "of shared memory"),
        (r"fence.proxy.async.*", "", Race, "a TMA store .* no proxy fence"),
        (r"bar.sync\s+0, 128;", "bar.sync 0, 160;", Deadlock, "at barrier 0"),
        (r"(setmaxnreg.dec\S+\s+)24", r"\g<1>64", Deadlock, "for registers"),
        (r"@%p\d+ mbarrier.init.*", "", Fault, "holds no mbarrier"),
        (r"wgmma.commit_group[^;]*;", SKIPPED_BY_WARP_0, Fault, "only some lanes of a warpgroup reach a wgmma"),
        (r"wgmma.wait_group[^;]*;", SKIPPED_BY_WARP_0, Fault, "only some lanes of a warpgroup reach a wgmma"),
        (r"(stmatrix\S+ \[%r\d+)[^\]]*", r"\1+30000", OutOfBounds, "of shared memory"),
        (r"cvt.rn.f16x2", "cvt.rn.relu.f16x2", Unknown, "no model of cvt.rn.relu"),
    ],
)
def test_a_fault_planted_in_the_ptx_is_caught(pattern, replacement, error, message):
    with pytest.raises(error, match=message):
        run_squares(edit=lambda name, text: re.sub(pattern, replacement, text))


@gluon.jit
def _signal(ring, FAULT: gl.constexpr):
    at = pipeline.start()
    for _turn in range(2):
        if FAULT != "no acquire":
            pipeline.acquire(ring, at)
        pipeline.publish(ring, at)
        at = pipeline.advance(ring, at)


@gluon.jit
def signals(FAULT: gl.constexpr):
    ring = pipeline.ring(1, 1, 1)
    gl.warp_specialize([(pipeline.skip, (ring, pipeline.start())), (_signal, (ring, FAULT))], [1], [24])


def test_a_barrier_that_can_outrun_its_waiter_is_caught_even_when_it_does_not():
    launch(signals, (), "", options={"maxnreg": 128})
    kinds = set()
    for seed in range(16):
        with pytest.raises((Race, Deadlock), match=r"two phases ahead|phase 2 lacks") as caught:
            launch(signals, (), "no acquire", options={"maxnreg": 128}, seed=seed)
        kinds.add(caught.type)
    assert kinds == {Race, Deadlock}, "the seed does not vary the order"


def test_a_descriptor_longer_than_its_tensor_is_caught():
    with pytest.raises(OutOfBounds, match="of source"):
        run_squares(rows=255)


@gluon.jit
def staged(source, out, FAULT: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    at = gl.arange(0, 512, LAYOUT)
    slots = gl.allocate_shared_memory(gl.float32, [2, 512], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    renamed.async_load(slots.index(0), source + at, at < 400)
    async_copy.commit_group()
    async_copy.wait_group(1 if FAULT == "no wait" else 0)
    tl.debug_barrier()
    gl.store(out + at, slots.index(1 if FAULT == "the other slot" else 0).load(LAYOUT))


def test_cp_async_is_masked_bounded_and_waited_for():
    source, out = torch.randn(400), torch.empty(512)
    launch(staged, (source, out), "")
    assert torch.equal(out, torch.cat([source, torch.zeros(112)]))
    with pytest.raises(OutOfBounds, match="of source"):
        launch(staged, (source[:399], out), "")
    with pytest.raises(OutOfBounds, match="of out"):
        launch(staged, (source, out[:511]), "")
    with pytest.raises(Race, match=r"a cp\.async of warp 0 writes"):
        launch(staged, (source, out), "no wait")


def test_shared_memory_starts_as_nan():
    out = torch.zeros(512)
    launch(staged, (torch.randn(400), out), "the other slot")
    assert out.isnan().all()
