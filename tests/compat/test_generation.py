"""`generate` matches eager attention. Prompts are longer than the sliding windows."""

import pytest
import torch

from tests.compat.models import DECODERS, LAYERS, assert_matches_eager, build, generation_logits, padding_mask, tokens
from warpwave.compat.transformers import watch


def prompt(padded, device, length=12):
    ids = tokens(2, length, device)
    return {"input_ids": ids, "attention_mask": padding_mask("left", [length, 3 if padded else length], device)}


def assert_steps_match_eager(model, inputs, backend, steps=7, **settings):
    return assert_matches_eager(
        model, lambda model: generation_logits(model, inputs, steps, **settings), backend=backend
    )


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", [*DECODERS, "gemma2", "gemma3_text", "gpt_oss"])
def test_each_step_matches_eager(family, cache, padded, device, quick_backend):
    model, inputs = build(family, device), prompt(padded, device)
    assert assert_steps_match_eager(model, inputs, quick_backend, cache_implementation=cache).calls == 7 * LAYERS


def test_every_backend_generates(device, backend):
    model = build("llama", device, num_hidden_layers=1)
    assert_steps_match_eager(model, prompt(True, device, length=6), backend, steps=2, cache_implementation="static")


@pytest.mark.parametrize("backend", ["portable"], indirect=True)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_every_step_after_the_prompt_takes_the_decode_kernel(family, cache, padded, device, backend, launched):
    layers = 1 if family == "llama" else LAYERS
    model, inputs = build(family, device, num_hidden_layers=layers), prompt(padded, device, length=17)
    assert_steps_match_eager(model, inputs, backend, steps=3, cache_implementation=cache)
    kernels = [name for name in launched if name.startswith("portable")]
    assert kernels == ["portable_forward"] * layers + ["portable_decode"] * 2 * layers


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_outgrows_the_window(cache, device, quick_backend):
    inputs = prompt(False, device, length=2)
    assert_steps_match_eager(build("qwen2", device), inputs, quick_backend, cache_implementation=cache)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", DECODERS)
def test_chunked_prefill_matches_eager(family, cache, padded, device, quick_backend):
    model, inputs = build(family, device), prompt(padded, device)
    assert_steps_match_eager(model, inputs, quick_backend, steps=2, cache_implementation=cache, prefill_chunk_size=4)


def test_chunked_attention_generates(device, quick_backend):
    assert_steps_match_eager(build("llama4_text", device), prompt(True, device), quick_backend)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", DECODERS)
def test_search_picks_the_tokens_that_eager_does(family, cache, beams, device, quick_backend):
    if quick_backend == "hopper":
        pytest.skip("in bfloat16, rounding flips close choices")
    inputs = prompt(True, device)
    settings = {"max_new_tokens": 6, "num_beams": beams, "cache_implementation": cache, "disable_compile": True}
    with watch() as seen:
        ours = build(family, device).generate(**inputs, **settings)
    assert seen.backends == {quick_backend}
    assert torch.equal(ours, build(family, device, "eager").generate(**inputs, **settings))
