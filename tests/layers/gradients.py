"""Holding an op's result and gradients against those of plain PyTorch in float64."""

import math
from unittest import mock

import torch

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def nan_in_new_tensors():
    """So that a missing store shows."""
    new = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        x = new(*args, **kwargs)
        return x.fill_(math.nan) if x.is_floating_point() else x

    return mock.patch.object(torch.Tensor, "new_empty", poisoned)


def normal(*shape, dtype, device, scale=1.0, trained=True):
    """The same values on every device."""
    return (torch.randn(shape) * scale).to(device, dtype).requires_grad_(trained)


def differentiated(function, inputs, grad, dtype=None, autocast=None):
    """The result, then the gradient of each input that wants one. With a `dtype`, the inputs are converted first."""
    inputs = [x if x is None else x.detach().to(dtype or x.dtype).requires_grad_(x.requires_grad) for x in inputs]
    with torch.autocast(grad.device.type, autocast, enabled=autocast is not None):
        out = function(*inputs)
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, wanted, grad.to(out.dtype))]


def largest(x):
    return float(x.abs().max()) if x.numel() else 0.0


def assert_like_eager(ours, plain, inputs, grad, autocast=None):
    """The contract: twice eager's error (thrice for gradients) plus an epsilon of the largest value."""
    results, eagers = (differentiated(f, inputs, grad, autocast=autocast) for f in (ours, plain))
    exacts, dtype = differentiated(plain, inputs, grad, torch.float64), autocast or inputs[0].dtype
    for index, (got, eager, exact) in enumerate(zip(results, eagers, exacts, strict=True)):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        allowed = 2e-5 * largest(exact)
        if dtype != torch.float32:
            allowed = (3 if index else 2) * largest(eager - exact) + torch.finfo(dtype).eps * largest(exact)
        error = largest(got - exact)
        assert error <= allowed < math.inf, f"result {index} is off by {error:.3g}, and {allowed:.3g} is allowed"
    return results


def assert_rounded_once(ours, plain, inputs, grad):
    """Each element is float32's answer, rounded to its dtype."""
    results = differentiated(ours, inputs, grad)
    for got, exact in zip(results, differentiated(plain, inputs, grad, torch.float64), strict=True):
        types = torch.finfo(got.dtype)
        floor = 2e-5 * largest(exact) + types.tiny * types.eps
        torch.testing.assert_close(got.double(), exact, rtol=types.eps / 2, atol=floor)
    return results


def kept_for_backward(call):
    """The tensors that the graph of `call()` saves."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (kept.append(x), x.detach())[1], lambda x: x):
        call()
    return kept
