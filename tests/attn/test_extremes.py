"""Huge and tiny numbers under each option that changes how the kernels scale their scores."""

import pytest
import torch

from tests.attn.oracle import Capturing, assert_right, eager, learned_in, run, with_learned
from tests.attn.variants import inputs, key_table, learned, thinned, wavy

NAMES = ["alibi", "bias", "sinks", "table", "wavy"]


def options_of(device, name, length):
    return {
        "alibi": {"causal": True, "alibi": torch.tensor([0.1], device=device)},
        "bias": {"causal": True, "bias": learned(device, 1, 1, length, length)},
        "sinks": {"causal": True, "sinks": learned(device, 1)},
        "table": {"score_mod": Capturing(key_table, (learned(device, 1, length),))},
        "wavy": {"score_mod": wavy(0.5)},
    }[name]


@pytest.mark.parametrize("name", NAMES)
def test_scores_of_1e8_give_right_outputs_and_finite_gradients(backend, device, name):
    # Keys differ by far more than float32 resolves at this size, so each row has one clear winner.
    v = inputs(device, q_len=70, heads=(1, 1))[2]
    q, k = torch.full_like(v, 3072), (3072 - 16 * torch.randperm(70)).to(v)[:, None, None].expand_as(v).contiguous()
    options = options_of(device, name, 70)
    out, lse, *grads = run(q, k, v, v / 16, torch.ones_like(q[..., 0].mT), backend=backend, **options)
    wanted = eager(q.double(), k.double(), v.double(), **with_learned(options, learned_in(options).values()))
    torch.testing.assert_close(out.double(), wanted[0], rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(lse.double(), wanted[1], rtol=1e-6, atol=1e-3)
    assert all(x.isfinite().all() for x in grads)


@pytest.mark.parametrize("scale", [0.0, 2e-30, -0.3])
@thinned("name", NAMES, gpu=["alibi", "wavy"], interpreter=["alibi", "bias"])
def test_a_scale_applies_to_the_product_alone(backend, device, name, scale):
    q, k, v = inputs(device, q_len=20, heads=(1, 1))
    assert_right(q, k, v, scale=scale, through_lse=True, backend=backend, **options_of(device, name, 20))


@pytest.mark.parametrize("slope", [1e4, 1e9, 1e30])
def test_a_slope_so_steep_that_it_masks(backend, device, slope):
    q, k, v = inputs(device, q_len=140, heads=(1, 1))
    out, _, _, _, dv = run(q, k, v, q, causal=True, alibi=torch.tensor([slope], device=device), backend=backend)
    torch.testing.assert_close(out, v)
    torch.testing.assert_close(dv, q)
