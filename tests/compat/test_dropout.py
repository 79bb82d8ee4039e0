"""Attention dropout. The draws differ from eager attention's, so these test all that does not depend on them."""

import pytest
import torch
from transformers.models.llama.modeling_llama import eager_attention_forward

import warpwave as ww
from tests.compat.models import (
    FRAMES,
    LAYERS,
    assert_matches_eager,
    build,
    cast,
    checkpointed,
    padding_mask,
    tokens,
    with_gradients,
)
from warpwave.compat.transformers import watch
from warpwave.compat.transformers._layer import attend

RATE = 0.25
RATE_NAMES = {
    "gpt2": "attn_pdrop",
    "bert": "attention_probs_dropout_prob",
    "gemma2": "attention_dropout",
    "gpt_oss": "attention_dropout",
    "t5": "dropout_rate",
    "vit": "attention_probs_dropout_prob",
    "whisper": "attention_dropout",
}


def dropping(family, device, backend=None):
    model = build(family, device, **{RATE_NAMES[family]: RATE})
    return model.bfloat16() if backend == "hopper" else model


def batch(family, device):
    ids = tokens(2, 12, device)
    text = {"input_ids": ids, "attention_mask": padding_mask("right", [12, 7], device)}
    return {
        "t5": text | {"decoder_input_ids": ids},
        "vit": {"pixel_values": torch.randn(2, 3, 24, 24).to(device)},
        "whisper": {"input_features": torch.randn(2, 8, 2 * FRAMES).to(device), "decoder_input_ids": ids},
    }.get(family, text)


def step(model, inputs, seed):
    model.zero_grad()
    torch.manual_seed(seed)
    return with_gradients(model, model(**cast(inputs, model), use_cache=False).logits)


@pytest.mark.parametrize("family", RATE_NAMES)
def test_the_models_rate_reaches_every_layer_and_only_in_training(family, device, quick_backend, monkeypatch):
    rates, attention = [], ww.attention

    def recorded(q, k, v, **options):
        rates.append(options.get("dropout", 0))
        return attention(q, k, v, **options)

    monkeypatch.setattr(ww, "attention", recorded)
    inputs, layers = batch(family, device), 3 * LAYERS if family in ("t5", "whisper") else LAYERS

    def run(model):
        return (model(**cast(inputs, model)).logits[:, :7],)

    assert_matches_eager(dropping(family, device), run, backend=quick_backend)
    with watch() as seen:
        run(dropping(family, device, quick_backend).train())
    assert rates == [0] * layers + [RATE] * layers
    assert seen.backends == {quick_backend}


def test_a_rate_passed_in_eval_mode_is_ignored_as_in_eager(device):
    q, k, v = torch.randn(3, 1, 2, 9, 16, device=device)
    module = torch.nn.Module().eval()
    assert torch.equal(attend(module, q, k, v, None, dropout=RATE)[0], attend(module, q, k, v, None)[0])


def test_a_seed_repeats_its_draws_whether_watched_or_not(device, quick_backend):
    model, inputs = dropping("gpt2", device, quick_backend).train(), batch("gpt2", device)
    with watch() as seen:
        first = step(model, inputs, seed=1)[0]
    assert seen.backends == {quick_backend}
    assert torch.equal(step(model, inputs, seed=1)[0], first)
    assert not torch.equal(step(model, inputs, seed=2)[0], first)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
def test_checkpointing_draws_the_same_again(family, reentrant, device, quick_backend):
    model, inputs = dropping(family, device, quick_backend).train(), batch(family, device)
    kept = step(model, inputs, seed=1)
    checkpointed(model, reentrant=reentrant)
    with watch() as seen:
        recomputed = step(model, inputs, seed=1)
    assert (seen.calls, seen.backends) == (2 * LAYERS, {quick_backend})
    assert torch.equal(recomputed[0], kept[0])
    # A GPU may add up a gradient in another order. Other draws would change it by a large part of its size.
    limit = 4 * torch.finfo(torch.bfloat16).eps if quick_backend == "hopper" else 2e-5
    for ours, expected in zip(recomputed[1:], kept[1:], strict=True):
        assert (ours - expected).abs().max() <= limit * expected.abs().max()


def test_the_mean_and_spread_over_draws_are_those_of_eager(device, quick_backend):
    draws, dtype = 2000, torch.bfloat16 if quick_backend == "hopper" else torch.float32
    module = torch.nn.Module()
    module.num_key_value_groups = 1
    # Each batch row is one draw.
    q, k, v = torch.randn(3, 1, 2, 9, 64).to(device, dtype).expand(-1, draws, -1, -1, -1).contiguous()
    with watch() as seen:
        ours = attend(module, q, k, v, None, dropout=RATE, scaling=0.1)[0].float()
    assert seen.backends == {quick_backend}

    def eager(rate):
        return eager_attention_forward(module, q.float(), k.float(), v.float(), None, scaling=0.1, dropout=rate)[0]

    mean, spread = eager(0.0)[0], eager(RATE).std(0)
    assert ((ours.mean(0) - mean).abs() <= 5 * spread / draws**0.5 + torch.finfo(dtype).eps * mean.abs()).all()
    assert (ours.std(0) / spread).mean().item() == pytest.approx(1, abs=0.03)
