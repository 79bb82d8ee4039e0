"""Running attention on given tiles: the check that admits them, and the clock."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

import warpwave as ww
from warpwave.attn import execute
from warpwave.attn.overrides import pinned
from warpwave.attn.plan import make_plan
from warpwave.attn.problem import NO_INDICES, Options
from warpwave.attn.tuned import FORMS, Form
from warpwave.attn.tuning import Tiles
from warpwave.bench.cases import Inputs
from warpwave.bench.check import admit
from warpwave.bench.meter import Meter
from warpwave.bench.runners import Call, Runner
from warpwave.runtime import queues
from warpwave.runtime.launch import Launch, Queue
from warpwave.runtime.target import Target

CAUSAL = FORMS[0]
_seeds = itertools.count()


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int


CHECKED = Shape(2, 587, 4, 2)
"""Ends inside every tile, and is long enough for the largest to meet keys that need no mask."""


@dataclasses.dataclass(frozen=True)
class Workload:
    device: torch.device
    dtype: str
    dim: int
    timed: Shape
    checked: Shape = CHECKED

    @property
    def target(self) -> Target:
        return queues.queue_of(self.device).target

    def shipped(self) -> dict[str, Tiles]:
        """Raises NotImplementedError, with the reason, if the portable backend cannot run here."""
        q, k, v = (
            torch.empty(size, dtype=getattr(torch, self.dtype), device="meta") for size in self._sizes(self.timed)[:3]
        )
        problem = execute.describe(q, k, v, NO_INDICES, Options(right=0, backend="portable"))
        return make_plan(problem, self.target, None).tiles

    def inputs(self, shape: Shape) -> Inputs:
        """New values each time, so that a kernel that stores nothing cannot find the answer left in its buffer."""
        generator = torch.Generator(self.device).manual_seed(next(_seeds))
        new = partial(torch.randn, generator=generator, device=self.device, dtype=getattr(torch, self.dtype))
        return Inputs(*map(new, self._sizes(shape)))

    def _sizes(self, shape: Shape) -> list[tuple[int, ...]]:
        heads = (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
        return [(shape.batch, shape.length, count, self.dim) for count in heads]


class Trial(NamedTuple):
    """One pass on these tiles, and the others on their shipped ones."""

    workload: Workload
    name: str
    tiles: Tiles
    form: Form = CAUSAL
    full_size: bool = False

    def pinned(self) -> contextlib.AbstractContextManager[None]:
        return pinned(self.workload.shipped() | {self.name: self.tiles})


class Verdict(NamedTuple):
    status: Literal["right", "wrong", "too large", "failed"]
    reason: str | None = None


def judge(trial: Trial) -> Verdict:
    """Compile, run, and compare the output and the gradients with float32. This can kill its process."""
    workload = trial.workload
    inputs = workload.inputs(workload.timed if trial.full_size else workload.checked)
    exact = _call("reference", trial.form, Inputs(*(x.float() for x in inputs))).forward_backward()
    want = [x.detach().flatten(0, -3) for x in exact]
    # A shipped tile may count on being given fewer stages.
    watched = None if trial.tiles == workload.shipped()[trial.name] else trial.name
    queue = _Watch(queues.queue_of(workload.device), watched)
    with trial.pinned(), queues.standing_in(workload.device, queue):
        _, result = admit(Runner("portable", True, partial(_call, "portable")), trial.form, inputs, want)
    if workload.device.type == "cuda":
        torch.cuda.synchronize(workload.device)  # Raises after a fault, which no process recovers from.
        torch.cuda.empty_cache()
    if queue.overflowed:
        return Verdict("too large", "it overflows shared memory")
    if result.status == "ok":
        return Verdict("right")
    return Verdict("wrong" if result.status == "wrong" else "failed", result.reason)


def judge_in_worker(trial: Trial) -> Verdict:
    torch.set_num_threads(1)
    if trial.workload.device.type == "cuda":
        torch.cuda.set_device(trial.workload.device)
    return judge(trial)


class Clock:
    """Times trials of one workload. For dq or dkdv that is the whole backward."""

    def __init__(self, meter: Meter, workload: Workload) -> None:
        self._meter, self._inputs = meter, workload.inputs(workload.timed)

    def __call__(self, trial: Trial) -> list[float]:
        call = _call("portable", trial.form, self._inputs)
        with trial.pinned():
            work = call.forward if trial.name == "forward" else call.backward()
            work()  # Loads the kernels.
            return self._meter.device_seconds(work)


def _call(backend: str, form: Form, inputs: Inputs) -> Call:
    batch, length = inputs.q.shape[:2]
    options: dict[str, Any] = {"backend": backend, "causal": form.right}
    if form.left:
        options["window"] = (2 * length // 3, None)
    if form.packed:
        inputs = Inputs(*(x.flatten(0, 1) for x in inputs))
        edges = [0, length // 7, *(i * length + length // 3 for i in range(1, batch)), batch * length]
        options.update(layout="thd", seqs=ww.Sequences(torch.tensor(edges, dtype=torch.int32, device=inputs.q.device)))
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    return Call(partial(ww.attention, *leaves, **options), leaves, inputs.grad_out)


class _Watch:
    """A queue that refuses one pass's kernel if it does not fit as asked, where a call would give it fewer stages."""

    def __init__(self, queue: Queue, name: str | None) -> None:
        self._queue, self._kernel = queue, f"portable_{name}"
        self.target, self.overflowed = queue.target, False

    def stream(self) -> int | None:
        return self._queue.stream()

    def bind(self, launch: Launch) -> Callable[..., None]:
        run = self._queue.bind(launch)
        if self.target.interpreted or launch.kernel.__name__ != self._kernel:
            return run

        def run_if_it_fits(stream: int, *buffers: Any) -> None:
            made = launch.compile(buffers, self.target).metadata
            if made.shared > self.target.shared_bytes or made.num_stages < launch.options["num_stages"]:
                self.overflowed = True
                raise MemoryError(f"{self._kernel} overflows shared memory")
            run(stream, *buffers)

        return run_if_it_fits
