"""One token for each row of a batch: on each device one graph, whose inputs never leave that device."""

import functools
import gc
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warpwave.llm.cache import Cache, Holding, Past
from warpwave.llm.network import Network, moved, summed
from warpwave.llm.sampling import Sampler, Sampling

_CAPTURING = threading.Lock()  # A process can have one capture at a time, and models may run in several threads.


class Result(NamedTuple):
    """Of a step that may still be running."""

    tokens: Tensor  # on the host
    scores: Tensor
    ready: torch.cuda.Event | None
    logits: Tensor | None

    @classmethod
    def of(cls, tokens: Tensor, scores: Tensor, logits: Tensor | None) -> "Result":
        copies = tokens.to("cpu", non_blocking=True, copy=True), scores.to("cpu", non_blocking=True, copy=True)
        ready = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None
        return cls(*copies, ready, None if logits is None else logits.clone())

    def wait(self, rows: int) -> list[int]:
        if self.ready is not None:
            self.ready.synchronize()
        if not self.scores[:rows].isfinite().all():
            raise FloatingPointError(
                "the model's logits are not finite. If it overflows float16, load it as bfloat16; "
                "to find a faulty kernel, turn the fusions off, or use the reference backend"
            )
        return self.tokens[:rows, 0].tolist()


class Step:
    """For a fixed number of rows, each with a table of `width` pages. Rows that `start` leaves out are idle."""

    def __init__(
        self, network: Network, cache: Cache, sampling: Sampling, rows: int, width: int, graphed: Sequence[bool]
    ) -> None:
        devices = [stage.device for stage in network.stages]
        self._network, self._graphed, self._runs = network, graphed, 0
        self._sampler = Sampler(sampling, rows, network.config.vocab, devices[-1])
        self._inputs = [torch.zeros(rows, 1, dtype=torch.int64, device=devices[0])]
        self._inputs += [
            torch.zeros(rows, 1, network.config.hidden, dtype=network.dtype, device=x) for x in devices[1:]
        ]
        self._pasts = [Past(cache.pages, _counts(x, rows), _counts(x, rows, width)) for x in devices]
        self._busy = [_counts(device, rows) for device in devices]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def start(self, holdings: Sequence[Holding], sequences: Sequence[Sequence[int]], seeds: Sequence[int]) -> None:
        """Each holding has all of its sequence but the last token."""
        rows, width = self._pasts[0].table.shape
        idle = [0] * (rows - len(holdings))
        pages = [holding.pages for holding in holdings] + [[]] * len(idle)
        table = torch.tensor([held + [0] * (width - len(held)) for held in pages], dtype=torch.int32)
        lengths = torch.tensor([len(holding.tokens) for holding in holdings] + idle, dtype=torch.int32)
        for past, busy in zip(self._pasts, self._busy, strict=True):
            past.lengths.copy_(lengths)
            past.table.copy_(table)
            busy.copy_(lengths > 0)
        self._inputs[0].copy_(torch.tensor([tokens[-1] for tokens in sequences] + idle)[:, None])
        self._sampler.start(sequences, seeds)

    def run(self, with_logits: bool = False) -> Result:
        """The first run compiles and loads the kernels, which a capture cannot. The second captures."""
        for number, stage in enumerate(self._network.stages):
            if self._graphed[number] and self._runs and number not in self._graphs:
                self._graphs[number] = capture(functools.partial(self._run_stage, number), stage.device)
            if number in self._graphs:
                graph, outputs = self._graphs[number]
                graph.replay()
            else:
                outputs = self._run_stage(number)
            if len(self._inputs) > 1:
                following = self._inputs[(number + 1) % len(self._inputs)]
                following.copy_(moved(outputs[0], following.device))
        self._runs += 1
        tokens, scores, logits = outputs
        return Result.of(tokens, scores, logits if with_logits else None)

    def _run_stage(self, number: int) -> list[Tensor]:
        network, past = self._network, self._pasts[number]
        x, residual = network.stages[number](self._inputs[number], past)
        if number + 1 < len(self._inputs):
            outputs = [summed(x, residual)]
        else:
            logits = network.head(network.norm(x, residual)[0])[:, 0]
            outputs = [*self._sampler(logits), logits]
        if len(self._inputs) == 1:
            self._inputs[0].copy_(outputs[0])
        past.lengths.add_(self._busy[number])
        return outputs


def capture(work: Callable[[], list[Tensor]], device: torch.device) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    """A graph of `work`, which has not run yet, and the tensors that each replay fills."""
    with _CAPTURING:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # To free an old graph now would spoil the capture.
        try:
            _part_with_workspace(device)
            with torch.cuda.device(device), torch.cuda.graph(graph, None, _stream(device), "thread_local"):
                return graph, work()
        finally:
            if collecting:
                gc.enable()


def _part_with_workspace(device: torch.device) -> None:
    """So that the next graph gets a BLAS workspace of its own.

    Newer PyTorch frees the capture stream's workspace along with any graph of that stream, even if the graphs of
    another model still use it. Here that is done on purpose: the memory stays in the pool of the graph that took it.
    """
    spare = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(spare, None, _stream(device), "thread_local"):
        torch.zeros(1, device=device)
    del spare


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since BLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device)


def _counts(device: torch.device, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32, device=device)
