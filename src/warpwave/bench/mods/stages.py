"""The portable backend on its usual tiles, but with a chosen number of pipeline stages."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import warpwave as ww
from warpwave.attn.overrides import pinned
from warpwave.bench.cases import Inputs
from warpwave.bench.runners import Call, backend_call
from warpwave.runtime import queues
from warpwave.runtime.launch import Launch, Queue


def staged_call(count: int, inputs: Inputs, options: dict[str, Any]) -> Call:
    """A pass in which some kernel has no room for `count` stages is marked unfit."""
    plan = ww.explain(*inputs[:3], backend="portable", **options)
    tiles = {name: usual._replace(stages=count) for name, usual in plan.tiles.items()}
    call = replace(backend_call("portable", inputs, options), context=partial(pinned, tiles), default=False)
    if plan.target.interpreted:
        return call
    device = inputs.q.device
    witness = _Witness(queues.queue_of(device))
    with call.context(), queues.standing_in(device, witness):
        call.forward_backward()
    unfit = {
        "forward" if kernel.endswith("forward") else "backward": f"{kernel} has no room for {count} stages"
        for kernel, stages in sorted(witness.compiled)
        if kernel.startswith("portable_") and stages != count
    }
    return replace(call, unfit=unfit)


class _Witness:
    """A queue that notes the stages that each kernel really got: one that overflows shared memory is given fewer."""

    def __init__(self, queue: Queue) -> None:
        self.target, self._queue = queue.target, queue
        self.compiled: set[tuple[str, int]] = set()

    def stream(self) -> int | None:
        return self._queue.stream()

    def bind(self, launch: Launch) -> Callable[..., None]:
        bound = self._queue.bind(launch)

        def run(stream: int, *buffers: Any) -> None:
            bound(stream, *buffers)
            kernel = launch.compile(buffers, self.target)
            self.compiled.add((kernel.name, kernel.metadata.num_stages))

        return run
