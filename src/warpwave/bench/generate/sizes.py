"""The bytes that an engine holds and reads, and the most that the allocator took while it worked."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from warpwave.bench.generate.subject import release
from warpwave.llm.engine import Engine
from warpwave.llm.network import Network, Stage
from warpwave.llm.projection import Projection


class Held(NamedTuple):
    """By one stage."""

    device: torch.device
    weights: int
    cache: int


def held_by(engine: Engine) -> list[Held]:
    stages = []
    for stage in engine.network.stages:
        weights = _read_whole(engine.network, stage) + ([] if stage.embeddings is None else [stage.embeddings])
        cache = [x for layer in _layers(stage) for x in engine.cache.pages[layer]]
        stages.append(Held(stage.device, _bytes(weights), _bytes(cache)))
    return stages


def read_by_step(engine: Engine, sequences: int, length: int) -> Counter[torch.device]:
    """On each device: all weights but the embedding table, and the keys and values that `length` tokens let it see."""
    config, read = engine.network.config, Counter[torch.device]()
    token = 2 * config.kv_heads * config.head_dim * engine.cache.dtype.itemsize
    for stage in engine.network.stages:
        seen = sum(min(length, config.windows[layer] or length) for layer in _layers(stage))
        read[stage.device] += _bytes(_read_whole(engine.network, stage)) + sequences * seen * token
    return read


class Gauge:
    """What the allocator reserves on each GPU from now on. PyTorch keeps no such account of a CPU."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        gpus = [device for device in devices if device.type == "cuda"]
        if gpus:
            torch.cuda.init()
            torch._C._cuda_clearCublasWorkspaces()  # They are part of what a model needs.
        release()
        # Not what is reserved: room to spare in an earlier block would hide what is put there.
        self._before = {device: torch.cuda.memory_allocated(device) for device in gpus}
        for device in gpus:
            torch.cuda.reset_peak_memory_stats(device)

    def peaks(self) -> dict[torch.device, int]:
        return {device: torch.cuda.max_memory_reserved(device) - before for device, before in self._before.items()}


def scratch_of(peaks: dict[torch.device, int], stages: Sequence[Held]) -> dict[torch.device, int]:
    return {
        device: peak - sum(stage.weights + stage.cache for stage in stages if stage.device == device)
        for device, peak in peaks.items()
    }


def _layers(stage: Stage) -> list[int]:
    return [block.number for block in stage.blocks]  # type: ignore[misc, unused-ignore]


def _read_whole(network: Network, stage: Stage) -> list[Tensor]:
    whole = nn.ModuleList([stage.blocks, *([network.norm, network.head] if stage is network.stages[-1] else [])])
    updates = [x for module in whole.modules() if isinstance(module, Projection) for x in module.update or ()]
    return [*whole.parameters(), *whole.buffers(), *updates]


def _bytes(tensors: Iterable[Tensor]) -> int:
    """A tied head counts once."""
    return sum({x.data_ptr(): x.nbytes for x in tensors}.values())
