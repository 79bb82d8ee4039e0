"""A patched model is still an ordinary module: it saves, copies, prints, generates and compiles."""

import copy
import inspect
import pickle
import types

import pytest
import torch
import transformers as hf
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, attach_execution_device_hook

from tests.compat.patching.subjects import LAYERS, adapted, assert_same, batch, build, step
from warpwave.compat.transformers import patch
from warpwave.compat.transformers._patching import swap


def looks(model):
    weights = {name: x.data_ptr() for name, x in model.state_dict().items()}
    return weights, repr(model), [inspect.signature(x.forward) for x in model.modules()]


@pytest.mark.parametrize("with_adapters", [False, True])
def test_keys_storage_repr_and_signatures_stay(with_adapters):
    model = adapted(build("llama", "cpu")) if with_adapters else build("llama", "cpu")
    before, generator = looks(model), torch.get_rng_state()
    patch(model, offload=True)
    assert looks(model) == before
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_saved_model_loads_as_a_stock_one(tmp_path):
    model, inputs = build("llama", "cpu"), batch("cpu")
    patch(model)
    model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    assert type(loaded) is hf.LlamaForCausalLM
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_same(step(loaded, inputs), step(model, inputs))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_clone_is_patched_and_has_its_own_weights(clone, device):
    model, inputs = build("llama", device), batch(device)
    patch(model, attention=False, mlp_tile=8)
    want, other = step(model, inputs), clone(model)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
    assert other(**inputs).logits is None
    assert_same(step(other, inputs), want)


def test_other_models_are_untouched_and_a_second_call_replaces_the_first(device, launched):
    model, other, inputs = build("llama", device), build("llama", device), batch(device)
    patch(model, attention=False, backend="portable")
    step(other, inputs)
    assert not launched
    done = patch(model, attention=False, rotary=False, mlp=False, loss=False, backend="portable")
    step(model, inputs)
    assert done.patched == {"norm": 2 * LAYERS + 1}
    assert set(launched) == {"rms_norm", "rms_norm_backward"}


def test_generation_gives_the_same_tokens(device):
    model, ids = adapted(build("llama", device)).eval(), batch(device)["input_ids"]
    want = model.generate(ids, max_new_tokens=4, do_sample=False)
    patch(model, mlp_tile=8)
    assert torch.equal(model.generate(ids, max_new_tokens=4, do_sample=False), want)


def test_inference_mode_then_training(device):
    model, inputs = adapted(build("llama", device)), batch(device)
    want = step(model, inputs)
    patch(model, attention=False, mlp_tile=8)
    with torch.inference_mode():
        torch.testing.assert_close(model(**inputs).loss, want["loss"])
    assert_same(step(model, inputs), want)


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_layers_keep_the_fused_loss_and_a_whole_model_says_that_it_does_not(whole, device, recwarn):
    model, inputs = adapted(build("llama", device, num_hidden_layers=1)), batch(device)
    want, graphs = step(model, inputs), []
    patch(model, attention=False)
    torch._dynamo.reset()
    compiled = model if whole else model.get_base_model().model.layers[0]
    compiled.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=not whole)
    assert_same(step(model, inputs), want)
    assert any(node.target is torch.nn.functional.silu for graph in graphs for node in graph.graph.nodes)
    assert (model(**inputs, use_cache=False).logits is not None) == whole
    assert any("compile its layers" in str(warning.message) for warning in recwarn) == whole


def test_a_model_with_no_head_gets_the_rest(device):
    model, ids = build("llama", device).model, batch(device)["input_ids"]
    want = model(ids).last_hidden_state
    done = patch(model, attention=False)
    assert done.left["loss"] == "the model has none"
    torch.testing.assert_close(model(ids).last_hidden_state, want, atol=1e-4, rtol=0)


def test_a_model_dispatched_by_accelerate_runs_the_kernels(device, launched):
    model, inputs = build("llama", device), batch(device)
    want = step(model, inputs)
    attach_execution_device_hook(model, device)
    patch(model, attention=False, backend="portable")
    assert_same(step(model, inputs), want)
    assert {"rms_norm_backward", "swiglu_backward", "rotary", "cross_entropy"} <= set(launched)


def test_ours_take_the_place_of_kernels_from_the_hub_and_keep_it(device, monkeypatch):
    """As `kernels` leaves a model on a GPU, with no Hub to fetch from."""
    model, inputs = build("llama", device), batch(device)
    want = step(model, inputs)
    monkeypatch.setattr(type(model.model.norm), "kernel_layer_name", "RMSNorm", raising=False)
    swap._subclass.cache_clear()
    for module in (model.model.norm, model.model.layers[0].mlp.act_fn):
        module.forward = types.MethodType(lambda self, x: pytest.fail("the Hub's kernel ran"), module)
        module._kernel_repo = "a repository"
    assert patch(model, attention=False, backend="portable").left.keys() == {"lora"}
    assert_same(step(model, inputs), want)
    assert not type(model.model.norm).kernel_condition(model.model.norm)
    patch(model, attention=False, norm=False)
    assert type(model.model.norm).kernel_condition(model.model.norm)


@pytest.mark.parametrize(("name", "part"), [("model.norm", "norm"), ("model.layers.0.mlp.act_fn", "mlp")])
@pytest.mark.parametrize("dispatched", [False, True])
def test_a_forward_that_someone_replaced_is_kept(name, part, dispatched, device):
    model, inputs = build("llama", device), batch(device)
    model.get_submodule(name).forward = torch.tanh
    if dispatched:
        add_hook_to_module(model.get_submodule(name), AlignDevicesHook(device))
    want = step(model, inputs)
    assert part in patch(model, attention=False).left
    assert_same(step(model, inputs), want)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"mlp_tile": 0}, "mlp_tile is 0"), ({"mlp_tile": True}, "mlp_tile is True"), ({"backend": "cuda"}, "cuda")],
)
def test_a_bad_option_is_refused_before_anything_changes(options, words):
    model = build("llama", "cpu")
    with pytest.raises(ValueError, match=words):
        patch(model, **options)
    assert (type(model), model.config._attn_implementation) == (hf.LlamaForCausalLM, "eager")


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), "meta-llama/Meta-Llama-3-8B"])
def test_what_is_no_transformers_model_is_refused(model):
    with pytest.raises(TypeError, match=f"not {type(model).__name__}"):
        patch(model)


@pytest.mark.parametrize("part", ["norm", "mlp", "tiles", "lora", "loss", "loss in float16"])
def test_a_second_derivative_is_refused_and_not_dropped(part, device):
    """Asked for certain gradients, as in meta-learning, autograd passes by the error of `once_differentiable`."""
    pytest.importorskip("triton")  # Without its kernel the activation has a second derivative.
    model, half = adapted(build("llama", device)), part == "loss in float16"
    parts = {name: part.startswith(name) for name in ("attention", "norm", "rotary", "lora", "loss")}
    tile = 4 if part == "tiles" else None
    patch(model, **parts, mlp=part in ("mlp", "tiles"), mlp_tile=tile, backend="portable")
    trained = [x for x in model.parameters() if x.requires_grad]
    with torch.autocast(torch.device(device).type, torch.float16, enabled=half):
        loss = model(**batch(device), use_cache=False).loss
    with pytest.raises(NotImplementedError, match="second derivative"):
        first = torch.autograd.grad(loss, trained, create_graph=True)
        torch.autograd.grad(loss + sum(x.square().sum() for x in first), trained)
