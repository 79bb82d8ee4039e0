"""Which layers go on which device. It is decided from sizes alone, before any weight is read."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import psutil
import torch

from warpwave.runtime import container

GIB = 2**30
Split = str | float | Sequence[float | tuple[str | torch.device, float]] | Mapping[Any, float]
_SAVINGS = "To need less, lower the context, use a float8 cache, or split the model over more devices"


class Budget(NamedTuple):
    device: torch.device
    nbytes: int


class Needs(NamedTuple):
    """In bytes."""

    embeddings: int
    layers: Sequence[int]  # each with its cache
    head: int
    tied: bool  # Then the head takes no room of its own on the device of the embeddings.
    scratch: int  # on every device


class Share(NamedTuple):
    device: torch.device
    layers: range
    nbytes: int


def place(needs: Needs, device: torch.device | str | int | None, split: Split | None) -> list[Share]:
    """The first share has the embeddings and the last has the head. Raises MemoryError if there is no room."""
    if device is not None and split is not None:
        raise ValueError("give a device or a gpu_split, not both")
    automatic = _is_automatic(split)
    if split is not None and not automatic:
        budgets = parse(split)
    elif device is None and torch.cuda.is_available():
        budgets = []
        for index in range(torch.cuda.device_count()):  # To ask a GPU takes some of its memory, so ask few.
            budgets.append(_all_of(torch.device("cuda", index)))
            if _filled(needs, budgets):
                break
    else:
        budgets = [_all_of(device_of("cpu" if device is None else device))]
    shares = _filled(needs, budgets)
    if shares is None:
        total = needs.embeddings + sum(needs.layers) + needs.head * (not needs.tied or len(budgets) > 1)
        rooms = " and ".join(f"{amount(budget.nbytes)} on {budget.device}" for budget in budgets)
        raise MemoryError(
            f"not enough memory: the model needs {amount(total + len(budgets) * needs.scratch)}"
            f"{', in whole layers' * (len(budgets) > 1)}, with its cache and working room, "
            f"but {'the free memory is' if automatic else 'gpu_split allows'} {rooms}. {_SAVINGS}"
        )
    for used in {share.device for share in shares} if not automatic else ():
        needed, free = sum(share.nbytes for share in shares if share.device == used), free_bytes(used)
        if needed > free:
            raise MemoryError(
                f"not enough memory: by gpu_split the model needs {amount(needed)} on {used}, where "
                f"{amount(free)} is free. Lower that device's budget"
            )
    return shares


def uses_gpu(device: torch.device | str | int | None, split: Split | None) -> bool:
    """Whether `place` may choose one."""
    if split is not None and not _is_automatic(split):
        return any(budget.device.type == "cuda" and budget.nbytes for budget in parse(split))
    return torch.cuda.is_available() if device is None else device_of(device).type == "cuda"


def parse(split: Split) -> list[Budget]:
    """GiB for each GPU in order, as in "20,24". An entry may name its device, as in "20,cpu=64"."""
    entries: Any = split.items() if isinstance(split, Mapping) else split
    if isinstance(split, str | int | float):
        entries = [tuple(entry.split("=")) if "=" in entry else entry for entry in str(split).split(",")]
    gpus = itertools.count()
    try:
        named = [entry if isinstance(entry, tuple | list) else (next(gpus), entry) for entry in entries]
        sizes = [(device.strip() if isinstance(device, str) else device, float(size)) for device, size in named]
    except (TypeError, ValueError):
        sizes = []
    if not sizes or not all(0 <= size < math.inf for _, size in sizes):
        raise ValueError(f'gpu_split is {split!r}; it must be "auto", or GiB for each device: "20,24" or "20,cpu=64"')
    return [Budget(device_of(device), int(size * GIB)) for device, size in sizes]


def device_of(name: torch.device | str | int) -> torch.device:
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdecimal() else name)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"the device is {name!r}; it must be cpu, cuda or cuda:N (which name AMD's GPUs too)")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no GPU {device}: PyTorch finds {count or 'none'}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return min([psutil.virtual_memory().available, *container.rooms()])
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def amount(nbytes: int) -> str:
    return f"{nbytes / GIB:.2f} GiB" if nbytes >= GIB / 10 else f"{nbytes / 2**20:.2f} MiB"


def _is_automatic(split: Split | None) -> bool:
    return split is None or (isinstance(split, str) and split.strip().lower() == "auto")


def _all_of(device: torch.device) -> Budget:
    return Budget(device, free_bytes(device))


def _filled(needs: Needs, budgets: Sequence[Budget]) -> list[Share] | None:
    """Each device in turn takes what it can."""
    shares: list[Share] = []
    end, count = 0, len(needs.layers)
    for device, room in budgets:
        start, used = end, needs.scratch + (0 if shares else needs.embeddings)
        while end < count and used + needs.layers[end] <= room:
            used, end = used + needs.layers[end], end + 1
        head = 0 if needs.tied and not shares else needs.head
        if end == count and used + head <= room:
            return [*shares, Share(device, range(start, end), used + head)]
        if end > start:
            shares.append(Share(device, range(start, end), used))
    return None
