"""Inputs, and comparisons of outputs and gradients."""

import numpy as np
import paddle


def randn(*shape, dtype="float32"):
    x = paddle.randn(shape).astype(dtype)
    x.stop_gradient = False
    return x


def qkv(q_len=9, kv_len=9, heads=4, kv_heads=4, dim=16, dtype="float32"):
    return [randn(2, n, h, dim, dtype=dtype) for n, h in ((q_len, heads), (kv_len, kv_heads), (kv_len, kv_heads))]


def results(out, inputs):
    """The output, and gradients for weights that depend on its shape alone."""
    weights = paddle.to_tensor(np.random.default_rng(0).standard_normal(out.shape), "float32").astype(out.dtype)
    return [out, *paddle.grad(out, inputs, weights)]


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.astype("float32").numpy(), b.astype("float32").numpy()
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * np.abs(b).max(), equal_nan=False)
