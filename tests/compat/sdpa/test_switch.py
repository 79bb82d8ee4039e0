"""What `enable` reaches in an unmodified program, what it leaves, and that it undoes itself."""

import concurrent.futures
import functools

import pytest
import torch
from torch import nn
from torch.nn import attention
from torch.nn.functional import scaled_dot_product_attention as imported_before
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from tests.compat.sdpa.comparing import assert_matches, eager, randn, shares_memory
from warpwave.compat import sdpa
from warpwave.runtime import backends


def state():
    table = torch._C._dispatch_dump_table("aten::scaled_dot_product_attention")
    flags = torch.backends.mha.get_fastpath_enabled(), torch.compiler.config.cache_key_tag
    return table, flags, attention.current_flash_attention_impl()


def assert_close(got, wanted):
    """Two float32 runs of one model."""
    for a, b in zip(got, wanted, strict=True):
        assert (a - b).abs().max() <= 1e-4 * b.abs().max()


def test_a_name_imported_before_reaches_each_backend_with_no_copy(backend, device, reached):
    q, k, v = (randn(device, 2, 2, 37, 64) for _ in range(3))
    seen = torch.ones(37, 37, dtype=torch.bool).tril()
    ours, theirs = functools.partial(imported_before, is_causal=True), functools.partial(eager, seen=seen)
    with sdpa.enable():
        assert_matches(ours, theirs, q, k, v)
    assert len(reached) == 2
    assert shares_memory(reached[0], (q, k, v))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_switches_nest_and_end_in_any_order(order, reached):
    before, q = state(), torch.ones(1, 1, 2, 8)
    switches = [sdpa.enable(), sdpa.enable()]
    try:
        assert all(now != then for now, then in zip(state(), before, strict=True))
        for _ in range(2):
            switches[order[0]].remove()
        imported_before(q, q, q)
    finally:
        switches[order[1]].remove()
    imported_before(q, q, q)
    assert len(reached) == 1
    assert state() == before


def test_an_exception_ends_it_and_another_flash_kernel_comes_back():
    class Other:
        def remove(self):
            events.append("removed")

    events = []
    attention.register_flash_attention_impl("other", register_fn=lambda: (events.append("active"), Other())[1])
    attention.activate_flash_attention_impl("other")
    try:
        before = state()
        with pytest.raises(ZeroDivisionError), sdpa.enable():
            raise ZeroDivisionError
        assert (state(), events) == (before, ["active", "removed", "active"])
    finally:
        attention.restore_flash_attention_impl()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["attention", "layer", "encoder"])
def test_pytorchs_modules_match_even_where_they_have_a_fast_path(kind, mode, device, reached):
    layer = nn.TransformerEncoderLayer(128, 2, 32, dropout=0.0, batch_first=True, device=device).eval()
    encoder = nn.TransformerEncoder(layer, 1).eval()
    x = torch.randn(2, 20, 128, device=device, requires_grad=True)
    weights, padding = torch.randn_like(x), torch.arange(20, device=device) >= torch.tensor([[20], [13]], device=device)

    def run():
        with mode():
            if kind == "attention":
                out = layer.self_attn(x, x, x, key_padding_mask=padding, need_weights=False)[0]
            else:
                out = (layer if kind == "layer" else encoder)(x, src_key_padding_mask=padding)
            return out[~padding], *(torch.autograd.grad(out, x, weights) if out.requires_grad else ())

    wanted = run()
    assert not reached
    with sdpa.enable():
        assert_close(run(), wanted)
    assert len(reached) == len(wanted)


