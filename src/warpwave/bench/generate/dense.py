"""The peer for prompts: the model in Transformers, with our weights unpacked."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from warpwave.bench.generate.subject import Subject, Work
from warpwave.llm.placement import amount, free_bytes
from warpwave.llm.projection import dense
from warpwave.llm.weights import EMBEDDINGS, FINAL_NORM, HEAD, modules_of
from warpwave.quant.linear import QuantLinear

_LEFT_OUT = ("model_type", "quantization_config", "auto_map", "rope_scaling", "rope_theta", "dtype", "torch_dtype")


def model_of(work: Work) -> nn.Module:
    subject, config, dtype = work.subject, work.subject.config, work.layout.dtype
    device, table = work.devices[0], (config.vocab, config.hidden)
    if len(work.devices) > 1 or subject.updates:
        raise NotImplementedError("it is not built for an adapter, or for a model that is split over devices")
    shapes = {EMBEDDINGS: table, FINAL_NORM: table[1:]} | ({} if subject.weights.tied else {HEAD: table})
    shapes |= {name: shape for layer in range(config.layers) for name, shape in modules_of(config, layer).items()}
    if (needed := sum(map(math.prod, shapes.values())) * dtype.itemsize) > (free := free_bytes(device)):
        raise NotImplementedError(f"its weights need {amount(needed)}, and {amount(free)} is free")
    model = _empty(subject, dtype)
    for name, shape in shapes.items():
        if name == EMBEDDINGS or len(shape) == 1:
            model.get_submodule(name).weight = nn.Parameter(subject.weights.tensor(name, shape, device, dtype), False)
        else:
            layer = subject.weights.linear(name, shape, device, dtype, None)
            weight = layer.dequantize(dtype) if isinstance(layer, QuantLinear) else layer.weight
            model.set_submodule(name, dense(weight, layer.bias))
    if subject.weights.tied:
        model.lm_head = dense(model.model.embed_tokens.weight)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model.eval()


@torch.no_grad()
def last_logits(model: nn.Module, ids: Tensor) -> Tensor:
    return model(input_ids=ids, use_cache=True, logits_to_keep=1).logits[0]


def _empty(subject: Subject, dtype: torch.dtype) -> Any:
    settings = {key: value for key, value in subject.content.items() if key not in _LEFT_OUT}
    settings |= {"rope_parameters": dict(subject.config.rope.parameters), "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(subject.config.family, **settings)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
