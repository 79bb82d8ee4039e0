"""`register` and `watch`."""

import importlib
import sys

import pytest
import transformers as hf

import warpwave.compat
from tests.compat.models import LAYERS, build, tokens
from warpwave.compat.transformers import register, watch


def installed():
    return (
        hf.AttentionInterface().get("warpwave"),
        hf.AttentionMaskInterface().get("warpwave"),
        hf.PreTrainedModel.get_correct_attn_implementation,
        hf.PreTrainedModel.set_attn_implementation,
        hf.WhisperForConditionalGeneration.generate,
    )


def test_importing_patches_nothing(monkeypatch):
    register()
    before = installed()
    monkeypatch.delattr(warpwave.compat, "transformers")
    for name in [name for name in sys.modules if name.startswith("warpwave.compat.transformers")]:
        monkeypatch.delitem(sys.modules, name)
    assert importlib.import_module("warpwave.compat.transformers").register is not register
    assert installed() == before


def test_registering_twice_changes_nothing():
    register()
    before = installed()
    register()
    assert None not in before
    assert installed() == before


def test_a_loaded_model_can_switch(device, quick_backend):
    model, ids = build("llama", device, "sdpa").bfloat16(), tokens(1, 4, device)
    with watch() as before:
        model(ids)
    model.set_attn_implementation("warpwave")
    with watch() as after:
        model(ids)
    assert (before.calls, before.backends) == (0, set())
    assert (after.calls, after.backends) == (LAYERS, {quick_backend})


def test_a_switch_reaches_parts_that_hold_a_copy_of_the_config(device):
    model, ids = build("t5", device, "sdpa"), tokens(1, 4, device)
    for name, calls in (("warpwave", 3 * LAYERS), ("eager", 0)):
        model.set_attn_implementation(name)
        with watch() as seen:
            model(ids, decoder_input_ids=ids)
        assert seen.calls == calls


def test_a_subclass_of_a_supported_model_is_accepted(device):
    class Custom(hf.LlamaForCausalLM):
        pass

    with watch() as seen:
        Custom(build("llama", device).config).to(device)(tokens(1, 4, device))
    assert seen.calls == LAYERS


def test_watches_nest_and_stop_counting_after_an_error(device):
    model, ids = build("llama", device), tokens(1, 4, device)
    with watch() as outer:
        with pytest.raises(NotImplementedError), watch() as inner:
            model(ids)
            model(ids, output_attentions=True)
        model(ids)
    model(ids)
    assert (inner.calls, outer.calls) == (LAYERS, 2 * LAYERS)
