"""Keeping the input of each checkpointed layer in host memory until its backward."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from warpwave.compat.transformers._patching.swap import Stock


def is_candidate(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def offloading(layer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Around the call of a layer. Its checkpoint saves the inputs, and keeps these hooks from all that lies inside."""
    if not (layer.gradient_checkpointing and layer.training):
        return stock(layer, *args, **kwargs)
    with torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host):
        return stock(layer, *args, **kwargs)


def _to_host(x: Tensor) -> tuple[Tensor, torch.device]:
    """Into pinned memory, in the stream's order: the host does not wait, and nothing reads the copy before its turn."""
    return x.detach().to("cpu", non_blocking=x.is_cuda), x.device


def _from_host(packed: tuple[Tensor, torch.device]) -> Tensor:
    return packed[0].to(packed[1], non_blocking=packed[1].type == "cuda")
