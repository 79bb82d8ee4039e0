"""The real attention kernels: right in bfloat16, and caught when a fault is planted in them."""

import itertools
import re
import tempfile
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import warpwave as ww
from tests.attn.oracle import assert_right, random_qkv
from tests.emulator.cases import on_target
from tests.emulator.faults import OutOfBounds, Race
from warpwave.attn.portable import launches
from warpwave.attn.tiles import memory
from warpwave.attn.tiles.memory import Rows, key_rows

pytestmark = pytest.mark.compiles


def inputs():
    return random_qkv("cpu", q_len=20, kv_len=300, heads=(1, 1), dims=(64, 64), dtype=torch.bfloat16)


def test_bfloat16_forward_and_backward():
    with on_target("gfx942") as emulator:
        assert_right(*inputs(), causal=True, backend="portable")
    assert all(re.search(r"v_mfma\w+bf16", kernel.asm["amdgcn"]) for kernel in emulator.kernels)
    assert len(emulator.kernels) >= 3


@triton.jit
def one_key_too_many(x, strides, tile, head, SPEC: tl.constexpr):
    rows = key_rows(x, strides, tile, head, SPEC)
    return Rows(rows.base, rows.stride, rows.length + 1)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "addressing"), [("gfx1100", "global"), ("gfx942", "buffer")])
def test_a_load_mask_one_row_too_long_is_caught(arch, addressing):
    """No value would show it: the row is hidden from the softmax, and what follows the keys here is finite."""
    q, k, v = inputs()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict("os.environ", TRITON_CACHE_DIR=cache),
        mock.patch.object(memory, "key_rows", one_key_too_many),
        mock.patch.object(launches, "portable_forward", triton.jit(launches.portable_forward.fn)),
        on_target(arch, addressing),
        pytest.raises(OutOfBounds, match=rf"portable_forward on {arch}, at `{addressing}_load.* of (keys|values)"),
    ):
        ww.attention(q, k[:, :-1], v[:, :-1], causal=True, backend="portable")


def without_barrier(number):
    def edit(name, text):
        seen = itertools.count()
        return re.sub(r"\bs_barrier(_wait -1)?$", lambda x: "" if next(seen) == number else x[0], text, flags=re.M)

    return edit


@pytest.mark.parametrize("arch", ["gfx942", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gfx1100", "gfx1201"))])
def test_a_missing_barrier_is_caught(arch):
    """Each of the forward's is removed in turn. Triton may place some that nothing needs, or that no call reaches."""
    qkv = inputs()
    with on_target(arch) as emulator:
        ww.attention(*qkv, causal=True, backend="portable")
    barriers = len(re.findall(r"\bs_barrier(_wait -1)?$", emulator.kernels[0].asm["amdgcn"], flags=re.M))
    races = []
    for number in range(barriers):
        try:
            with on_target(arch, edit=without_barrier(number)):
                ww.attention(*qkv, causal=True, backend="portable")
        except Race as race:
            races.append(str(race))
    assert len(races) > barriers / 2, f"{len(races)} of {barriers} removals were caught"
    assert any(re.search("reads .* wrote", race) for race in races), races
    assert any(re.search("writes .* read", race) for race in races), races
