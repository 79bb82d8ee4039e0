"""RMSNorm in plain PyTorch."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return normed(total, weight, eps).to(x.dtype), total


def normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """In float32."""
    wide = x.float()
    return wide * _inverse(wide, eps) * weight


def gradients(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Of x and of the weight, in float32."""
    inverse = _inverse(x.float(), eps)
    unit, scaled = x * inverse, grad.float() * weight
    dx = (scaled - unit * (unit * scaled).mean(-1, keepdim=True)) * inverse
    return dx, (grad * unit)[None].flatten(0, -2).sum(0)


def _inverse(wide: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
