"""`cached_attention` as a PyTorch citizen."""

import pytest
import torch

import warpwave as ww
from tests.attn.cache.oracle import (
    CACHES,
    FLOAT8,
    assert_appended,
    assert_cached_right,
    cached_call,
    copied,
    same_bits,
    sampled,
    without_hopper,
)
from tests.attn.variants import rotary_tables, wavy
from warpwave.attn import ops
from warpwave.attn.cache.problem import Setting, Tensors
from warpwave.attn.problem import Options

pytestmark = pytest.mark.real_buffers


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def compiled(function, device, **settings):
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **settings)


@sampled("added", [0, 1], [1])
def test_opcheck(backend, device, added):
    call = cached_call(device, [9, 4], added=added, heads=(2, 1), page=4)
    call |= {name: call[name].nan_to_num() for name in CACHES}  # It compares the caches.
    op = torch.ops.warpwave.append_and_attend if added else torch.ops.warpwave.cached_attention
    arguments = (*Tensors(**call), *Setting(), *ops.pack((), (), Options(right=0, backend=backend)))
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@without_hopper
def test_one_compiled_graph_appends_at_every_length(backend, device):
    attend, rotary = compiled(ww.cached_attention, device, dynamic=True), rotary_tables(device, 100, 48)
    for counts in ([30, 5, 9], [1, 100, 2, 3, 4]):
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_cached_right(
                cached_call(device, counts, added=1, heads=(2, 1), page=7, rotary=rotary), backend, attend
            )


@sampled("name", ["float8", "mods", "mask by position", "spans by position"], [])
def test_options_under_compile(backend, device, name):
    end, table = torch.arange(20, device=device)[None], torch.rand(2, 2, 20, 20, device=device) < 0.7
    options = {
        "float8": {"stored": FLOAT8[0], "k_scale": 0.5, "v_scale": 0.25, "page": 16},
        "mods": {"score_mod": wavy(0.5)},
        "mask by position": {"mask": table},
        "spans by position": {"mask": ww.KeySpans(end - 5, end, table[:, 0, 0])},
    }[name]
    call = cached_call(device, [20, 4], queries=2, added=2, heads=(2, 1), backend=backend, **options)
    twin = copied(call)
    assert same_bits(compiled(ww.cached_attention, device)(**call), ww.cached_attention(**twin))
    assert all(same_bits(call[name], twin[name]) for name in CACHES)


@without_hopper
def test_compiled_steps_write_views_of_one_tensor_in_order(backend, device):
    def two_steps(q, k, v, lengths, cache):
        ww.cached_attention(q, cache[0], cache[1], lengths, k=k[:, :1], v=v[:, :1], backend=backend)
        return ww.cached_attention(q, cache[0], cache[1], lengths + 1, k=k[:, 1:], v=v[:, 1:], backend=backend)

    def attend(q, k_cache, v_cache, lengths, k, v, **options):
        out = compiled(two_steps, device)(q, k, v, lengths, cache)
        return out, ww.cached_attention(q, k_cache, v_cache, lengths + 2, **options)[1]

    call = cached_call(device, [9, 2], added=2, heads=(2, 1))
    cache = torch.stack([call[name] for name in CACHES])
    assert_cached_right(call | dict(zip(CACHES, cache, strict=True)), backend, attend)


@without_hopper
def test_vmap_over_queries_equals_a_loop(backend, device):
    call, queries = cached_call(device, [9, 4], heads=(2, 1)), torch.randn(2, 1, 3, 2, 64).to(device, torch.float16)

    def attend(q):
        return ww.cached_attention(**call | {"q": q}, backend=backend)

    assert torch.equal(torch.vmap(attend, in_dims=2)(queries), torch.stack([attend(q) for q in queries.unbind(2)]))


