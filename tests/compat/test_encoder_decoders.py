"""T5 and Whisper match eager attention: encoder, decoder and cross-attention, and T5's relative bias."""

import pytest
import torch

from tests.compat.models import (
    FRAMES,
    LAYERS,
    assert_matches_eager,
    build,
    cast,
    checkpointed,
    generation_logits,
    packed_positions,
    padding_mask,
    tokens,
    with_gradients,
)
from warpwave.compat.transformers import watch

FAMILIES = ["t5", "whisper"]


def source(family, side, device, length=140):
    if family == "whisper":  # Its encoder takes no mask.
        return {"input_features": torch.randn(2, 8, 2 * FRAMES).to(device)}
    mask = padding_mask(side or "right", [length, length // 3 if side else length], device)
    return {"input_ids": tokens(2, length, device), "attention_mask": mask}


def training_run(family, side, device, source_length=140, length=37):
    inputs = source(family, side, device, source_length) | {"decoder_input_ids": tokens(2, length, device)}
    real = padding_mask(side or "right", [length, 4 if side else length], device)
    if side:
        inputs["decoder_attention_mask"] = real
    else:
        inputs.pop("attention_mask", None)
    return lambda model: with_gradients(model, model(**cast(inputs, model)).logits[real.bool()])


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_eager(family, side, device, quick_backend):
    run = training_run(family, side, device)
    assert assert_matches_eager(build(family, device).train(), run, backend=quick_backend).calls == 3 * LAYERS


def test_every_backend_trains_a_relative_bias(device, backend):
    model = build("t5", device, num_hidden_layers=1, num_decoder_layers=1).train()
    assert assert_matches_eager(model, training_run("t5", "right", device, 9, 6), backend=backend).calls == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradient_of_a_bias_that_layers_share(reentrant, device, quick_backend):
    model = build("t5", device).train()
    checkpointed(model, reentrant=reentrant)
    seen = assert_matches_eager(model, training_run("t5", "right", device, 20, 9), backend=quick_backend)
    assert seen.calls == 6 * LAYERS


@pytest.mark.parametrize("form", ["spans", "gaps", "bias"])
def test_a_relative_bias_joins_a_callers_mask(form, device, quick_backend):
    ids, values = tokens(2, 10, device), torch.randn(2, 1, 10, 10).to(device)
    seen = torch.ones_like(values).triu().bool() if form == "spans" else values > -0.5

    def run(model):
        mask = (values * (form == "bias")).to(model.dtype).masked_fill(~seen, torch.finfo(model.dtype).min)
        return with_gradients(model, model(ids, attention_mask=mask).last_hidden_state)

    assert_matches_eager(build("t5", device).encoder, run, backend=quick_backend)


def test_t5s_encoder_keeps_packed_documents_apart(device, quick_backend):
    ids, offsets = tokens(1, 30, device), torch.tensor([0, 11, 12, 30], device=device)

    def together(model):
        return with_gradients(model, model(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).last_hidden_state)

    def apart(model):
        return with_gradients(
            model, torch.cat([model(part).last_hidden_state for part in ids.split([11, 1, 18], 1)], 1)
        )

    assert_matches_eager(build("t5", device).encoder, together, apart, backend=quick_backend)


def test_whispers_decoder_takes_packed_documents_as_eager_does(device, quick_backend):
    inputs = source("whisper", None, device) | {"decoder_input_ids": tokens(2, 11, device)}
    inputs["decoder_position_ids"] = packed_positions([[4, 7], [9, 2]], device)

    def run(model):
        return with_gradients(model, model(**cast(inputs, model), use_cache=False).logits)

    assert_matches_eager(build("whisper", device), run, backend=quick_backend)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("family", "side"), [("t5", "left"), ("t5", "right"), ("whisper", None)])
def test_each_step_of_generate_matches_eager(family, side, cache, device, quick_backend):
    inputs = source(family, side, device, 20)

    def run(model):
        return generation_logits(model, cast(inputs, model), 5, cache_implementation=cache)

    assert assert_matches_eager(build(family, device), run, backend=quick_backend).calls == (1 + 2 * 5) * LAYERS


@pytest.mark.parametrize("family", FAMILIES)
def test_beam_search_picks_the_tokens_that_eager_does(family, device, quick_backend):
    if quick_backend == "hopper":
        pytest.skip("in bfloat16, rounding flips close choices")
    settings = source(family, "right", device, 20) | {"max_new_tokens": 5, "num_beams": 3, "no_repeat_ngram_size": 1}
    with watch() as seen:
        ours = build(family, device).generate(**settings)
    assert seen.backends == {quick_backend}
    assert torch.equal(ours, build(family, device, "eager").generate(**settings))


def test_whispers_token_timestamps_warn_and_leave_the_model_on_warpwave(device):
    model, inputs = build("whisper", device), source("whisper", None, device)
    model.generation_config.alignment_heads = [[1, 0]]
    with pytest.warns(UserWarning, match="eager attention instead of warpwave"):
        result = model.generate(**inputs, max_new_tokens=3, return_token_timestamps=True)
    assert result["token_timestamps"].isfinite().all()
    with watch() as seen:
        model(**inputs, decoder_input_ids=tokens(2, 3, device))
    assert seen.calls == 3 * LAYERS
