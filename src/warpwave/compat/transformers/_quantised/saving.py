"""A loaded model as a GPTQ checkpoint, for `save_pretrained`: its tensors, and the config that describes them."""

import re
from collections import Counter
from typing import Any

from torch import Tensor, nn
from transformers.utils.quantization_config import QuantizationConfigMixin, QuantizationMethod

from warpwave.quant import stored
from warpwave.quant.formats import gptq
from warpwave.quant.formats.checkpoint import Checkpoint
from warpwave.quant.linear import QuantLinear
from warpwave.quant.packed import unpack
from warpwave.quant.problem import Packing, cdiv


class Config(QuantizationConfigMixin):
    """`model.config.quantization_config`. Transformers' own class for GPTQ has no room for single layers' settings."""

    def __init__(self, **entries: Any) -> None:
        vars(self).update(entries, quant_method=QuantizationMethod.GPTQ)


def first_config(checkpoint: Checkpoint) -> Config:
    """What the layers cannot tell later. The writer's name says whether version 1's zero points can be trusted."""
    settings = checkpoint.settings
    meta = {"meta": {"quantizer": settings.writers}} if settings.writers else {}
    return Config(checkpoint_format=settings.format or "gptq", **meta)


def describe(model: Any, config: Any, keeps_format: bool) -> None:
    """Bring `config` up to date with the model's layers.

    Version 1 is the more widely read, so a model from another format gets it, unless a zero point is 0.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}
    head, symmetric, has_zero = model.get_output_embeddings(), True, False
    for layer in layers.values():
        zeros = unpack(layer.packed).zeros
        symmetric = symmetric and bool((zeros == 2 ** (layer.packing.bits - 1)).all())
        has_zero = has_zero or not zeros.all()
    schemes = {name: (layer.packing.bits, _group_size(layer.packing)) for name, layer in layers.items()}
    counts = Counter(scheme for name, scheme in schemes.items() if layers[name] is not head)
    # A layer with one group also fits any size that covers its inputs.
    bits, size = max(counts, key=lambda scheme: (scheme[1] != -1, counts[scheme]), default=(4, -1))
    dynamic: dict[str, dict[str, int]] = {}
    for name, module in model.named_modules():
        if name in schemes and schemes[name] not in ((bits, size), (bits, -1 if module.in_features <= size else size)):
            dynamic[f"+:{re.escape(name)}$"] = {"bits": schemes[name][0], "group_size": schemes[name][1]}
        elif name not in schemes and isinstance(module, nn.Linear) and module is not head:
            dynamic[f"-:{re.escape(name)}$"] = {}
    vars(config).update(bits=bits, group_size=size, sym=symmetric, lm_head=isinstance(head, QuantLinear))
    config.desc_act = any(layer.order is not None or layer.groups is not None for layer in layers.values())
    config.dynamic = dynamic or None
    if not keeps_format:
        config.checkpoint_format = "gptq_v2" if has_zero else "gptq"


def state_dict(model: nn.Module, config: Any) -> dict[str, Tensor]:
    """With GPTQ's tensors, on the CPU, in place of the packed ones."""
    state = model.state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLinear):
            for key in (*stored.NAMES, "_extra_state"):
                state.pop(f"{name}.{key}", None)
            written = gptq.write(unpack(layer.packed), config.checkpoint_format)
            state.update({f"{name}.{part}": x for part, x in written.items()})
    return state


def _group_size(packing: Packing) -> int:
    size = packing.group_size or cdiv(packing.inputs, packing.groups)
    return size if size < packing.inputs else -1