def test_a_diffusers_unet_matches(device, reached):
    unet = pytest.importorskip("diffusers.models").UNet2DConditionModel(
        block_out_channels=(64, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=1,  # The number of heads, despite its name.
    )
    unet.to(device)
    image, text = torch.randn(2, 4, 10, 10, device=device), torch.randn(2, 7, 16, device=device)
    real = torch.arange(7, device=device) < torch.tensor([[7], [4]], device=device)

    def run():
        out = unet(image.requires_grad_(), 10, text.requires_grad_(), encoder_attention_mask=real).sample
        return out, *torch.autograd.grad(out.square().sum(), (image, text))

    wanted = run()
    with sdpa.enable():
        assert_close(run(), wanted)
    assert len(reached) == 2 * sum(type(module).__name__ == "Attention" for module in unet.modules()) > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_here_in_another_thread(reentrant, device, reached):
    q = randn(device, 2, 2, 37, 64).requires_grad_()
    with sdpa.enable(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        (wanted,) = torch.autograd.grad(imported_before(q, q, q, is_causal=True).sum(), q)
        reached.clear()
        out = checkpoint(lambda q: imported_before(q, q, q, is_causal=True), q, use_reentrant=reentrant)
        pool.submit(out.sum().backward).result()
    assert len(reached) == 3
    assert (q.grad - wanted).abs().max() <= 2 * torch.finfo(q.dtype).eps * wanted.abs().max()


def test_the_backward_may_come_after_the_switch_has_ended(reached):
    def routed(q, k, v):
        with sdpa.enable():
            return imported_before(q, k, v)

    assert_matches(routed, eager, *torch.randn(3, 1, 2, 5, 8))
    assert len(reached) == 2


def test_autocast_and_torch_func_reach_it(reached):
    q, k = torch.randn(2, 3, 2, 5, 8)
    per_sample = torch.vmap(torch.func.grad(lambda q, k: imported_before(q, k, k).square().sum()))
    wanted = per_sample(q, k)
    with sdpa.enable():
        torch.testing.assert_close(per_sample(q, k), wanted)
        assert len(reached) == 2
        with torch.autocast("cpu"):
            assert imported_before(q, k, k).dtype == reached[2][0].dtype == torch.bfloat16


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_what_is_compiled_under_it_reaches_it_whatever_the_disk_has_cached(compiler, device, reached):
    tensors = [randn(device, 2, 2, 37, 64) for _ in range(3)]
    theirs = functools.partial(eager, seen=torch.ones(37, 37, dtype=torch.bool).tril())

    def passes_here():
        torch.compiler.reset()
        reached.clear()
        compiled = torch.compile(lambda *x: imported_before(*x, is_causal=True), fullgraph=True, backend=compiler)
        assert_matches(compiled, theirs, *tensors)
        return len(reached)

    assert passes_here() == 0
    with sdpa.enable():
        assert passes_here() == 2
    assert passes_here() == 0


@pytest.mark.parametrize(
    ("make", "kernels", "words"),
    [
        (lambda: torch.randn(1, 2, 5, 8).double(), "FLASH_ATTENTION", "float64"),
        (lambda: torch.randn(1, 2, 5, 520), "FLASH_ATTENTION", "head dims"),
        (lambda: TwoTensor(torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)), "FLASH_ATTENTION", "TwoTensor"),
        (lambda: torch.randn(1, 2, 5, 8), "MATH", "MATH"),
    ],
)
def test_what_cannot_be_served_stays_with_pytorch_and_is_warned_of(make, kernels, words, reached):
    q = make().requires_grad_()
    backends.warn_once.cache_clear()
    with attention.sdpa_kernel(getattr(attention.SDPBackend, kernels)):
        wanted = imported_before(q, q, q, is_causal=True, scale=0.3)
        with sdpa.enable(), pytest.warns(UserWarning, match=words):
            out = imported_before(q, q, q, is_causal=True, scale=0.3)
    assert torch.equal(out, wanted)
    assert type(out.grad_fn) is type(wanted.grad_fn)
    assert not reached


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_on_a_cpu_stay_with_pytorch(layout):
    parts = [torch.randn(length, 2, 8) for length in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2)
    x = x.contiguous() if layout == torch.strided else x
    with sdpa.enable():
        out = imported_before(x, x, x)
    for got, part in zip(out.unbind(), parts, strict=True):
        torch.testing.assert_close(got, eager(*[part.transpose(0, 1)] * 3))


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_inputs(device):
    q, k, v = (randn(device, 2, 37, 2, 64).transpose(1, 2) for _ in range(3))
    with sdpa.enable():
        imported_before(q, k, v, is_causal=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = imported_before(q, k, v, is_causal=True)
    q.normal_()
    graph.replay()
    assert torch.equal(out, sdpa.scaled_dot_product_attention(q, k, v, is_causal=True))
