"""RMSNorm and SwiGLU against float64, for a device or the emulator."""

import torch

from warpwave.layers.rms_norm.execute import rms_norm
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


def emulated(case):
    """A case's `dim` is the model's width."""
    x, residual = torch.randn(2, 3, case.dim).to(getattr(torch, case.dtype))
    check_norm(x, residual, "portable")
    check_norm(x[:, :640].unflatten(1, (5, 128)), None, "portable")
    check_swiglu(x, "portable")
