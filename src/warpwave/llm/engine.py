"""Serving requests from one cache: which of them runs next, prompts in chunks, and steps queued ahead of the host."""

import contextlib
import dataclasses
import threading
from collections.abc import Collection, Generator, Iterator, Sequence

import torch
from torch import Tensor

from warpwave.layers.autocast import without_autocast
from warpwave.llm.cache import Cache, Holding, pages_for
from warpwave.llm.network import Network
from warpwave.llm.sampling import Sampler, Sampling
from warpwave.llm.step import Result, Step

MOST_ROWS = 64


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the reply so far
    end: int  # the most tokens that there will be
    seed: int = 0
    stop_tokens: Collection[int] = ()
    holding: Holding = dataclasses.field(default_factory=Holding)
    keeps_pages: bool = False  # when it ends, for a later request that is given its holding
    logits: list[Tensor] | None = None  # If this is a list, it gets those that each token was drawn from.
    prefilled: int = 0  # tokens that were not found in the holding
    ended: bool = False  # Any thread may set this, and none clears it.

    @property
    def running(self) -> bool:
        """Whether it has begun, and no other call has taken its pages since."""
        return self.prefilled > 0 and len(self.holding.tokens) == len(self.tokens) - 1 > 0


@dataclasses.dataclass
class _Flight:
    requests: list[Request]
    step: Step
    queued: Result | None = None


class Engine:
    """Calls may take turns, from one thread or several. One whose pages were taken meanwhile reads its tokens again."""

    def __init__(self, network: Network, cache: Cache, context: int, chunk: int, graphed: Sequence[bool]) -> None:
        """`graphed` has an entry for each stage."""
        self.network, self.cache, self.context, self.chunk, self.graphed = network, cache, context, chunk, graphed
        self._lock = threading.RLock()
        self._steps: dict[tuple[Sampling, int], Step] = {}
        self._flight: _Flight | None = None
        gpus = [stage.device for stage in network.stages if stage.device.type == "cuda"]
        self._streams = {device: torch.cuda.current_stream(device) for device in gpus}  # those of the latest call

    def forget(self) -> None:
        """Drop all that was made from the weights."""
        self._flight = None
        self._steps.clear()
        self.cache.clear()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """One thread at a time, and in the model's own dtype whatever the caller has set."""
        with self._lock, torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
            for stage in self.network.stages if torch._C._is_any_autocast_enabled() else ():
                stack.enter_context(without_autocast(stage.device))
            for device, earlier in self._streams.items():
                if (stream := torch.cuda.current_stream(device)) != earlier:  # A step may still be queued there.
                    stream.wait_stream(earlier)
                    self._streams[device] = stream
            yield

    def extend(self, holding: Holding, chunk: list[int]) -> Tensor:
        """Add tokens to a sequence that has room for them. Returns what the head takes: (tokens, hidden)."""
        pasts = [self.cache.past(holding, len(chunk), stage.device) for stage in self.network.stages]
        hidden = self.network(torch.tensor([chunk]), pasts)[0]
        holding.tokens += chunk
        return hidden

    def serve(self, requests: Sequence[Request], sampling: Sampling) -> Generator[Request, None, None]:
        """Yields a request each time that it has one more token."""
        left = list(requests)
        try:
            while left := self._unfinished(left):
                with self.running():  # Another thread may have ended one, and taken over its holding, meanwhile.
                    advanced = [] if any(request.ended for request in left) else self._advance(left, sampling)
                yield from advanced
        finally:
            for request in left:
                request.ended = True
            self._unfinished(left)

    def _unfinished(self, requests: list[Request]) -> list[Request]:
        with self._lock:
            for request in requests:
                if request.ended and not request.keeps_pages:
                    self.cache.release(request.holding)
        return [request for request in requests if not request.ended]

    def _advance(self, requests: list[Request], sampling: Sampling) -> list[Request]:
        flight, self._flight = self._flight, None  # An interrupt leaves none.
        running = [request for request in requests if request.running]
        waiting = next((request for request in requests if not request.running), None)
        spared = [request.holding for request in running]
        if waiting and len(running) < MOST_ROWS and self.cache.reserve(waiting.holding, waiting.end - 1, spared):
            _take([waiting], self._prefill(waiting, sampling))
            return [waiting]
        if flight is None or flight.requests != running:
            flight = _Flight(running, self._started(running, sampling))
        with_logits = any(request.logits is not None for request in running)
        result = flight.queued or flight.step.run(with_logits)
        # The next step runs while the host reads this one. If a request ends here, its result is dropped.
        ahead = result.ready is not None and all(len(request.tokens) + 1 < request.end for request in running)
        flight.queued = flight.step.run(with_logits) if ahead else None
        _take(running, result)
        self._flight = flight
        return running

    def _prefill(self, request: Request, sampling: Sampling) -> Result:
        network, holding, tokens = self.network, request.holding, request.tokens
        pairs = enumerate(zip(holding.tokens, tokens[:-1], strict=False))
        known = next((i for i, (held, wanted) in pairs if held != wanted), min(len(holding.tokens), len(tokens) - 1))
        del holding.tokens[known:]
        for start in range(known, len(tokens), self.chunk):
            last = self.extend(holding, tokens[start : start + self.chunk])[-1:].clone()
        request.prefilled += len(tokens) - known
        logits = network.head(last)
        sampler = Sampler(sampling, 1, network.config.vocab, logits.device)
        sampler.start([tokens], [request.seed])
        return Result.of(*sampler(logits), None if request.logits is None else logits)

    def _started(self, requests: list[Request], sampling: Sampling) -> Step:
        if any(self.graphed):
            key = sampling, 1 << (len(requests) - 1).bit_length()
            self._steps = {other: step for other, step in self._steps.items() if other[0] == sampling}
            if key not in self._steps:
                self._steps[key] = Step(self.network, self.cache, *key, pages_for(self.context), self.graphed)
            step = self._steps[key]
        else:  # `reference` reads all of a table, so that is no wider than it must be.
            width = max(len(request.holding.pages) for request in requests)
            step = Step(self.network, self.cache, sampling, len(requests), width, self.graphed)
        step.start([x.holding for x in requests], [x.tokens for x in requests], [x.seed for x in requests])
        return step


def _take(requests: Sequence[Request], result: Result) -> None:
    for row, (request, token) in enumerate(zip(requests, result.wait(len(requests)), strict=True)):
        request.holding.tokens += request.tokens[len(request.holding.tokens) :]
        request.tokens.append(token)
        if token in request.stop_tokens or len(request.tokens) == request.end:
            request.ended = True
        if request.logits is not None and result.logits is not None:
            request.logits.append(result.logits[row])
