"""Soft capping: score -> c * tanh(score / c), after the scale and before everything else."""

import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import assert_right, run
from tests.attn.variants import inputs, slow_on_a_gpu


@pytest.mark.parametrize(("softcap", "scale"), [(0.5, None), (5, 1.0), (50.0, None), (2.0, -0.3), (3e3, None)])
def test_any_cap_and_scale(backend, device, softcap, scale):
    # A wide cap multiplies the absolute error of a tanh near 0.
    q, k, v = inputs(device, q_len=70, heads=(1, 1))
    assert_right(q, k, v, softcap=softcap, scale=scale, causal=True, backend=backend)


@slow_on_a_gpu
@pytest.mark.parametrize("softcap", [1.0, 50.0, 1e5])
def test_the_tanh_is_good_enough_for_float32(backend, device, softcap):
    if backend == "hopper":
        pytest.skip("hopper takes no float32")
    assert_right(*inputs(device, dtype=torch.float32), softcap=softcap, causal=True, backend=backend)


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_come_to_the_cap_and_masks_still_hide(backend, device, sign):
    v = inputs(device, q_len=70, heads=(1, 1))[2]
    q = torch.full_like(v, 3000)
    out, lse, dq, dk, dv = run(q, sign * q, v, v, softcap=30.0, causal=True, backend=backend)
    seen = torch.arange(1.0, 71, device=device)
    torch.testing.assert_close(lse[0, 0], sign * 30 + seen.log())
    torch.testing.assert_close(out.float(), v.float().cumsum(1) / seen[:, None, None], rtol=1e-3, atol=1e-3)
    assert dv.isfinite().all()
    assert not dq.any()
    assert not dk.any()


@slow_on_a_gpu
@pytest.mark.usefixtures("either_forward")
def test_the_order_is_scale_cap_alibi_bias_mod_mask_sinks(backend, device):
    q = torch.ones(1, 1, 1, 64, dtype=torch.float16, device=device)
    k = q.repeat(1, 3, 1, 1)
    options = {
        "scale": 1 / 16,
        "softcap": 2.0,
        "alibi": torch.tensor([0.5], device=device),
        "bias": torch.tensor([0.25, -1, 9], device=device),
        "score_mod": lambda score, b, h, q_idx, kv_idx: score * score,
        "mask": torch.tensor([True, True, False], device=device),
        "sinks": torch.tensor([-1.0], device=device),
    }
    out, lse = ww.attention(q, k, k, return_lse=True, backend=backend, **options)
    capped = 2 * math.tanh(4 / 2)
    weight = math.exp((capped - 1 + 0.25) ** 2) + math.exp((capped - 0.5 - 1) ** 2)
    assert lse.item() == pytest.approx(math.log(weight + math.exp(-1)), rel=1e-3)
    assert out[0, 0, 0, 0].item() == pytest.approx(weight / (weight + math.exp(-1)), rel=1e-3)
