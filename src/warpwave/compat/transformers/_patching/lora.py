"""PEFT's LoRA layers, over a plain or a quantised linear layer. PEFT is never imported from here."""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from warpwave.compat.transformers._patching import swap
from warpwave.compat.transformers._patching.inspection import is_bare, is_plain
from warpwave.layers import lora
from warpwave.layers.autocast import dtype_followed
from warpwave.quant import execute
from warpwave.quant.linear import QuantLinear
from warpwave.quant.packed import Packed


@dataclass(frozen=True)
class Fold:
    def __call__(self, module: Any, stock: swap.Stock, *args: Any, **kwargs: Any) -> Any:
        parts = _parts(module, args[0]) if len(args) == 1 and not kwargs else None
        return stock(module, *args, **kwargs) if parts is None else lora.linear(args[0], *parts)


def is_candidate(module: nn.Module) -> bool:
    return "lora_A" in module._modules


def recognise(module: Any) -> Fold | None:
    plain = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    if swap.stock_class(module) is not plain or swap.stock_class(module.base_layer) not in (nn.Linear, QuantLinear):
        return None
    variants = getattr(module, "lora_variant", ())
    return Fold() if any(name not in variants and b.bias is None for name, b in module.lora_B.items()) else None


def adopt(child: nn.Module) -> None:
    """For the parent of a linear layer, which PEFT gives a LoRA layer in that one's place."""
    if is_candidate(child):
        swap.install(child, swap.FORWARD, recognise(child))


def graph_of(module: nn.Module, x: Tensor) -> Tensor:
    """The module's result, with its values left out if that saves its product."""
    parts: tuple[Tensor | lora.Frozen, Tensor | None, lora.Adapter | None] | None = None
    if getattr(module, swap.FORWARD, None) == Fold():
        parts = _parts(module, x) if is_bare(module, swap.stock_class(module)) else None
    elif is_plain(x) and (base := _base(module, x)) is not None:
        parts = *base, None
    return module(x) if parts is None else lora.linear(x, *parts, values=False)


def _parts(module: Any, x: Any) -> tuple[Tensor | lora.Frozen, Tensor | None, lora.Adapter] | None:
    """None unless, just now, the layer is its base and one plain adapter."""
    if not is_plain(x) or module.disable_adapters or module.merged:
        return None
    held = module._modules
    names = [name for name in module.active_adapters if name in held["lora_A"]]
    if len(names) != 1 or names[0] in getattr(module, "lora_variant", ()):
        return None
    a, b, dropout = (held[kind][names[0]] for kind in ("lora_A", "lora_B", "lora_dropout"))
    base, scale = _base(held["base_layer"], x), module.scaling[names[0]]
    if base is None or not (is_bare(a, nn.Linear) and is_bare(b, nn.Linear) and is_plain(x, a.weight, b.weight)):
        return None
    if a.bias is not None or b.bias is not None or not isinstance(scale, int | float) or a.weight.device != x.device:
        return None
    if not (is_bare(dropout, nn.Identity) or is_bare(dropout, nn.Dropout)):
        return None
    # Wider adapters are there to keep their gradients from underflowing, and with no autocast PEFT honours that.
    if dtype_followed(x) == torch.float16 != dtype_followed(a.weight):
        return None
    return *base, lora.Adapter(a.weight, b.weight, scale, getattr(dropout, "p", 0.0) * dropout.training)


def _base(module: Any, x: Tensor) -> tuple[Tensor | lora.Frozen, Tensor | None] | None:
    """None also for input that the layer would refuse, so that it does."""
    if is_bare(module, QuantLinear):
        weight: Any = lora.Frozen(partial(_add, module.packed, module.backend), module.out_features)
    elif is_bare(module, nn.Linear) and dtype_followed(module.weight) == dtype_followed(x):
        weight = module.weight
    else:
        return None
    fits = x.shape[-1] == module.in_features and x.device == module.weight.device
    return (weight, module.bias) if fits and is_plain(x, module.weight, module.bias) else None


def _add(packed: Packed, backend: str | None, out: Tensor, x: Tensor, transposed: bool) -> None:
    execute.multiply(x, None, packed, backend, transposed, out)
