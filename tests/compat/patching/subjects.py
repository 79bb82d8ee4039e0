"""Tiny models for training, and the comparison of a patched one with its unpatched twin."""

import copy

import peft
import torch
import transformers as hf

from tests.compat.models import VOCAB
from tests.quant.layers import random_layer
from warpwave.compat.transformers import patch

LAYERS, HIDDEN, INNER = 2, 64, 96
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.15,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_SETTINGS = {
    "gemma2": {"final_logit_softcapping": 2.0},  # A cap that bites.
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.4},
    "phi3": {"partial_rotary_factor": 0.5},
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "qwen2_moe": {
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "experts_implementation": "eager",
        "output_router_logits": True,
        "router_aux_loss_coef": 1.0,
    },
}


def build(family, device, dtype=torch.float32, **settings):
    """In training mode, with eager attention. No norm or bias keeps its first value, which would hide a fault."""
    config = hf.AutoConfig.for_model(family, **{**_SIZES, **_SETTINGS.get(family, {}), **settings})
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:
                weight += 0.3 * torch.randn_like(weight)
    return model.to(device, dtype).train()


def adapted(model, **options):
    """With adapters in float32, whose B is not zero."""
    settings = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).train()


def batch(device, rows=2, length=11):
    ids = torch.randint(VOCAB, (rows, length)).to(device)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape).to(device) < 0.25, -100)}


def step(model, inputs, autocast=None):
    """The loss and every gradient, by name."""
    model.zero_grad()
    with torch.autocast(inputs["input_ids"].device.type, autocast, enabled=autocast is not None):
        loss = model(**inputs, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()} | {
        name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None
    }


def assert_same(got, want):
    """For float32: each within 3e-5 of its largest value."""
    assert got.keys() == want.keys()
    floor = 1e-3 * max(x.abs().max() for name, x in want.items() if name != "loss" or len(want) == 1)
    for name, right in want.items():
        assert got[name].dtype == right.dtype, name
        assert (got[name] - right).abs().max() <= 3e-5 * max(right.abs().max(), floor), name


def assert_as_close(got, stock, exact):
    """For 16 bits: each no further from float32 than twice the unpatched model's error, and one rounding."""
    assert got.keys() == exact.keys()
    for name, right in exact.items():
        assert got[name].dtype == stock[name].dtype, name
        assert (got[name] - right).norm() <= 2 * (stock[name] - right).norm() + 2**-8 * right.norm(), name


def assert_follows(model, inputs, **options):
    """A patched copy gives the model's loss and gradients. Returns the copy and the report."""
    patched = copy.deepcopy(model)
    done = patch(patched, **{"attention": False, **options})
    assert_same(step(patched, inputs), step(model, inputs))
    return patched, done


def quantised(model, device, **options):
    """Every projection, and the head, becomes a random packed layer."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            made = random_layer(layer.in_features, layer.out_features, group_size=32, device=device, **options)
            model.set_submodule(name, made.layer)
    return model


def products(model, inputs):
    """The (rows, inner, columns) of each matrix product of a step. A dispatch mode would turn the kernels off."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        step(model, inputs)
    first = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    shapes = [event.input_shapes[first[event.name] :] for event in profile.events() if event.name in first]
    return [(*left, right[1]) for left, right, *_ in shapes]


def most_rows(model, inputs, columns):
    """Of the products of a step that have so many columns."""
    return max(rows for rows, _, width in products(model, inputs) if width == columns)
