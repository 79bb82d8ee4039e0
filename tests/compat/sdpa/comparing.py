"""Comparing two attention functions, forward and backward."""

import torch

from tests.attn.oracle import assert_within_contract


def with_gradients(function, tensors):
    """The output, then the gradient of each of `tensors` for a fixed weighting of it."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, weights, materialize_grads=True)]


def assert_matches(ours, theirs, *tensors):
    """To warpwave's accuracy rule. `theirs` runs on the CPU, in float64 and in the dtype of the first tensor."""
    got = with_gradients(ours, tensors)
    exact = with_gradients(theirs, [x.cpu().double() for x in tensors])
    in_dtype = with_gradients(theirs, [x.cpu() for x in tensors])
    for name, result, *others in zip(("out", "dq", "dk", "dv", "dextra"), got, exact, in_dtype, strict=False):
        assert_within_contract(name, result.cpu(), *others, tensors[0].dtype)


def eager(q, k, v, seen=None, bias=0):
    """Plain attention on (..., heads, length, dim), wholly in the inputs' dtype."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5 + bias
    seen = torch.ones_like(scores, dtype=torch.bool) if seen is None else seen
    return (scores.masked_fill(~seen & seen.any(-1, keepdim=True), -torch.inf).softmax(-1) * seen) @ v


def randn(device, *shape):
    """Of a dtype that all backends take. The interpreter's products in bfloat16 are not to be trusted."""
    return torch.randn(shape).to(device, torch.float16 if device == "cpu" else torch.bfloat16)


def shares_memory(seen, given):
    return all(a.data_ptr() == b.data_ptr() for a, b in zip(seen, given, strict=True))
