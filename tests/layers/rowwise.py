"""RMSNorm, SwiGLU and cross-entropy against float64, for a device or the emulator."""

import torch
from torch.nn import functional

from tests.layers.gradients import assert_like_eager, assert_rounded_once, largest, nan_in_new_tensors, normal
from warpwave.layers.cross_entropy.execute import score
from warpwave.layers.cross_entropy.problem import Squash
from warpwave.layers.rms_norm import ops as norm_ops
from warpwave.layers.rms_norm.execute import rms_norm
from warpwave.layers.swiglu import ops as swiglu_ops
from warpwave.layers.swiglu.execute import swiglu


def assert_rounded(got, want, roundings=1):
    """Each element is as close as that many roundings to its dtype leave it, after work in float32."""
    types = torch.finfo(got.dtype)
    torch.testing.assert_close(got.double(), want, rtol=roundings * types.eps / 2 + 2e-6, atol=types.tiny)


def check_norm(x, residual, backend, eps=1e-5):
    weight = torch.randn(x.shape[-1], device=x.device).to(x.dtype)
    out, total = rms_norm(x, residual, weight, eps, backend)
    assert torch.equal(total, x if residual is None else x + residual)
    wide = total.double()
    assert out.dtype == x.dtype
    assert_rounded(out, wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double())


def check_swiglu(x, backend):
    out, (gate, up) = swiglu(x, backend), x.double().tensor_split(2, -1)
    assert out.dtype == x.dtype
    assert_rounded(out, gate * gate.sigmoid() * up, 1 if backend == "portable" else 2)


def check_norm_gradients(x, weight, grad, backend, offset=0.0, eps=1e-5):
    """The result has the dtype of `grad`."""
    out, *_ = assert_rounded_once(
        lambda x, weight: norm_ops.rms_norm(x, weight, eps, offset, grad.dtype, backend),
        lambda x, weight: x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (offset + weight),
        (x, weight),
        grad,
    )
    assert out.dtype == grad.dtype


def check_swiglu_gradients(gate, up, grad, gelu, backend):
    def plain(gate, up):
        gate, up = gate.tensor_split(2, -1) if up is None else (gate, up)
        return (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up

    check = assert_rounded_once if backend == "portable" else assert_like_eager
    out, *_ = check(lambda gate, up: swiglu_ops.swiglu(gate, up, gelu, backend), plain, (gate, up), grad)
    assert out.dtype == gate.dtype


def squashed(logits, squash):
    return logits * squash.scale if squash.cap is None else (logits * squash.scale).tanh() * squash.cap


def check_scores(logits, labels, squash, backend, weight=0.37, ignored=-100):
    """Rows that are ignored may hold anything."""
    wide = logits.double().masked_fill((labels == ignored)[:, None], 0).requires_grad_()
    want = functional.cross_entropy(squashed(wide, squash), labels, ignore_index=ignored, reduction="none")
    (slopes,), types = torch.autograd.grad(want.sum() * weight, wide), torch.finfo(logits.dtype)
    losses, grad = score(logits, labels, ignored, squash, torch.tensor(weight, device=logits.device), backend)
    alone, nothing = score(logits, labels, ignored, squash, None, backend)
    assert (losses.dtype, grad.dtype, nothing) == (torch.float32, logits.dtype, None)
    for got in (losses, alone):
        torch.testing.assert_close(got.double(), want.detach(), rtol=2e-6, atol=2e-5)
    floor = 2e-5 * largest(slopes) + types.tiny * types.eps
    torch.testing.assert_close(grad.double(), slopes, rtol=types.eps / 2, atol=floor)
    # The many small chances, which that floor would hide, must balance the label's.
    if squash.cap is None and logits.dtype != torch.float16:
        assert largest(grad.double().sum(1)) <= (types.eps + 2e-5) * weight * abs(squash.scale)
    assert not grad[labels == ignored].any()


def emulated(case):
    """A case's `dim` is the model's width."""
    x, residual = torch.randn(2, 3, case.dim).to(getattr(torch, case.dtype))
    check_norm(x, residual, "portable")
    check_norm(x[:, :640].unflatten(1, (5, 128)), None, "portable")
    check_swiglu(x, "portable")
    with nan_in_new_tensors():
        _emulate_training(case.dim, {"dtype": x.dtype, "device": "cpu"})


def _emulate_training(width, where):
    x, up, grad = (normal(3, width, **where) for _ in range(3))
    check_norm_gradients(x, normal(width, **where, trained=False), grad, "portable")
    check_norm_gradients(x, normal(width, **where), grad, "portable", offset=1.0)
    check_norm_gradients(normal(19, 128, **where), normal(128, **where), normal(19, 128, **where), "portable")
    check_swiglu_gradients(x, up, grad, False, "portable")
    check_swiglu_gradients(x, None, grad[:, : width // 2], True, "portable")
    logits = normal(3, 4096 + width + 8, **where, scale=4, trained=False)
    logits[1] = torch.nan
    for squash in (Squash(), Squash(1 / 5, 5.0)):
        check_scores(logits, torch.tensor([logits.shape[1] - 1, -100, 0]), squash, "portable")
