"""LoRA folded into its base, through everything that PEFT lets a user do to a layer."""

import copy

import peft
import pytest
import torch

from tests.compat.patching import subjects
from tests.compat.patching.subjects import LAYERS, adapted, assert_follows, assert_same, batch, build, quantised, step
from warpwave.compat.transformers import patch
from warpwave.layers import lora


@pytest.fixture
def folded(monkeypatch):
    """The adapter of each folded product."""
    seen, linear = [], lora.linear

    def recording(x, weight, bias, adapter, **options):
        seen.extend([adapter] if adapter else [])
        return linear(x, weight, bias, adapter, **options)

    monkeypatch.setattr(lora, "linear", recording)
    return seen


def pair(device, **options):
    model = adapted(build("llama", device), **options)
    patched = copy.deepcopy(model)
    patch(patched, attention=False, mlp_tile=None)
    return patched, model


def test_adapters_added_after_the_patch_are_folded(device, folded):
    model, inputs = build("llama", device), batch(device)
    patched = copy.deepcopy(model)
    assert "as they come" in patch(patched, attention=False).left["lora"]
    model, patched = adapted(model), adapted(patched)
    patched.load_state_dict(model.state_dict())
    assert_same(step(patched, inputs), step(model, inputs))
    assert len(folded) == 7 * LAYERS


@pytest.mark.parametrize("order", ["plain", "shuffled"])
@pytest.mark.parametrize("tile", [None, 8])
def test_a_4_bit_base(order, tile, device, kernels, folded):
    model = quantised(build("llama", device, num_hidden_layers=1), device, order=order, bias=True, backend=kernels)
    _, done = assert_follows(adapted(model), batch(device, rows=1), mlp_tile=tile)
    assert not done.left
    assert len(folded) >= done.patched["lora"] == 7


def test_a_4_bit_base_in_bfloat16(device):
    """Enough rows for the product to be handed to BLAS."""
    model, inputs = adapted(quantised(build("llama", device, torch.bfloat16), device)), batch(device, length=300)
    exact, patched = copy.deepcopy(model).float(), copy.deepcopy(model)
    patch(patched, attention=False)
    subjects.assert_as_close(step(patched, inputs), step(model, inputs), step(exact, inputs))


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"up_proj": 5}},
        {"target_modules": ["v_proj", "lm_head"]},
        {"target_modules": ["down_proj"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*save_embedding_layers", "error:.*holds all its logits")
def test_plain_lora_is_folded_however_it_is_set_up(options, device, folded):
    assert_follows(adapted(build("llama", device), **options), batch(device), mlp_tile=8)
    assert folded


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_other_kinds_run_pefts_code_and_are_named(options, device, folded):
    _, done = assert_follows(adapted(build("llama", device), **options), batch(device), mlp_tile=8)
    assert not folded
    assert "lora" not in done.patched
    assert "not plain LoRA" in done.left["lora"]


def test_disabled_merged_and_several_adapters(device, folded):
    models, inputs = pair(device), batch(device)
    patched, model = models

    def assert_agree(folds):
        folded.clear()
        torch.testing.assert_close(patched(**inputs).loss, model(**inputs).loss)
        assert bool(folded) == folds

    with patched.disable_adapter(), model.disable_adapter():
        assert_agree(False)
    for each in models:
        each.merge_adapter()
    assert_agree(False)
    for each in models:
        each.unmerge_adapter()
        torch.manual_seed(1)
        each.add_adapter("other", peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        each.set_adapter("other")
    assert_agree(True)
    for each in models:
        each.base_model.set_adapter(["default", "other"])
    assert_agree(False)
    patched, model = (each.merge_and_unload() for each in models)
    assert_agree(False)


@pytest.mark.parametrize("part", ["base_layer", "lora_A.default", "lora_B.default"])
def test_a_hook_inside_a_layer_still_acts(part, device):
    (patched, model), inputs = pair(device), batch(device)
    for each in (patched, model):
        each.get_submodule(f"base_model.model.model.layers.0.mlp.down_proj.{part}").register_forward_hook(
            lambda module, args, out: out * 2
        )
    assert_same(step(patched, inputs), step(model, inputs))


def test_dropout_draws_what_peft_draws(device, folded):
    inputs, results = batch(device), []
    for each in pair(device, lora_dropout=0.3):
        torch.manual_seed(1)
        results.append(step(each, inputs))
    assert_same(*results)
    assert {adapter.dropout for adapter in folded} == {0.3}


def test_tiles_repeat_their_dropout_in_the_backward(device):
    """The slope along the gradient, with the same draws on both sides, is the gradient's norm."""
    model, inputs = adapted(build("llama", device), lora_dropout=0.5, target_modules=r".*mlp.*proj"), batch(device)
    patch(model, attention=False, mlp_tile=8)
    torch.manual_seed(1)
    step(model, inputs)
    trained = [x for x in model.parameters() if x.requires_grad]
    norm, size, losses = torch.cat([x.grad.flatten() for x in trained]).norm(), 2e-3, []
    for move in (size, -2 * size):
        with torch.no_grad():
            for x in trained:
                x += move * x.grad / norm
            torch.manual_seed(1)
            losses.append(model(**inputs).loss)
    torch.testing.assert_close((losses[0] - losses[1]) / (2 * size), norm, rtol=0.01, atol=0)


def _recomputing(part, device):
    """A patched model whose backward computes this part again, and a function that gives its loss."""
    target, dtype = {"mlp": ("down_proj", None), "loss": ("lm_head", torch.float16)}[part]
    model, inputs = adapted(build("llama", device), target_modules=[target], lora_dropout=0.5), batch(device)
    patch(model, attention=False, mlp_tile=4 if part == "mlp" else None)

    def loss():
        torch.manual_seed(0)
        with torch.autocast(torch.device(device).type, dtype, enabled=dtype is not None):
            return model(**inputs, use_cache=False).loss

    return model, loss


@pytest.mark.parametrize("part", ["mlp", "loss"])
def test_eval_between_the_passes_does_not_change_the_gradients(part, device):
    model, loss = _recomputing(part, device)
    trained = [x for x in model.parameters() if x.requires_grad]
    want, pending = torch.autograd.grad(loss(), trained), loss()
    model.eval()
    torch.testing.assert_close(torch.autograd.grad(pending, trained), want)
    assert not any(x.training for x in model.modules())


@pytest.mark.parametrize("part", ["mlp", "loss"])
def test_a_step_between_the_passes_is_refused_as_autograd_refuses_it(part, device):
    model, loss = _recomputing(part, device)
    pending = loss()
    loss().backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    with pytest.raises(RuntimeError, match="changed between its forward and its backward"):
        pending.backward()
