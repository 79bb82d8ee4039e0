"""Bad input raises before anything is written, and names the argument."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.cache.oracle import CACHES, FLOAT8, cached_call, copied, same_bits, without_hopper
from tests.attn.variants import rotary_tables


def both(change):
    return lambda call: {name: change(call[name]) for name in CACHES}


def one(name, change):
    return lambda call: {name: change(call[name])}


def given(**arguments):
    """Tensors are put on the call's device."""
    return lambda call: {name: x.to(call["q"].device) if torch.is_tensor(x) else x for name, x in arguments.items()}


def float8(**arguments):
    return lambda call: both(lambda x: x.to(FLOAT8[0]))(call) | given(**arguments)(call)


def spans(*shape, valid=None, device=None):
    def change(call):
        first = torch.zeros(shape, dtype=torch.int32, device=device or call["q"].device)
        return {"mask": ww.KeySpans(first, first + 9, valid and first.new_ones(2, valid))}

    return change


def looking_up(rows, columns):
    def change(call):
        table = call["q"].new_ones(rows, columns)
        return {"score_mod": lambda s, b, h, q_idx, kv_idx: s + table[q_idx, kv_idx]}

    return change


def rotary(positions, dim):
    return lambda call: {"rotary": rotary_tables(call["q"].device, positions, dim)}


def flags(*shape):
    return given(mask=torch.ones(shape, dtype=torch.bool))


WRONG_TYPES = [
    (given(lengths=[7, 2]), "lengths must be a tensor, not list"),
    (given(lengths=7), "lengths must be a tensor, not int"),
    (given(v_cache=None), "v_cache must be a tensor"),
    (given(page_table=[[0], [1]]), "page_table must be a tensor"),
    (given(starts=0), "starts must be a tensor"),
    (given(splits=2.5), "splits must be an int"),
    (given(k_scale="1"), "k_scale must be a number"),
    (given(rotary=(1, 2)), "rotary must be a ww.Rotary"),
    (given(mask="causal"), "mask must be"),
]
WRONG_VALUES = [
    (one("q", lambda x: x[0]), r"q has shape \(2, 4, 64\)"),
    (one("q", lambda x: x[:, :, :3]), "multiple of the heads"),
    (one("q", lambda x: x[..., :32]), "same dim"),
    (one("q", lambda x: x.float()), "q has dtype float32 but k_cache has float16"),
    (one("k_cache", lambda x: x[0]), "k_cache has shape"),
    (one("v_cache", lambda x: x[:, :8]), "v_cache"),
    (one("v_cache", lambda x: x.to(FLOAT8[0])), "k_cache has dtype float16 but v_cache has float8_e4m3fn"),
    (one("v_cache", lambda x: x[:1].expand_as(x)), "v_cache is expanded"),
    (both(lambda x: x[:1]), "needs page_table"),
    (both(lambda x: x.nan_to_num().to(torch.int8)), "k_cache has int8"),
    (one("lengths", lambda x: x.float()), "lengths has dtype float32"),
    (one("lengths", lambda x: x[:1]), r"lengths has shape \(1,\)"),
    (one("lengths", lambda x: x[0]), r"lengths has shape \(\)"),
    (one("lengths", lambda x: x.to("meta")), "lengths is on meta"),
    (given(v=None), "k and v"),
    (one("k", lambda x: x[0]), "k has shape"),
    (one("v", lambda x: x[:, :1]), "v has shape"),
    (one("k", lambda x: x.float()), "k has float32"),
    (given(starts=torch.zeros(3, dtype=torch.int32)), "starts has shape"),
    (given(page_table=torch.zeros(2, dtype=torch.int32)), "page_table has shape"),
    (given(page_table=torch.zeros(2, 1)), "page_table has dtype"),
    (given(splits=0), "splits is 0"),
    (given(k_scale=0.5), "k_scale is for float8"),
    (float8(v_scale=0.0), "v_scale is 0.0"),
    (float8(v_scale=math.nan), "v_scale is nan"),
    (float8(v_scale=1e-60), "v_scale is 1e-60"),
    (float8(k_scale=1e60), r"k_scale is 1e\+60"),
    (float8(k_scale=torch.ones(4)), r"k_scale has dtype float32 and shape \(4,\)"),
    (given(window=(-1, 0)), "window"),
    (given(backend="fast"), "backend is 'fast'"),
    (given(sinks=torch.ones(3)), "sinks"),
    (given(alibi=torch.ones(3)), "alibi"),
    (rotary(16, 128), "cos"),
    (flags(3, 1, 2, 16), "mask"),
    (flags(3, 1, 16, 16), r"mask has shape \(3, 1, 16, 16\)"),
    (flags(2, 5, 16, 16), r"mask has shape \(2, 5, 16, 16\)"),
    (spans(3, 16), "mask.first has shape"),
    (spans(2, 16, device="meta"), "mask.first is on meta"),
]
WRONG_WHEN_READ = [
    (given(lengths=torch.tensor([7, -1])), r"lengths\[1\] is -1"),
    (given(lengths=torch.tensor([15, 2])), r"lengths\[0\] is 15 and 2 more"),
    (given(lengths=torch.tensor([17, 2]), k=None, v=None), r"lengths\[0\] is 17, but"),
    (given(starts=torch.tensor([0, 5])), r"starts\[1\] is 5"),
    (given(starts=torch.tensor([-1, 0])), r"starts\[0\] is -1"),
    (given(page_table=torch.tensor([[2], [1]])), r"page_table\[0, 0\] is 2"),
    (given(page_table=torch.tensor([[0], [-1]]), k=None, v=None), r"page_table\[1, 0\] is -1"),
    (float8(k_scale=torch.tensor([1.0, 0.0])), "k_scale holds 0.0"),
    (float8(v_scale=torch.tensor(math.inf)), "v_scale holds inf"),
    (rotary(8, 48), "have 8 positions"),
    (looking_up(8, 9), "lets q_idx take 8 values"),
    (looking_up(9, 8), "lets kv_idx take 8 values"),
    (flags(2, 8), "lets kv_idx take 8 values"),
    (flags(8, 16), "lets q_idx take 8 values"),
    (spans(2, 2, valid=8), "mask.valid is 8 wide"),
    (spans(2, 8), "mask.first is 8 wide"),
]
CASES = [(TypeError, *case) for case in WRONG_TYPES] + [(ValueError, *case) for case in WRONG_VALUES + WRONG_WHEN_READ]


@without_hopper
@pytest.mark.parametrize(("error", "change", "message"), CASES, ids=[message for *_, message in CASES])
def test_bad_input(backend, device, monkeypatch, launched, error, change, message):
    monkeypatch.setenv("WARPWAVE_CHECK", "1")
    call = cached_call(device, [9, 4], queries=2, added=2, capacity=16, backend=backend)
    before = copied(call)
    arguments = call | change(call)
    launched.clear()
    with pytest.raises(error, match=message):
        ww.cached_attention(**arguments)
    assert not launched
    assert all(same_bits(call[name], before[name]) for name in CACHES)


def test_too_wide_a_head_is_refused(device):
    with pytest.raises(NotImplementedError, match="head dim 513"):
        ww.cached_attention(**cached_call(device, [3], dims=(513, 8)))


def test_a_backend_that_cannot_serve_the_call_raises(device):
    with pytest.raises(NotImplementedError, match="backend 'hopper' cannot run this call"):
        ww.cached_attention(**cached_call(device, [3], dtype=torch.float32), backend="hopper")
