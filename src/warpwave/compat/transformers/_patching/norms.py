"""RMSNorm modules: Llama's kind, which scales by the weight, and Gemma's, by one plus the weight."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from warpwave.compat.transformers._patching import inspection
from warpwave.compat.transformers._patching.inspection import agree, attempt, noise
from warpwave.compat.transformers._patching.swap import Stock, stock_class, twin
from warpwave.layers.operands import FLOATS
from warpwave.layers.rms_norm import reference
from warpwave.layers.rms_norm.ops import rms_norm

_EPSILONS = ("variance_epsilon", "eps", "epsilon")
_MOST_WIDTH = 2**15


@dataclass(frozen=True)
class Norm:
    eps: str  # the attribute's name
    offset: float
    widens: bool  # Whether a wider weight gives a wider result.
    backend: str | None

    def __call__(self, module: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        weight = module.weight
        if len(args) != 1 or kwargs or not inspection.is_plain(args[0], weight) or weight.dtype not in FLOATS:
            return stock(module, *args, **kwargs)
        dtype = torch.promote_types(args[0].dtype, weight.dtype) if self.widens else args[0].dtype
        return rms_norm(args[0], weight, float(getattr(module, self.eps)), self.offset, dtype, self.backend)


def is_candidate(module: nn.Module) -> bool:
    return "RMSNorm" in type(module).__name__


def recognise(module: Any, backend: str | None) -> Norm | None:
    eps = next((name for name in _EPSILONS if isinstance(vars(module).get(name), float)), None)
    own = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    if eps is None or own != ["weight"] or module.weight.dim() != 1 or not inspection.takes_one_tensor(module):
        return None
    if not 0 < (width := len(module.weight)) <= _MOST_WIDTH or not getattr(module, eps) > 0:
        return None

    def stock(x: Tensor, weight: Tensor) -> Any:
        return attempt(stock_class(module).forward, twin(module, _parameters={"weight": weight}, training=True), x)

    # One row is small enough for eps to matter, and one large enough to meet any clamp.
    sizes = torch.tensor([getattr(module, eps) ** 0.5, 1, 1e6], dtype=torch.float32, device="cpu")
    x, weight = noise(0, 2, 3, width) * sizes[:, None], noise(1, width)
    got, mixed = stock(x, weight), stock(x.bfloat16(), weight)
    for offset in (0.0, 1.0):
        if mixed is not None and agree(got, reference.normed(x, weight + offset, getattr(module, eps))):
            narrow = stock(x, weight.bfloat16())
            if narrow is not None and narrow.dtype == torch.float32:
                return Norm(eps, offset, mixed.dtype == torch.float32, backend)
    return None
