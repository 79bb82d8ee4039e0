"""The check of `bench generate`, on a narrow model as deep as the real one: rounding passes, and faults do not."""

import math

import pytest
import torch

from warpwave.attn.rotary import Rotary
from warpwave.bench.generate import check, models
from warpwave.bench.generate.serving import ALONE
from warpwave.bench.generate.subject import Subject, Work
from warpwave.llm.network import Block
from warpwave.llm.step import Step
from warpwave.quant import reference

NARROW = models.settings_of("8b") | {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def wrong_position(monkeypatch, engine):
    forward = Block.forward

    def turned_late(block, x, residual, rotary, past):
        late = Rotary(rotary.cos.roll(1, 0), rotary.sin.roll(1, 0))
        return forward(block, x, residual, late if x.shape[1] == 1 else rotary, past)

    monkeypatch.setattr(Block, "forward", turned_late)


def wrong_page(monkeypatch, engine):
    start = Step.start

    def misled(step, *arguments):
        start(step, *arguments)
        step._pasts[0].table[0, 1] = step._pasts[0].table[0, 0]

    monkeypatch.setattr(Step, "start", misled)


def wrong_zero_points(monkeypatch, engine):
    for block in engine.network.stages[0].blocks:
        block.down.parts[0].pairs += 1


def weights_in_bf16(monkeypatch, engine):
    """As a GPU's kernels round them."""
    exact = reference.weights
    monkeypatch.setattr(reference, "weights", lambda *arguments: exact(*arguments).bfloat16().float())


def judged(device, change, **keywords):
    subject = Subject("narrow", NARROW, {"device": device, "dtype": "bfloat16", **keywords})
    work = Work.of(subject, *((2048, 64) if device == "cuda" else (192, 3)), 1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        change(monkeypatch, engine := work.engine())
        traces = check.traces_of(engine, work, ALONE)
    return check.Judge(work)(ALONE, traces), check.tolerance_of(work)


@pytest.mark.parametrize("cache_dtype", [None, pytest.param("float8", marks=pytest.mark.slow)])
def test_rounding_passes_with_room_to_spare(device, cache_dtype):
    result, tolerance = judged(device, weights_in_bf16, cache_dtype=cache_dtype)
    assert result.status == "ok"
    assert 0 < result.error < tolerance / 1.5


@pytest.mark.parametrize("fault", [wrong_position, wrong_page, pytest.param(wrong_zero_points, marks=pytest.mark.slow)])
def test_a_fault_fails(device, fault):
    result, _ = judged(device, fault)
    assert result.status == "wrong"
    assert "is off by" in result.reason


def test_the_error_is_that_of_the_worst_position_whatever_its_mean():
    want = torch.randn(50, 64)
    got = want.clone()
    got[7] *= 1.5
    assert check.logit_error(got + 100, want - 3) == pytest.approx(0.5, rel=1e-3)
    for bad in (math.nan, math.inf):
        assert check.logit_error(want.index_fill(1, torch.tensor(3), bad), want) == math.inf
