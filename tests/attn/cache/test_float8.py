"""Caches of one byte a value."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.cache.oracle import (
    FLOAT8,
    assert_cached_right,
    bits,
    cached_call,
    quantised,
    scale_of,
    without_hopper,
)

pytestmark = without_hopper
every_float8 = pytest.mark.parametrize("stored", FLOAT8, ids=str)


@every_float8
def test_attention_over_each_kind(backend, device, stored):
    call = cached_call(device, [150, 2], added=2, page=16, stored=stored, k_scale=0.7, v_scale=0.02, splits=2)
    assert_cached_right(call, backend)


@every_float8
def test_every_byte_is_read_exactly(backend, device, stored):
    """A request of one token returns its value."""
    call = cached_call(device, [1, 1], heads=(2, 2), page=16, stored=stored)
    every = torch.arange(256, dtype=torch.uint8).view(2, 2, 64)
    bits(call["v_cache"])[call["page_table"][:, 0].long(), 0] = every.to(device)
    out = ww.cached_attention(**call | {"q": call["q"] * 0}, backend=backend)
    torch.testing.assert_close(out[:, 0].cpu(), every.view(stored).half(), rtol=0, atol=0, equal_nan=True)


@every_float8
def test_writing_rounds_as_torch_does_and_saturates(backend, device, stored):
    exact = torch.arange(128, dtype=torch.uint8).view(stored).float()
    exact = exact[exact.isfinite()]
    ties = ((exact[1:] + exact[:-1]) / 2).half()
    beside = [(bits(ties) + step).view(torch.float16) for step in (-1, 1)]
    values = torch.cat([exact.half(), ties, *beside, torch.tensor([6e-8, 500, 65504, math.inf, math.nan]).half()])
    values = torch.cat([values, -values])
    new = torch.cat([values, torch.randn(2048 - len(values)).half()]).view(1, 4, 8, 64).to(device)
    call = cached_call(device, [4], added=4, heads=(8, 8), page=16, stored=stored, k_scale=0.3)
    ww.cached_attention(**call | {"k": new, "v": new}, backend=backend)
    for name in "kv":
        found = bits(call[f"{name}_cache"])[call["page_table"][0, 0], :4].cpu()
        wanted, nan = quantised(new[0], scale_of(call, name), stored).cpu(), new[0].isnan().cpu()
        assert torch.equal(found[~nan], bits(wanted)[~nan])
        assert found.view(stored).float()[nan].isnan().all()


@pytest.mark.parametrize("shape", [(), (1,), (2,)], ids=str)
def test_scales_as_tensors(backend, device, shape):
    k_scale, v_scale = (torch.rand(*shape, 2, device=device) * 2 + 0.1).unbind(-1)
    call = cached_call(device, [70, 2], added=2, stored=FLOAT8[0], k_scale=k_scale, v_scale=v_scale)
    assert_cached_right(call, backend)


@pytest.mark.parametrize("size", [1, 1e-12, 1e12])
def test_bfloat16_queries_keep_their_range(backend, device, size):
    call = cached_call(device, [70], dtype=torch.bfloat16, stored=FLOAT8[0], k_scale=1 / size, v_scale=size)
    call["q"][:, :, 1] = 0
    assert_cached_right(call | {"q": call["q"] * size}, backend)


@pytest.mark.slow
def test_float32_queries_and_an_odd_head_dim(backend, device):
    shape = {"added": 1, "dims": (24, 7), "dtype": torch.float32, "splits": 1}
    assert_cached_right(cached_call(device, [70, 2], **shape, stored=FLOAT8[2], k_scale=0.7), backend)