@without_hopper
def test_vmap_appends_to_each_cache(backend, device):
    calls = [cached_call(device, counts, added=1, heads=(2, 1), capacity=12) for counts in ([9, 4], [1, 12])]
    stacked = {name: torch.stack([call[name] for call in calls]) for name in calls[0]}
    outs = torch.vmap(lambda call: ww.cached_attention(**call, backend=backend))(stacked)
    for i, call in enumerate(calls):
        assert torch.equal(outs[i], assert_cached_right(call, backend)[0])
        assert all(same_bits(stacked[name][i], call[name]) for name in CACHES)
    with pytest.raises(ValueError, match="vmap cannot append to a cache that it does not map over"):
        torch.vmap(lambda k: ww.cached_attention(**calls[0] | {"k": k}, backend=backend))(stacked["k"])


@sampled("stored", [torch.bfloat16, torch.float16, FLOAT8[0]], [torch.float16])
def test_autocast_follows_the_cache_and_never_converts_it(backend, device, stored):
    computed = torch.bfloat16 if stored in FLOAT8 else stored
    call = cached_call(device, [9, 4], added=1, heads=(2, 1), dtype=computed, stored=stored)
    twin = copied(call)
    with torch.autocast(device, torch.bfloat16):
        out = ww.cached_attention(**call | {name: call[name].float() for name in "qk"}, backend=backend)
    assert same_bits(out, assert_cached_right(twin, backend)[0].bfloat16())
    assert all(same_bits(call[name], twin[name]) for name in CACHES)


@without_hopper
def test_autocast_hides_no_wrong_dtype(backend, device):
    call = cached_call(device, [9, 4], added=1, backend=backend)
    with torch.autocast(device, torch.float16):
        for name, dtype in (("q", torch.int32), ("k", torch.float64), ("k_cache", torch.int32)):
            with pytest.raises(ValueError, match=rf"{name} has (dtype )?{str(dtype).removeprefix('torch.')}"):
                ww.cached_attention(**call | {name: call[name].to(dtype)})


@sampled("mode", ["eager", "compiled"], ["eager"])
def test_inputs_that_require_gradients_get_none(backend, device, mode):
    call = cached_call(device, [9, 4], added=1, sinks=torch.randn(4, device=device))
    for name in ("q", "k", "v", "sinks"):
        call[name].requires_grad_()
    assert_cached_right(
        call, backend, compiled(ww.cached_attention, device) if mode == "compiled" else ww.cached_attention
    )
    assert not any(call[name].requires_grad for name in CACHES)


@without_hopper
def test_inference_mode(backend, device):
    call = cached_call(device, [9, 4], added=1)
    with torch.inference_mode():
        assert_cached_right(copied(call), backend)
        assert_cached_right(call, backend)


@without_hopper
def test_autograd_notices_an_append_to_a_tensor_that_it_saved(backend, device):
    call = cached_call(device, [9, 4], added=1)
    before, weight = copied(call), torch.ones((), device=device, requires_grad=True)
    loss = (call["v_cache"] * weight).sum()
    ww.cached_attention(**call, backend=backend)
    assert_appended(before, call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
@pytest.mark.real_buffers
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("sliced_inside", [False, True])
def test_inductor_appends_to_views_of_one_tensor_whatever_their_offsets(device, sliced_inside, dynamic):
    def on_views(q, k_cache, v_cache, lengths, k, v):
        return ww.cached_attention(q, k_cache, v_cache, lengths, k=k, v=v, backend="reference")

    def on_layers(q, layers, *rest):
        return on_views(q, layers[1, 0], layers[1, 1], *rest)

    torch.compiler.reset()
    attend = torch.compile(on_layers if sliced_inside else on_views, fullgraph=True, dynamic=dynamic)
    for batch, capacity in ((3, 37), (5, 37), (4, 21)):
        layers, (q, k, v) = torch.randn(2, 2, batch, capacity, 2, 16, device=device), torch.randn(3, batch, 1, 2, 16)
        q, *rest = (x.to(device, copy=True) for x in (q, torch.arange(batch) + 9, k, v))
        twin = layers.clone()
        if not sliced_inside and torch.__version__ < "2.13":
            with pytest.raises(Exception, match="allocate them apart"):
                attend(q, *layers[1], *rest)
            assert torch.equal(layers, twin)
            return
        got = attend(q, layers, *rest) if sliced_inside else attend(q, *layers[1], *rest)
        assert torch.equal(got, on_layers(q, twin, *rest))
        assert torch.equal(layers, twin)
