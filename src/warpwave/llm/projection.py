"""The linear layers of a model that share an input, as one product."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from warpwave.quant.linear import QuantLinear
from warpwave.quant.packed import stack


class Update(NamedTuple):
    """A LoRA update, `x @ down.T @ up.T`, with its scale folded in."""

    down: Tensor
    up: Tensor


class Projection(nn.Module):
    """Its result is that of each of `parts`, side by side. They are kept apart if they cannot be joined."""

    def __init__(self, parts: Mapping[str, nn.Linear], fused: bool) -> None:
        super().__init__()
        self.shapes = {name: (part.out_features, part.in_features) for name, part in parts.items()}
        layers = list(parts.values())
        one = _joined(layers) if fused and len(layers) > 1 else None
        self.parts = nn.ModuleList(layers if one is None else [one])
        self.update: Update | None = None

    def forward(self, x: Tensor) -> Tensor:
        results = [part(x) for part in self.parts]
        out = results[0] if len(results) == 1 else torch.cat(results, -1)
        if self.update is not None:
            out.view(-1, out.shape[-1]).addmm_(x.flatten(0, -2) @ self.update.down.T, self.update.up.T)
        return out

    def joined_update(self, updates: Mapping[str, Update]) -> Update | None:
        """One for the whole, from those of its parts that `updates` has."""
        like = next((updates[name].up for name in self.shapes if name in updates), None)
        if like is None:
            return None
        each = [
            updates.get(name, Update(like.new_zeros(0, inputs), like.new_zeros(outputs, 0)))
            for name, (outputs, inputs) in self.shapes.items()
        ]
        return Update(torch.cat([one.down for one in each]), torch.block_diag(*(one.up for one in each)))


def dense(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def _joined(layers: Sequence[nn.Linear]) -> nn.Linear | None:
    quantised = [layer for layer in layers if isinstance(layer, QuantLinear)]
    if not quantised:
        return dense(torch.cat([layer.weight for layer in layers]), _biases(layers))
    packed = stack([layer.packed for layer in quantised]) if len(quantised) == len(layers) else None
    return None if packed is None else QuantLinear(packed, _biases(layers), quantised[0].backend)


def _biases(layers: Sequence[nn.Linear]) -> Tensor | None:
    like = next((layer.bias for layer in layers if layer.bias is not None), None)
    if like is None:
        return None
    return torch.cat([like.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers])
