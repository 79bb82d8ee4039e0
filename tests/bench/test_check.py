import math
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from warpwave.bench import check, runners
from warpwave.bench.cases import DRAWS, Case, Inputs, draw_lengths
from warpwave.bench.check import admit, expected
from warpwave.bench.runners import Runner

CPU = torch.device("cpu")
CASE = Case((512, 512), heads=4, dim=16, causal=True, dtype=torch.bfloat16)


def verdict(bind, ours=True, **options):
    inputs = CASE.inputs(CPU)
    return admit(Runner("candidate", ours, bind), CASE, inputs, expected(CASE, inputs), **options)


def spoiled(which, spoil):
    """SDPA, with `spoil` applied in place to its output (0) or to one gradient (1 to 3)."""

    class Spoiled(runners.Call):
        def forward_backward(self):
            results = super().forward_backward()
            spoil(results[which].detach())
            return results

    return lambda case, inputs: Spoiled(**vars(runners.sdpa_peer().bind(case, inputs)))


@pytest.mark.parametrize("other", [{}, {"kv_heads": 2, "v_dim": 4}])
@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_matches_autograd_across_row_blocks(monkeypatch, causal, other):
    monkeypatch.setattr(check, "SCORES_AT_ONCE", 1000)
    case = Case((70, 1, 45), heads=4, dim=8, causal=causal, dtype=torch.float64, packed=True, **other)
    inputs = case.inputs(CPU)
    leaves = [x.clone().requires_grad_() for x in inputs[:3]]
    pieces = ([x[a:b].transpose(0, 1) for x in leaves] for a, b in pairwise(case.offsets))
    outs = [scaled_dot_product_attention(*piece, is_causal=causal, enable_gqa=True) for piece in pieces]
    out = torch.cat(outs, 1).transpose(0, 1)
    want = [out, *torch.autograd.grad(out, leaves, inputs.grad_out)]
    torch.testing.assert_close(expected(case, inputs, torch.float64), want)


def test_a_right_result_is_admitted_with_room_to_spare():
    call, result = verdict(runners.sdpa_peer().bind, inference=True)
    assert call is not None
    assert 0 < result.error < check.TOLERANCE / 2


@pytest.mark.parametrize(("which", "name"), [(0, "out"), (1, "dq"), (2, "dk"), (3, "dv")])
def test_one_wrong_row_in_any_result_is_refused(which, name):
    call, result = verdict(spoiled(which, lambda x: x[1, 2, 300].zero_()))
    assert call is None
    assert result.status == "wrong"
    assert result.reason.startswith(f"{name} is off by")


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_element_that_is_not_finite_is_refused(value):
    call, result = verdict(spoiled(2, lambda x: x[-1, -1, -1, -1].fill_(value)))
    assert (call, result.reason) == (None, "dk is not finite")


def test_a_forward_that_is_wrong_only_without_gradients_is_refused():
    def bind(case, inputs):
        right = runners.sdpa_peer().bind(case, inputs)
        return runners.Call(**vars(right) | {"forward": lambda: right.forward() * (2 - torch.is_grad_enabled())})

    assert verdict(bind)[1].status == "ok"
    assert verdict(bind, inference=True)[1].reason.startswith("out without gradients is off")


def test_a_checked_answer_is_not_left_in_memory_for_the_next_runner():
    kept = []
    assert verdict(spoiled(1, kept.append))[1].status == "ok"
    assert kept[0].isnan().all()


@pytest.mark.parametrize(
    ("error", "ours", "status"),
    [(NotImplementedError, True, "skipped"), (RuntimeError, True, "failed"), (RuntimeError, False, "skipped")],
)
def test_only_a_crash_of_ours_is_a_failure(error, ours, status):
    def bind(case, inputs):
        raise error("two\nlines")

    call, result = verdict(bind, ours)
    assert (call, result.status) == (None, status)
    assert result.reason.endswith("two lines")


@pytest.mark.parametrize("draw", DRAWS)
def test_drawn_lengths_repeat_and_fill_the_batch(draw):
    lengths = draw_lengths(draw, 16384)
    assert lengths == draw_lengths(draw, 16384)
    assert all(64 <= length <= 8192 for length in lengths)
    assert 16384 - 64 < sum(lengths) <= 16384


@pytest.mark.parametrize(("causal", "window"), [(False, (-1, -1)), (True, (-1, 0))])
def test_the_varlen_peer_fits_this_torch(causal, window):
    case = Case((70, 30), heads=2, dim=16, causal=causal, dtype=torch.bfloat16, packed=True)
    call = runners.varlen_peer().bind(case, Inputs(*(x.to("meta") for x in case.inputs(CPU))))
    assert call.forward.keywords == {"window_size": window}
    assert [x.shape for x in call.forward_backward()] == [(100, 2, 16)] * 4


def test_rocm_is_not_offered_cudnn(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert [peer.name for peer in runners.dense_peers()] == ["flash", "efficient"]
