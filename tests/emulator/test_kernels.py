"""The emulator against torch, through Triton and LLVM: small kernels that between them use most kinds of instruction.

The compiler was written for the cards, so where its output gives the right answer here, our model agrees with it.
"""

import pytest
import torch
import triton
import triton.language as tl

from tests.emulator import formats
from tests.emulator.assembly import Chip
from tests.emulator.cases import ADDRESSING, TARGETS, on_target
from warpwave.runtime import versions

pytestmark = [pytest.mark.slow, pytest.mark.compiles]
FAMILIES = [arch for arch in TARGETS if arch != "gfx1151"]
BOTH_VENDORS = [*FAMILIES, "sm90"]


def launch(arch, kernel, grid, *arguments, addressing="buffer", **options):
    """Returns the assembly."""
    with on_target(arch, addressing) as emulator:
        compiled = kernel.warmup(*arguments, grid=grid, **options)
    emulator.dispatch(compiled, grid, arguments, None)
    return compiled.asm["ptx" if arch == "sm90" else "amdgcn"]


@triton.jit
def _store_rows(out, rows, at, N: tl.constexpr):
    for n in tl.static_range(len(rows)):
        tl.store(out + n * N + at, rows[n])


@triton.jit
def integers(xs, ys, out, N: tl.constexpr, SCALAR: tl.constexpr):
    at = tl.program_id(0) if SCALAR else tl.arange(0, N)
    x, y = tl.load(xs + at), tl.load(ys + at)
    rows = (x + y, x - y, x * y, x // y, x % y, x >> (y & 7), x << (y & 7), ~x & y ^ 5, tl.abs(x), x >> 2 & 15)
    rows += (tl.maximum(x, y), tl.where(x < y, x, 3), tl.minimum(tl.maximum(x, -9), 9))
    _store_rows(out, rows, at, N)


@pytest.mark.parametrize("arch", BOTH_VENDORS)
@pytest.mark.parametrize(("dtype", "scalar"), [("int8", 0), ("int16", 0), ("int32", 1), ("int64", 0), ("int64", 1)])
def test_integers(arch, dtype, scalar):
    dtype, n = getattr(torch, dtype), 128 if scalar else 512
    x, y = torch.randint(-torch.iinfo(dtype).max, torch.iinfo(dtype).max, (2, n), dtype=dtype)
    y = (y >> torch.randint(8 * dtype.itemsize, (n,), dtype=dtype)) | 1
    out = torch.empty(13, n, dtype=dtype)
    launch(arch, integers, (n if scalar else 1,), x, y, out, n, scalar, num_warps=1 if scalar else 4)
    rows = (x + y, x - y, x * y, x.div(y, rounding_mode="trunc"), x.fmod(y), x >> (y & 7), x << (y & 7), ~x & y ^ 5)
    rows += (x.abs(), x >> 2 & 15, x.maximum(y), x.where(x < y, 3), x.clamp(-9, 9))
    torch.testing.assert_close(out, torch.stack(rows))


@triton.jit
def floats(xs, ys, out, N: tl.constexpr):
    at = tl.arange(0, N)
    x, y = tl.load(xs + at), tl.load(ys + at)
    a, b = x.to(tl.float32), y.to(tl.float32)
    rows = (x + y, x * y, tl.maximum(x, -y), tl.where(x < y, tl.abs(x), y), a / b, tl.exp(a), tl.log(tl.abs(a)))
    rows += (tl.sqrt(tl.abs(a)), tl.floor(a), tl.sin(a), tl.erf(a), (a * 9).to(tl.int32), (a * 9).to(tl.int64))
    rows += (a.to(tl.float16), a.to(tl.bfloat16), (a * 9).to(tl.int8).to(tl.float16))
    _store_rows(out, rows, at, N)


@pytest.mark.parametrize("arch", BOTH_VENDORS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_floats(arch, dtype):
    x, y = 2 * torch.randn(2, 512, dtype=dtype)
    out, a, b = torch.empty(16, 512), x.float(), y.float()
    launch(arch, floats, (1,), x, y, out, 512)
    rows = (x + y, x * y, x.maximum(-y), x.abs().where(x < y, y), a / b, a.exp(), a.abs().log(), a.abs().sqrt())
    rows += (a.floor(), a.sin(), a.erf(), (a * 9).int(), (a * 9).long(), a.half(), a.bfloat16(), (a * 9).char())
    torch.testing.assert_close(out, torch.stack([row.float() for row in rows]), rtol=2e-6, atol=1e-6)


@triton.jit
def sines(xs, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, tl.sin(tl.load(xs + at)))


def test_lanes_of_a_warp_that_branch_apart_meet_again():
    """A lane with a large angle reduces it in a loop, through a table and memory of its own."""
    x, out = torch.randn(512) * 10.0 ** torch.randint(12, (512,)), torch.empty(512)
    assert "st.local" in launch("sm90", sines, (1,), x, out, 512)
    torch.testing.assert_close(out, x.double().sin().float(), rtol=2e-6, atol=1e-6)


@triton.jit
def convert(xs, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, tl.load(xs + at).to(out.dtype.element_ty))


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201", "gfx942", "gfx950"])
@pytest.mark.parametrize("kind", ["fp8", "bf8"])
@pytest.mark.parametrize("wide", [torch.float16, torch.float32], ids=str)
def test_every_8_bit_float_widens_exactly_and_wider_ones_round_to_nearest(arch, kind, wide):
    dtype = formats.torch_dtype(kind, Chip(arch))
    codes = torch.arange(1024).to(torch.uint8).view(dtype)
    launch(arch, convert, (1,), codes, widened := torch.empty(1024, dtype=wide), 1024)
    finite = codes.float().isfinite()
    assert torch.equal(widened[finite], codes.to(wide)[finite])
    if arch == "gfx942" and versions.installed() < (3, 9) and (kind, wide) != ("fp8", torch.float32):
        pytest.skip("Triton 3.6 fails to compile this narrowing")
    x = (1 + torch.rand(1024)).mul(2.0 ** torch.randint(-5, 7, (1024,))).to(wide)
    launch(arch, convert, (1,), x, narrowed := torch.empty(1024, dtype=dtype), 1024)
    # Where Triton converts E5M2 with integers, it rounds ties away from zero.
    assert torch.equal((narrowed.float() - x).abs(), (x.to(dtype).float() - x).abs())


@triton.jit
def across_lanes(xs, out, ids, N: tl.constexpr):
    at = tl.arange(0, N)
    x = tl.load(xs + at[:, None] * N + at[None, :])
    rows = (tl.sum(x, 0), tl.max(x, 1), tl.argmin(x, 1), tl.cumsum(tl.min(x, 0), 0), tl.sum(x * x.T, 1))
    _store_rows(out, rows, at, N)
    place = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    tl.store(ids + place, place)


@pytest.mark.parametrize("arch", BOTH_VENDORS)
def test_reductions_scans_and_a_grid_of_three_axes(arch):
    x = torch.randperm(64 * 64, dtype=torch.int32).view(64, 64)
    out, ids = torch.empty(5, 64, dtype=torch.int64), torch.full((24,), -1)
    launch(arch, across_lanes, (2, 3, 4), x, out, ids, 64)
    rows = (x.sum(0), x.amax(1), x.argmin(1), x.amin(0).cumsum(0), (x * x.T).sum(1))
    torch.testing.assert_close(out, torch.stack(rows))
    assert ids.tolist() == [*range(24)]


@triton.jit
def contend(xs, bins, sums, largest, counter, tickets, lock, winners, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    x, where = tl.load(xs + at), tl.load(bins + at)
    tl.atomic_add(sums + where, x, mask=where != 3, sem="relaxed")
    tl.atomic_max(largest + where, x.to(tl.int32) + 9)  # On CDNA3 and 4, Triton 3.6 compares a wave's as unsigned.
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))
    tl.store(winners + tl.program_id(0), tl.atomic_cas(lock, 0, 7))


@pytest.mark.parametrize("arch", BOTH_VENDORS)
@pytest.mark.parametrize(("dtype", "addressing"), [(torch.float32, "buffer"), (torch.float16, "global")], ids=str)
def test_atomics_lose_no_update(arch, dtype, addressing):
    x, bins = torch.randint(-9, 9, (5 * 128,)).to(dtype), torch.randint(16, (5 * 128,))
    sums, largest = torch.zeros(16, dtype=dtype), torch.full((16,), -99, dtype=torch.int32)
    counter, tickets, lock, winners = (torch.zeros(n, dtype=torch.int32) for n in (1, 5, 1, 5))
    launch(arch, contend, (5,), x, bins, sums, largest, counter, tickets, lock, winners, 128, addressing=addressing)
    assert torch.equal(sums, torch.zeros_like(sums).index_add(0, bins, x * (bins != 3)))
    assert largest.tolist() == [x[bins == n].max() + 9 for n in range(16)]
    assert (counter.item(), sorted(tickets.tolist()), sorted(winners.tolist())) == (5, [0, 1, 2, 3, 4], [0, 7, 7, 7, 7])


@triton.jit
def product(a, b, out, k_len, M: tl.constexpr, K: tl.constexpr, NIBBLES: tl.constexpr):
    m, k, acc = tl.arange(0, M), tl.arange(0, K), tl.zeros([M, M], tl.float32)
    for first in range(0, k_len, K):
        x = tl.load(a + m[:, None] * k_len + first + k[None, :])
        if NIBBLES:
            words = tl.load(b + (first + k[:, None]) // 8 * M + m[None, :])
            y = ((words >> k[:, None] % 8 * 4 & 15) - 8).to(x.dtype)
        else:
            y = tl.load(b + (first + k[:, None]) * M + m[None, :])
        acc = tl.dot(x, y, acc, input_precision="ieee")
    tl.store(out + m[:, None] * M + m[None, :], acc)


@pytest.mark.parametrize("arch", FAMILIES)
@pytest.mark.parametrize(("kind", "side"), [("f16", 16), ("bf16", 64), ("f32", 32), ("fp8", 64), ("nibbles", 32)])
def test_pipelined_products_of_small_integers_are_exact(arch, kind, side):
    if kind == "fp8" and arch not in ("gfx1201", "gfx942", "gfx950"):
        pytest.skip("no matrix instruction for fp8")
    dtype = formats.torch_dtype(kind.replace("nibbles", "f16"), Chip(arch))
    a, b, out = torch.randint(-8, 8, (side, 96)), torch.randint(-8, 8, (96, side)), torch.empty(side, side)
    packed = ((b + 8).view(12, 8, side) << 4 * torch.arange(8)[:, None]).sum(1).int()
    weights = packed if kind == "nibbles" else b.to(dtype)
    launch(arch, product, (1,), a.to(dtype), weights, out, 96, side, 32, kind == "nibbles", num_stages=2)
    assert torch.equal(out, (a @ b).float())


@pytest.mark.parametrize("addressing", ADDRESSING)
def test_loads_straight_into_the_lds(addressing):
    a, b, out = torch.randint(-8, 8, (64, 192)).half(), torch.randint(-8, 8, (192, 64)).half(), torch.empty(64, 64)
    with triton.knobs.amd.scope():
        triton.knobs.amd.use_async_copy = True
        text = launch("gfx950", product, (1,), a, b, out, 192, 64, 64, False, num_stages=2, addressing=addressing)
    assert (" lds" if addressing == "buffer" else "global_load_lds") in text
    assert torch.equal(out, a.float() @ b.float())
