"""A patched model computes what it did, whatever its architecture, and says truly what was patched."""

import copy

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama

from tests.compat.patching.subjects import LAYERS, adapted, assert_as_close, assert_follows, batch, build, step
from warpwave.compat.transformers import patch, watch

pytestmark = pytest.mark.filterwarnings("error:.*holds all its logits")

WHOLE = {"norm": 2 * LAYERS + 1, "rotary": LAYERS, "mlp": LAYERS, "loss": 1}
EXPECTED = {
    "llama": WHOLE,
    "qwen3": WHOLE | {"norm": 4 * LAYERS + 1},
    "gemma2": WHOLE | {"norm": 4 * LAYERS + 1},
    "phi3": WHOLE,
    "granite": WHOLE,
    "qwen2_moe": WHOLE,
    "cohere": {"mlp": LAYERS, "loss": 1},
    "gpt2": {"loss": 1},
}


@pytest.mark.parametrize("family", EXPECTED)
def test_every_weight_gets_its_gradient(family, device, kernels, launched):
    _, done = assert_follows(build(family, device), batch(device), backend=kernels, mlp_tile=12)
    assert done.patched == EXPECTED[family]
    names = {"norm": "rms_norm_backward", "rotary": "rotary", "mlp": "swiglu_backward", "loss": "cross_entropy"}
    ran = {part for part, name in names.items() if name in launched}
    assert ran == (set(done.patched) if kernels == "portable" else set())


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
@pytest.mark.parametrize("tile", [None, 7])
def test_adapters_get_their_gradients(family, tile, device):
    model = adapted(build(family, device, attention_bias=family == "llama"))
    _, done = assert_follows(model, batch(device), mlp_tile=tile)
    assert done.patched["lora"] == LAYERS * (4 if family == "phi3" else 7)
    assert not done.left


@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, None), (torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16), (torch.float16, None),
     (torch.float16, torch.float16)],
    ids=str,
)  # fmt: skip
def test_16_bits_are_as_close_as_the_unpatched_model(dtype, autocast, device, kernels):
    model, inputs = adapted(build("llama", device, dtype), modules_to_save=["norm"]), batch(device, length=40)
    exact, patched = copy.deepcopy(model).float(), copy.deepcopy(model)
    patch(patched, attention=False, mlp_tile=48, backend=kernels)
    assert_as_close(step(patched, inputs, autocast), step(model, inputs, autocast), step(exact, inputs))


def test_attention_is_switched_and_counted(device):
    model = build("llama", device)
    with watch() as seen:
        patched, done = assert_follows(model, batch(device), attention=True)
    assert done.patched["attention"] == seen.calls == LAYERS
    assert (patched.config._attn_implementation, model.config._attn_implementation) == ("warpwave", "eager")


def test_a_model_with_its_own_attention_keeps_it(device):
    _, done = assert_follows(build("bloom", device), batch(device), attention=True)
    assert "attention" not in done.patched
    assert "BloomForCausalLM" in done.left["attention"]


def test_each_row_may_have_its_own_positions(device, kernels):
    inputs = batch(device) | {"position_ids": torch.stack([torch.arange(11), torch.arange(11) * 3]).to(device)}
    assert_follows(build("llama", device), inputs | {"attention_mask": torch.ones(2, 11).to(device)}, backend=kernels)


class Clamped(llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=30)) * self.up_proj(x))


class Dropping(llama.LlamaMLP):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.3, self.training)


class CentredRMSNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class OuterEpsilonRMSNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize("kind", [Clamped, Dropping, CentredRMSNorm, OuterEpsilonRMSNorm])
def test_a_layer_that_only_looks_familiar_is_left_and_named(kind):
    model, part = build("llama", "cpu").eval(), "mlp" if issubclass(kind, llama.LlamaMLP) else "norm"
    (model.model.layers[0].mlp if part == "mlp" else model.model.norm).__class__ = kind
    done = patch(model)
    assert done.patched[part] == WHOLE[part] - 1
    assert f"left: {part}: {kind.__name__} (1)" in str(done)


@pytest.mark.parametrize("activation", ["gelu", "relu", "quick_gelu"])
def test_other_activations_are_left(activation):
    assert "mlp" not in patch(build("llama", "cpu", hidden_act=activation)).patched
