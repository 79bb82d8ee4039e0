"""Spreading a model over the processes, with PyTorch's DDP or FSDP2.

`torch.distributed`'s parts are imported where they are used, since some builds of torch lack them.
"""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from warpwave.llm.training.lending import lend
from warpwave.llm.training.team import Team


class _Replica(nn.Module):
    """What DDP wraps."""

    def __init__(self, adapted: PeftModel, device: torch.device) -> None:
        super().__init__()
        self.adapted = adapted
        # DDP warns, from C++ and in every process, if it looks for unused parameters and finds none.
        self.unused = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, **inputs: Any) -> Any:
        return self.adapted(**inputs)


def replicate(adapted: PeftModel, team: Team) -> nn.Module:
    """DDP. Nothing is copied between processes: each has read the same weights, and seeded the same adapter."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # after torch 2.11
    buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    # Text leaves the adapters of a vision tower unused. Looking for such also stops DDP from rearranging its buckets
    # after the first step, which would make a resumed run add its gradients in another order.
    replica = _Replica(adapted, team.device)
    return DistributedDataParallel(replica, init_sync=False, find_unused_parameters=True, **buffers)


def shard(adapted: PeftModel, team: Team) -> None:
    """FSDP2, in place. The model comes from host memory a layer at a time, and the device keeps its part of each."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    kinds = {kind for module in adapted.modules() for kind in getattr(module, "_no_split_modules", None) or ()}
    stacks = [module for module in adapted.modules() if isinstance(module, nn.ModuleList)]
    layers = dict.fromkeys(layer for stack in stacks for layer in stack if type(layer).__name__ in kinds)
    if not layers:
        name = type(adapted.get_base_model()).__name__
        raise NotImplementedError(f"{name} does not name its layers, so it cannot be sharded; use --parallel ddp")
    assert torch.distributed.group.WORLD is not None
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, team.device.type)
    # Inner units must come first. The last has the rest, which is whole during a pass: the fused loss reads the head.
    for unit in (*reversed(layers), adapted):
        lend(unit)
        fully_shard(unit, mesh=mesh)


def release(model: nn.Module) -> None:
    """Put back the shards that FSDP leaves gathered after a forward pass with no backward."""
    for module in model.modules():
        if hasattr(type(module), "reshard"):
            module.reshard()  # type: ignore[operator]


def accumulating(model: nn.Module) -> AbstractContextManager[Any]:
    """For passes that do not end a step. FSDP reduces after these too, so that it never holds a whole gradient."""
    return model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext()


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded, on the CPU. Every process must call this."""
    return getattr(tensor.detach(), "full_tensor", tensor.detach)().cpu()


def placed_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """The inverse of `whole`: a copy of this process's part, on its device."""
    spread: Any = parameter
    tensor = tensor.to(parameter.device, copy=True)
    if not hasattr(spread, "device_mesh"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, spread.device_mesh, spread.placements, src_data_rank=None)
