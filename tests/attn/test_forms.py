"""The drop-ins' layouts give the bits and the strides that views would, by every route."""

import pytest
import torch

import warpwave as ww
from warpwave.attn import autograd
from warpwave.attn.forms import FORMS


def inputs_of(name, device, rows=40, step=1):
    """In the real layout, with a narrower v. A `step` of 2 makes the kernels copy them."""
    layout = FORMS[name].layout
    sizes = {"b": 2, "s": rows, "t": 2 * rows}
    shapes = ([(sizes | {"h": h, "d": d * step})[axis] for axis in layout] for h, d in ((4, 64), (2, 64), (2, 32)))
    made = [torch.randn(shape, device=device).bfloat16()[..., ::step].requires_grad_() for shape in shapes]
    seqs = ww.Sequences(torch.tensor([0, 9, 2 * rows - 3], device=device)) if layout == "thd" else None
    return made, {"causal": True, "seqs": seqs, "deterministic": True}


def assert_as_views(name, made, options, attend=ww.attention, **backward):
    form = FORMS[name]
    want = form.seen_output(ww.attention(*made, layout=form.layout, **options))
    got = attend(*map(form.seen, made), layout=name, **options)
    torch.testing.assert_close(got, want, atol=0, rtol=0, check_stride=True)
    if want.requires_grad:
        dout = torch.randn_like(want)
        grads = (torch.autograd.grad(out, made, dout, **backward) for out in (got, want))
        torch.testing.assert_close(*grads, atol=0, rtol=0, check_stride=True)


@pytest.mark.parametrize("name", FORMS)
def test_an_eager_call_on_the_kernels_takes_no_view(name, backend, device, monkeypatch):
    viewed, through = [], autograd._through_views
    monkeypatch.setattr(autograd, "_through_views", lambda *args: viewed.append(args) or through(*args))
    made, options = inputs_of(name, device)
    assert_as_views(name, made, options | {"backend": backend})
    assert len(viewed) == (backend == "reference")


@pytest.mark.parametrize("name", ["bhsd over bshd", "sbhd merged"])
@pytest.mark.parametrize("route", ["copied", "misaligned", "decoded", "recorded", "compiled"])
def test_the_other_routes(name, route, device):
    pytest.importorskip("triton")
    made, options = inputs_of(name, device, rows=3 if route == "decoded" else 40, step=1 + (route == "copied"))
    if route == "misaligned":
        made = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape) for x in made]
    torch.compiler.reset()
    attend = torch.compile(ww.attention, fullgraph=True, backend="aot_eager") if route == "compiled" else ww.attention
    with torch.set_grad_enabled(route != "decoded"):
        assert_as_views(name, made, options | {"backend": "portable"}, attend, create_graph=route == "recorded")


def test_the_lse_alone_has_a_gradient(backend, device):
    name = "bhsd over bshd"
    made, options = inputs_of(name, device)
    options |= {"backend": backend, "return_lse": True}
    calls = ww.attention(*map(FORMS[name].seen, made), layout=name, **options), ww.attention(*made, **options)
    torch.testing.assert_close(*(torch.autograd.grad(lse.sum(), made) for _, lse in calls), atol=0, rtol=0)
