"""Moving tensors between the ranks of a `torch.distributed` group."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor


class Parcel:
    """Tensors that go round the ring: `held` is used and sent on while `coming` is received.

    The two sets of buffers take turns. A new one at each step could not be reused until NCCL's stream had passed it,
    so a host that runs ahead would reserve one for every rank.
    """

    def __init__(self, held: Iterable[Tensor], owner: int, *, gradients: bool) -> None:
        self.held = tuple(held)
        self.coming = tuple(map(torch.empty_like, self.held))
        self.owner = owner  # the rank whose tokens `held` is for
        self.gradients = gradients  # whether these are dk and dv, and not k and v

    def arrived(self, ranks: int) -> None:
        self.held, self.coming, self.owner = self.coming, self.held, (self.owner - 1) % ranks


class Neighbours(Protocol):
    """A rank's place in a ring."""

    rank: int
    ranks: int

    def post(self, parcels: Sequence[Parcel]) -> Callable[[], None]:
        """Start to send to the next rank and to receive from the one before. Returns a function that awaits both."""


def place_in(group: Any) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("warpwave.parallel needs a process group: call torch.distributed.init_process_group first")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"this process, rank {dist.get_rank()}, is not a member of group")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        hint = "; for a DeviceMesh pass mesh.get_group(name)" if hasattr(group, "get_group") else ""
        raise TypeError(f"group must be a ProcessGroup or None, not {type(group).__name__}{hint}")
    return dist.get_rank(group), dist.get_world_size(group)


def backends_of(group: Any) -> dict[str, str]:
    """By the type of device, such as {"cpu": "gloo", "cuda": "nccl"}."""
    return dict(entry.partition(":")[::2] for entry in dist.get_backend_config(group).split(","))


class Link:
    """A process group, for tensors on one device."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.rank, self.ranks = place_in(group)
        self._group = group
        backend = backends_of(group).get(device.type)
        if backend is None:
            config = dist.get_backend_config(group)
            raise ValueError(f"the tensors are on {device}, which group has no backend for: it has {config}")
        self._staged = backend == "gloo" and device.type != "cpu"  # Gloo sends only from the host's memory.
        self._wire = torch.device("cpu") if self._staged else device

    def post(self, parcels: Sequence[Parcel]) -> Callable[[], None]:
        """NCCL has no tags, so messages are matched by their order alone, which is the same on every rank.

        One batch holds both directions: with two ranks, a send posted by itself would wait for ever on the other's.
        """
        going = [x.to(self._wire) for parcel in parcels for x in parcel.held]
        coming = [x for parcel in parcels for x in parcel.coming]
        landing = [torch.empty_like(x, device=self._wire) for x in coming] if self._staged else coming
        after, before = (self.rank + 1) % self.ranks, (self.rank - 1) % self.ranks
        batch = [dist.P2POp(dist.irecv, x, group=self._group, group_peer=before) for x in landing]
        batch += [dist.P2POp(dist.isend, x, group=self._group, group_peer=after) for x in going]
        works = dist.batch_isend_irecv(batch)

        def wait(alive: object = going) -> None:  # Staged copies have no other owner.
            for work in works:
                work.wait()  # Under NCCL the current stream waits, and the host goes on.
            if self._staged:
                for x, landed in zip(coming, landing, strict=True):
                    x.copy_(landed)

        return wait

    def from_all(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`, on the device that it travelled by. It goes as bytes: no backend takes 16-bit integers."""
        parts = torch.empty((self.ranks, *x.shape), dtype=x.dtype, device=self._wire)
        if x.numel():
            raw = list(parts.view(self.ranks, -1).view(torch.uint8))
            parts[self.rank] = x
            dist.all_gather(raw, raw[self.rank].clone(), group=self._group)
        return list(parts)

    def summed(self, x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        total = x.to(self._wire, wide, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._group)
        return total.to(x)
