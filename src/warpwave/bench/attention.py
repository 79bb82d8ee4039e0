"""The sections of `warpwave bench attention`. Each yields its rows as they are measured."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch

from warpwave.bench import runners
from warpwave.bench.cases import BACKWARD_WORK, DRAWS, Case, draw_lengths
from warpwave.bench.check import admit, expected, refusal
from warpwave.bench.meter import Meter, Work
from warpwave.bench.results import Result, Row
from warpwave.bench.runners import Call, Runner, race

# (batch, length). Both mix multiples of 16 with other numbers, since Triton specialises integers on that.
SWEEPS = {
    "first sweep": ((1, 64), (2, 200), (3, 1024), (16, 512), (1, 4097), (1, 16384)),
    "second sweep": ((5, 77), (1, 333), (32, 129), (17, 96), (7, 1000), (2, 2048), (1, 6001), (4, 8192)),
}


@dataclass(frozen=True)
class AttentionBench:
    meter: Meter
    backends: Sequence[str]
    dims: Sequence[int]
    lengths: Sequence[int]
    dtype: torch.dtype
    tokens: int = 16384  # In a batch.
    width: int = 2048  # Heads x dim.

    def dense(self) -> Iterator[Row]:
        for dim, causal, length in product(self.dims, (False, True), self.lengths):
            case = self._case((length,) * max(1, self.tokens // length), dim, causal)
            heat = self._heat("dense", case, runners.dense_peers())
            yield self._speed(heat, "forward", 1, lambda call: call.forward)
            yield self._speed(heat, "backward", BACKWARD_WORK, Call.backward)

    def packed(self) -> Iterator[Row]:
        for dim, causal, draw in product(self.dims, (False, True), DRAWS):
            case = self._case(draw_lengths(draw, self.tokens), dim, causal, packed=True)
            heat = self._heat("packed", case, [runners.varlen_peer()], draw=draw)
            yield self._speed(heat, "forward+backward", 1 + BACKWARD_WORK, lambda call: call.forward_backward)

    def host(self) -> Iterator[Row]:
        case = Case((128,), 2, max(self.dims), True, self.dtype)
        heat = self._heat("host", case, [runners.sdpa_peer(), *runners.dense_peers()], inference=True)
        for measure, grad, work_of in (
            ("forward, no grad", False, lambda call: call.forward),
            ("forward", True, lambda call: call.forward),
            ("forward+backward", True, lambda call: call.forward_backward),
        ):
            with torch.set_grad_enabled(grad):
                seconds = race(heat.calls, self.meter.host_seconds, work_of, rounds=10)
            yield heat.row(measure, "us", {name: s * 1e6 for name, s in seconds.items()})

    def memory(self) -> Iterator[Row]:
        for length in (self.tokens, 2 * self.tokens, 4 * self.tokens):
            heat = self._heat("memory", self._case((length,), max(self.dims), True), [runners.flash_peer()])
            peaks = {}
            for name, call in heat.calls.items():
                with call.context():
                    before, peak = self.meter.memory_bytes(call.forward_backward)
                peaks[name] = (peak - before) / 2**20
            yield heat.row("forward+backward", "MiB", peaks)

    def compiles(self) -> Iterator[Row]:
        dim = max(self.dims)
        for packed, (sweep, shapes) in product((False, True), SWEEPS.items()):
            # A packed batch is made ragged: its sequences are a whole, a half, a third... of the length.
            batches = [tuple(length // (i + 1 if packed else 1) for i in range(batch)) for batch, length in shapes]
            cases = [self._case(lengths, dim, True, packed=packed) for lengths in batches]
            results = {}
            for runner in map(runners.backend_runner, self.backends):
                try:
                    results[runner.name] = Result(True, value=self.meter.compiles(partial(self._sweep, runner, cases)))
                except Exception as error:
                    results[runner.name] = refusal(runner, error)
            label = f"dim {dim}, {'packed' if packed else 'dense'}, causal"
            facts = {"dim": dim, "causal": True, "packed": packed, "shapes": [list(shape) for shape in shapes]}
            yield Row("compiles", label, facts, sweep, "kernels", results)

    def _sweep(self, runner: Runner, cases: Sequence[Case]) -> None:
        for case in cases:
            results = runner.bind(case, case.inputs(self.meter.device)).forward_backward()
            if not all(x.isfinite().all() for x in results):
                raise ArithmeticError(f"a result is not finite at lengths {case.lengths}")

    def _case(self, lengths: tuple[int, ...], dim: int, causal: bool, *, packed: bool = False) -> Case:
        return Case(lengths, max(1, self.width // dim), dim, causal, self.dtype, packed)

    def _heat(
        self, section: str, case: Case, peers: Sequence[Runner], *, draw: str | None = None, inference: bool = False
    ) -> "Heat":
        inputs = case.inputs(self.meter.device)
        want = expected(case, inputs)
        heat = Heat(section, case, draw, {}, {})
        for runner in (*map(runners.backend_runner, self.backends), *peers):
            call, heat.results[runner.name] = admit(runner, case, inputs, want, inference=inference)
            if call is not None:
                heat.calls[runner.name] = call
        return heat

    def _speed(self, heat: "Heat", measure: str, forwards: float, work_of: Callable[[Call], Work]) -> Row:
        seconds = race(heat.calls, self.meter.device_seconds, work_of, rounds=4)
        return heat.row(
            measure, "TFLOP/s", {name: forwards * heat.case.flops / s / 1e12 for name, s in seconds.items()}
        )


@dataclass(frozen=True)
class Heat:
    """One case after its check: every runner's verdict, and the calls of those that passed."""

    section: str
    case: Case
    draw: str | None
    results: dict[str, Result]
    calls: dict[str, Call]

    def row(self, measure: str, unit: str, values: Mapping[str, float]) -> Row:
        case = self.case
        size: dict[str, object]
        if case.packed:
            size, words = {"draw": self.draw, "lengths": list(case.lengths)}, self.draw
        else:
            size, words = {"batch": len(case.lengths), "length": case.lengths[0]}, f"length {case.lengths[0]}"
        facts = {"dim": case.dim, "heads": case.heads, "causal": case.causal, **size}
        facts["dtype"] = str(case.dtype).removeprefix("torch.")
        label = f"dim {case.dim}, {words}{', causal' if case.causal else ''}"
        results = {name: replace(result, value=values.get(name)) for name, result in self.results.items()}
        return Row(self.section, label, facts, measure, unit, results)
