"""Our kernel for `aten::scaled_dot_product_attention`, the op behind every name and thread that calls SDPA."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from warpwave.attn.problem import MAX_DIM
from warpwave.compat.sdpa._dense import scaled_dot_product_attention
from warpwave.compat.sdpa._overrides import Overrides, warn_of_pytorch
from warpwave.layers.operands import FLOATS

_OP = torch.ops.aten.scaled_dot_product_attention.default
# Inference mode skips autograd's keys. Under `torch.func` an autograd.Function has to start above the transforms.
_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA", "FuncTorchDynamicLayerFrontMode")
_KNOWN = frozenset((Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor))


def register() -> Overrides:
    overrides = Overrides()
    for key in _KEYS:
        overrides.add(_OP, _kernel, key)
    return overrides


def _kernel(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    if (obstacle := _obstacle(query, key, value, rest[0] if rest else None)) is None:
        return scaled_dot_product_attention(query, key, value, *rest, **options)
    warn_of_pytorch(obstacle)
    # PyTorch's own kernel is registered as the op's decomposition, which is still in place.
    return _OP.decompose(query, key, value, *rest, **options)


def _obstacle(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    plain = type(q) is type(k) is type(v) is Tensor and mask is None
    for x in () if plain else (q, k, v) if mask is None else (q, k, v, mask):
        if type(x) not in _KNOWN and type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return f"tensors of type {type(x).__name__}"
    if q.dtype not in FLOATS:
        return str(q.dtype)
    if q.is_nested or not (q.is_cuda or q.is_cpu):
        return "nested tensors" if q.is_nested else f"tensors on {q.device.type}"
    if (qs := q.shape) and (vs := v.shape) and not (0 < qs[-1] <= MAX_DIM and 0 < vs[-1] <= MAX_DIM):
        return f"head dims of 0 or over {MAX_DIM}"
    flags = torch.backends.cuda
    if not (flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()):
        return "calls that ask for SDPBackend.MATH alone"
    return None
