"""The instruments: clocks, a memory gauge and a compile counter. Only these need a GPU."""

import statistics
import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import TypeVar

import torch

from warpwave.runtime.target import target_of

Work = Callable[[], object]
T = TypeVar("T")

CALLS_A_TURN = 5
REPLAYS_A_TURN = 3
REPLAY_HEAD_START_CYCLES = 2_000_000  # About 1 ms.
HOST_CALLS_A_TURN = 100  # Few enough that the driver's launch queue never fills and blocks the host.
FLUSH_BYTES = 1 << 29  # Twice the largest last-level cache, the MI300X's.
HEAD_START_CYCLES = (20_000_000, 80_000_000, 320_000_000)  # About 10, 40 and 160 ms: the first that is enough.
RDNA3_CYCLES_A_TICK = 20  # There torch's sleep counts a 100 MHz clock, not the core's.


class Meter:
    """Measures work on the current GPU. Each clock takes one turn and returns its samples, in seconds a call."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise NotImplementedError(f"benchmarks need a GPU, and torch {torch.__version__} sees none")
        self.device = torch.device("cuda", torch.cuda.current_device())

    def device_seconds(self, work: Work, calls: int = CALLS_A_TURN) -> list[float]:
        """The GPU's time alone, from a cold cache."""
        flush = torch.empty(FLUSH_BYTES, dtype=torch.int8, device=self.device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
        for cycles in HEAD_START_CYCLES:
            self._hold(cycles)  # The host queues the whole turn meanwhile, so its time is not counted.
            caught_up = False
            for start, end in events:
                flush.zero_()
                start.record()
                work()
                end.record()
                caught_up |= start.query()  # The GPU began before the call was queued, and may have waited for it.
            torch.cuda.synchronize()
            if not caught_up:
                break
        return [start.elapsed_time(end) / 1e3 for start, end in events]

    def graph(self, work: Callable[[], T]) -> Callable[[], T]:
        """Capture the work. The function returned replays it, and returns the tensors that every replay writes."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # A capture that fails does not restore the stream by itself.
            work()  # Compiling and planning cannot be captured.
            with torch.cuda.graph(graph, stream=stream):
                results = work()

        def replay(inputs: object = work) -> T:  # The graph does not keep its inputs alive.
            graph.replay()
            return results

        return replay

    def replay_seconds(self, replay: Work, calls: int) -> list[float]:
        """The GPU's time for a graph of `calls` calls. An untimed replay first displaces what others left cached."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS_A_TURN + 1)]
        self._hold(REPLAY_HEAD_START_CYCLES)
        for event in events:
            replay()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 / calls for start, end in pairwise(events)]

    def host_seconds(self, work: Work) -> list[float]:
        """The host's time alone: the GPU is not waited for."""
        work()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(HOST_CALLS_A_TURN):
            work()
        return [(time.perf_counter() - start) / HOST_CALLS_A_TURN]

    def wall_seconds(self, work: Work) -> list[float]:
        """From an idle GPU to an idle GPU."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return [time.perf_counter() - start]

    def memory_bytes(self, work: Work) -> tuple[int, int]:
        """What torch had allocated before the work, and the most it had during it."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        torch.cuda.synchronize()
        return before, torch.cuda.max_memory_allocated()

    def compiles(self, work: Work) -> int:
        """How many kernels the work asks Triton's compiler for, counting those found in its disk cache."""
        from triton import knobs

        # Not jit_post_compile_hook: it misses triton.compile, and fails on a constexpr that JSON cannot hold.
        seen: list[object] = []
        earlier, knobs.compilation.listener = knobs.compilation.listener, lambda **event: seen.append(event)
        try:
            work()
        finally:
            knobs.compilation.listener = earlier
        return len(seen)

    def _hold(self, cycles: int) -> None:
        tick = RDNA3_CYCLES_A_TICK if target_of(self.device).arch.startswith("gfx11") else 1
        torch.cuda._sleep(cycles // tick)


class CpuMeter(Meter):
    """The clocks that mean something on a CPU, where a call is over when it returns."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def graph(self, work: Callable[[], T]) -> Callable[[], T]:
        return work

    def replay_seconds(self, replay: Work, calls: int) -> list[float]:
        return [seconds / calls for seconds in self.wall_seconds(replay)]

    def wall_seconds(self, work: Work) -> list[float]:
        start = time.perf_counter()
        work()
        return [time.perf_counter() - start]


def meter_of(device: torch.device) -> Meter:
    """A GPU must be the current one."""
    return CpuMeter() if device.type == "cpu" else Meter()


def take_turns(turns: Mapping[str, Callable[[], list[float]]], rounds: int = 4) -> dict[str, float]:
    """The median sample of each contender, over at least `rounds` rounds.

    A GPU slows down as it heats, so everyone goes first equally often, and none keeps one neighbour.
    """
    names = list(turns)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(0, rounds, len(names) or rounds):
        for first in range(len(names)):
            for place in range(len(names)):  # Williams's square: 0, 1, -1, 2, -2 and so on from the first.
                name = names[(first + ((place + 1) // 2 if place % 2 else -place // 2)) % len(names)]
                samples[name] += turns[name]()
    return {name: statistics.median(values) for name, values in samples.items()}
