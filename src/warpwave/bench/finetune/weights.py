"""Random frozen weights, made on the device, and Transformers models that share them."""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from warpwave.bench.generate.models import RandomWeights
from warpwave.llm import config as llm_config
from warpwave.llm.weights import EMBEDDINGS, FINAL_NORM, HEAD, modules_of
from warpwave.quant.linear import QuantLinear
from warpwave.quant.packed import Packed

DTYPE = torch.bfloat16


class Frozen:
    """With `packed`, the projections have 4 bits in groups of 128, and never exist as floats."""

    def __init__(self, config: Any, device: torch.device, *, packed: bool) -> None:
        self.config, self.device = config, device
        sizes = llm_config.parse(config.to_dict())
        random, table = RandomWeights(sizes), (sizes.vocab, sizes.hidden)
        self.shapes = {EMBEDDINGS: table, FINAL_NORM: table[1:], HEAD: table}
        self.shapes |= {name: x for layer in range(sizes.layers) for name, x in modules_of(sizes, layer).items()}
        self._weights: dict[str, nn.Parameter | Packed] = {}
        for name, shape in self.shapes.items():
            if packed and name.endswith("_proj"):
                layer: Any = random.linear(name, shape, device, DTYPE, None)
                self._weights[name] = layer.packed
            else:
                weight = random.tensor(name, shape, device, DTYPE).mul_(random.gain(name))
                self._weights[name] = nn.Parameter(weight, requires_grad=False)

    def model(self) -> Any:
        """With SDPA. Its modules and its config are its own, so patching it leaves the others alone."""
        config = copy.deepcopy(self.config)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE, attn_implementation="sdpa")
        for name, weight in self._weights.items():
            if isinstance(weight, Packed):
                model.set_submodule(name, QuantLinear(weight))
            else:
                model.get_submodule(name).weight = weight
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(self.device)
        return model
