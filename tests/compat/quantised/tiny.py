"""Tiny quantised checkpoints, each with a twin in floats that has the very same weights."""

import torch
import transformers as hf
from transformers.pytorch_utils import Conv1D

import warpwave as ww
from tests.quant.formats import written

VOCAB = 96
_SIZES = {"vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOKENS = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}


def config_of(family="llama", **changes):
    own = {"gpt2": {"n_inner": 96}, "bloom": {}}.get(family, {"intermediate_size": 96, "num_key_value_heads": 1})
    return hf.AutoConfig.for_model(family, **_SIZES | _TOKENS | own | {"initializer_range": 0.1} | changes)


def quantise(twin, folder, format="gptq", settings=None, *, layers=None, **options):
    """Give `twin`'s linear layers random quantised weights, and save it so. Returns it.

    `layers` maps ends of names to options of their own, or to None for a layer that stays in floats.
    """
    layers, made = {"lm_head": None} | (layers or {}), {}
    for name, module in twin.named_modules():
        own = next((own for end, own in layers.items() if name.endswith(end)), {})
        if isinstance(module, torch.nn.Linear | Conv1D) and own is not None:
            flipped = isinstance(module, Conv1D)
            made[name] = written.matrix(*(module.weight if flipped else module.weight.T).shape, **options | own)
            module.weight = torch.nn.Parameter(made[name].weights.T if flipped else made[name].weights)
            if module.bias is not None:
                module.bias.data.normal_(std=0.3)
    plain = {
        name: x.detach().clone() for name, x in twin.named_parameters() if name.removesuffix(".weight") not in made
    }
    config = twin.config.to_diff_dict() | {"architectures": [type(twin).__name__], "dtype": "float16"}
    written.save(folder, made, format, settings, plain, config)
    return twin.eval()


def save(folder, format="gptq", settings=None, *, config=None, **options):
    return quantise(hf.AutoModelForCausalLM.from_config(config or config_of()), folder, format, settings, **options)


def load(folder, auto=hf.AutoModelForCausalLM, **options):
    return auto.from_pretrained(folder, **{"dtype": torch.float32} | options)


def packed_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, ww.QuantLinear)}


def ids(device="cpu"):
    return torch.randint(1, VOCAB, (2, 7), generator=torch.Generator().manual_seed(1)).to(device)


def assert_same(model, twin, layers=7):
    assert len(packed_layers(model)) == layers
    with torch.no_grad():
        ours, theirs = model(ids(model.device))[0], twin(ids(twin.device))[0]
    torch.testing.assert_close(ours.cpu(), theirs.cpu(), atol=1e-4, rtol=0)
