"""The processes of one run: those that torchrun started, or this one alone."""

import atexit
import contextlib
import datetime
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

_LAUNCHED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PATIENCE = datetime.timedelta(minutes=30)  # Processes read the data and the weights each at its own pace.
_HEAD_START = 2.0  # seconds


@dataclass(frozen=True)
class Team:
    """Every process must call the same methods in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    grouped: bool = False  # There is a process group, if only of one.

    @property
    def leads(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.rank == 0

    def gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        """Each process's tensor, on the CPU, in order of rank."""
        if not self.grouped:
            return [own.cpu()]
        own = own.to(self.device)
        everyones = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(everyones, own)
        return [tensor.cpu() for tensor in everyones]

    def total(self, own: Sequence[float]) -> list[float]:
        """The sums over all processes, in float64, with the same bits in each."""
        return torch.stack(self.gather(torch.tensor(own, dtype=torch.float64))).sum(0).tolist()

    def most(self, own: int) -> int:
        """The largest of the processes' numbers. Like `wait`, it returns when the device has done all its work."""
        return int(torch.stack(self.gather(torch.tensor([own], device=self.device))).max())

    def wait(self) -> None:
        """Until every process has come here."""
        self.most(0)


def join(device: str | torch.device | None = None) -> Team:
    """Use the default process group if there is one, or make it if torchrun started this process."""
    grouped = dist.is_available() and dist.is_initialized()
    launched = all(name in os.environ for name in _LAUNCHED)
    wanted = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if launched and wanted.type == "cuda" and wanted.index is None:
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", int(os.environ["LOCAL_RANK"]) + 1))
        if processes > (gpus := torch.cuda.device_count()):
            raise ValueError(f"each process needs a GPU of its own; lower --nproc-per-node ({processes}) to {gpus}")
        wanted = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    # Making a tensor starts the GPU, as its memory statistics require, and gives a bare "cuda" its index.
    device = torch.empty(0, device=wanted).device
    if not grouped and not launched:
        return Team(device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not grouped:
        _start(device)
    return Team(device, dist.get_rank(), dist.get_world_size(), grouped=True)


def _start(device: torch.device) -> None:
    if not dist.is_available():
        raise NotImplementedError("this build of torch has no torch.distributed; run without torchrun")
    if device.type == "cuda":  # On ROCm, "nccl" is RCCL.
        dist.init_process_group("nccl", timeout=_PATIENCE, device_id=device)
    else:
        dist.init_process_group("gloo", timeout=_PATIENCE)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def abandon() -> None:
    """After a failure: exit without closing the group, which would wait for transfers that the others never make."""
    atexit.unregister(_leave)


def first_to_fail() -> bool:
    """True in just one of the processes that ask: rank 0, unless it asks much later than another.

    Most errors strike every process, and the others cause more errors as their process exits.
    """
    if not dist.is_available() or not dist.is_initialized() or dist.group.WORLD is None:
        if not (first := os.environ.get("LOCAL_RANK", "0") == "0"):
            time.sleep(_HEAD_START)  # torchrun ends every process as soon as one has exited.
        return first
    if dist.get_rank():
        time.sleep(_HEAD_START)
    key = f"warpwave/failures/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    with contextlib.suppress(dist.DistError):  # The store may have gone with rank 0.
        return dist.group.WORLD.get_group_store().add(key, 1) == 1
    return dist.get_rank() == 0
