"""Letting FSDP shard a quantised layer. It shards parameters, and a `QuantLinear` keeps its weights in buffers."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from warpwave.quant.linear import QuantLinear

_SHARDED = {"qweight": "sharded_qweight", "pairs": "sharded_pairs"}  # The others have just one number an input.


def lend(unit: nn.Module) -> None:
    """Move the packed weights in `unit` to frozen parameters, which are lent to their layers in each of its passes.

    Call this just before `fully_shard(unit)`. Layers of a unit that came earlier are left to it.
    """
    layers = [x for x in unit.modules() if isinstance(x, QuantLinear) and not hasattr(x, _SHARDED["qweight"])]
    for layer in layers:
        for name, sharded in _SHARDED.items():
            words = getattr(layer, name)
            # Older FSDPs take only floats. They copy the bits, and compute nothing with a frozen parameter.
            layer.register_parameter(sharded, nn.Parameter(words.view(torch.float32), requires_grad=False))
            setattr(layer, name, words.new_empty(0))
    if layers:
        # On the unit, since a patched block need not call its layers. FSDP puts its own hook, which gathers, first.
        unit.register_forward_pre_hook(partial(_point_at_gathered, layers))


def _point_at_gathered(layers: Sequence[QuantLinear], *_: object) -> None:
    """FSDP empties this storage after the pass, and fills the same one for the backward, where the view holds again."""
    for layer in layers:
        for name, sharded in _SHARDED.items():
            setattr(layer, name, getattr(layer, sharded).data.view(torch.int32))
