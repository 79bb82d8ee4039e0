"""The sections of `warpwave bench attention`. Each yields its rows as they are measured."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch

from warpwave.bench import runners
from warpwave.bench.attention import fresh
from warpwave.bench.attention.grid import IN_TWO_PIECES, Grid, facts_of, label_of
from warpwave.bench.cases import BACKWARD_WORK, DRAWS, Case, draw_lengths
from warpwave.bench.check import admit, expected, refusal, tile_error, verdict
from warpwave.bench.meter import CALLS_A_TURN, Meter, Work, take_turns
from warpwave.bench.race import rate
from warpwave.bench.results import Result, Row
from warpwave.bench.runners import Call, Runner, race

# (batch, length). Both mix multiples of 16 with other numbers, since Triton specialises integers on that.
SWEEPS = {
    "first sweep": ((1, 64), (2, 200), (3, 1024), (16, 512), (1, 4097), (1, 16384)),
    "second sweep": ((5, 77), (1, 333), (32, 129), (17, 96), (7, 1000), (2, 2048), (1, 6001), (4, 8192)),
}
# Each pass's work in forwards, and how to repeat it.
PASSES: dict[str, tuple[float, Callable[[Call], Work]]] = {
    "forward": (1, lambda call: call.forward),
    "backward": (BACKWARD_WORK, Call.backward),
    "forward+backward": (1 + BACKWARD_WORK, lambda call: call.forward_backward),
}
EACH_PASS = ("forward", "backward")
# The sections that hold one backend against itself: the name of the base's column, and the unit.
PAIRED = {
    "odd-dims": ("power of 2", "us"),
    "v-dim": ("power of 2", "us"),
    "grouped": ("plain", "TFLOP/s"),
    "fp16": ("plain", "TFLOP/s"),
    "edge": ("plain", "TFLOP/s"),
}
BLAS = "torch.mm"
LONG_FLOPS = 4e12  # A forward of this much takes over 5 ms on any card, and a few calls time it well.
LONG_CALLS_A_TURN = 2


@dataclass(frozen=True)
class AttentionBench:
    meter: Meter
    backends: Sequence[str]  # fastest first
    grid: Grid
    jobs: int = 0  # processes that may run beside this one

    def section(self, name: str) -> Iterator[Row]:
        return self._paired(name) if name in PAIRED else getattr(self, name.replace("-", "_"))()

    def backends_of(self, section: str) -> Sequence[str]:
        return self.backends[:1] if section in PAIRED else self.backends

    def dense(self) -> Iterator[Row]:
        for case, _ in self.grid.trials("dense"):
            heat = self._heat("dense", case, runners.dense_peers())
            for measure in EACH_PASS:
                yield from self._in_turns([heat], measure)

    def packed(self) -> Iterator[Row]:
        for dim, causal, draw in product(self.grid.dims, (False, True), DRAWS):
            case = self.grid.case(draw_lengths(draw, self.grid.tokens), dim, causal, packed=True)
            heat = self._heat("packed", case, [runners.varlen_peer()], draw=draw)
            yield from self._in_turns([heat], "forward+backward")

    def large(self) -> Iterator[Row]:
        for trial in self.grid.trials("large"):
            heats = [self._heat("large", case) for case in reversed(trial) if case]
            for measure in EACH_PASS:
                yield from self._in_turns(heats, measure)
            del heats  # They hold gigabytes, which the next check needs.

    def blas(self) -> Iterator[Row]:
        """Timed as attention is, since the rate of a card depends on how long it has been busy."""
        device, dtype = self.meter.device, self.grid.dtype
        for size in self.grid.blas_sizes:
            a, b = torch.randn(2, size, size, generator=torch.Generator(device).manual_seed(0), device=device).to(dtype)
            result = verdict(False, "the product", tile_error(torch.mm(a, b), (a.float() @ b.float())[:, None]))
            if result.status == "ok":
                seconds = take_turns({BLAS: partial(self.meter.device_seconds, partial(torch.mm, a, b))})
                result = rate(replace(result, value=seconds[BLAS]), 2 * size**3 / 1e12)
            facts = {"size": size, "dtype": str(dtype).removeprefix("torch.")}
            yield Row("blas", f"{size} x {size} x {size}", facts, "product", "TFLOP/s", {BLAS: result})

    def host(self) -> Iterator[Row]:
        case = Case((128,), 2, max(self.grid.dims), True, self.grid.dtype)
        heat = self._heat("host", case, [runners.sdpa_peer(), *runners.dense_peers()])
        for measure, grad, work_of in (
            ("forward, no grad", False, lambda call: call.forward),
            ("forward", True, lambda call: call.forward),
            ("forward+backward", True, lambda call: call.forward_backward),
        ):
            with torch.set_grad_enabled(grad):
                seconds = race(heat.calls, self.meter.host_seconds, work_of, rounds=10)
            yield heat.row(measure, "us", {name: s * 1e6 for name, s in seconds.items()})

    def memory(self) -> Iterator[Row]:
        grid = self.grid
        for length in (grid.tokens, 2 * grid.tokens, 4 * grid.tokens):
            heat = self._heat("memory", grid.case((length,), max(grid.dims), True), [runners.flash_peer()])
            peaks = {}
            for name, call in heat.calls.items():
                with call.context():
                    before, peak = self.meter.memory_bytes(call.forward_backward)
                peaks[name] = (peak - before) / 2**20
            yield heat.row("forward+backward", "MiB", peaks)

    def compiles(self) -> Iterator[Row]:
        dim = max(self.grid.dims)
        for packed, (sweep, shapes) in product((False, True), SWEEPS.items()):
            # A packed batch is made ragged: its sequences are a whole, a half, a third... of the length.
            batches = [tuple(length // (i + 1 if packed else 1) for i in range(batch)) for batch, length in shapes]
            cases = [self.grid.case(lengths, dim, True, packed=packed) for lengths in batches]
            results = {}
            for runner in map(runners.backend_runner, self.backends):
                try:
                    results[runner.name] = Result(True, value=self.meter.compiles(partial(self._sweep, runner, cases)))
                except Exception as error:
                    results[runner.name] = refusal(runner, error)
            label = f"dim {dim}, {'packed' if packed else 'dense'}, causal"
            facts = {"dim": dim, "causal": True, "packed": packed, "shapes": [list(shape) for shape in shapes]}
            yield Row("compiles", label, facts, sweep, "kernels", results)

    def first_call(self) -> Iterator[Row]:
        cases = self.grid.first_calls()
        calls = [fresh.FirstCall(name, case, self.meter.device) for case in cases for name in self.backends]
        found = fresh.in_new_processes(calls, self.jobs)
        for case in cases:
            results = {call.backend: found[call] for call in calls if call.case == case}
            yield Row("first-call", label_of(case), facts_of(case), "forward+backward", "s", results)

    def _paired(self, section: str) -> Iterator[Row]:
        column, unit = PAIRED[section]
        for trial in self.grid.trials(section):
            peers = runners.dense_peers() if section == "odd-dims" and trial.case.dim in IN_TWO_PIECES else []
            heats = [self._heat(section, case, others) for case, others in zip(trial, (peers, []), strict=True) if case]
            for measure in EACH_PASS:
                row, base_row = self._in_turns(heats, measure, unit)
                (base,) = base_row.results.values()
                # It stands as a peer, but its faults are ours.
                row.results[column] = replace(base, ours=base.status in ("wrong", "failed"), default=False)
                yield row

    def _sweep(self, runner: Runner, cases: Sequence[Case]) -> None:
        for case in cases:
            results = runner.bind(case, case.inputs(self.meter.device)).forward_backward()
            if not all(x.isfinite().all() for x in results):
                raise ArithmeticError(f"a result is not finite at lengths {case.lengths}")

    def _heat(self, section: str, case: Case, peers: Sequence[Runner] = (), *, draw: str | None = None) -> "Heat":
        on_host = section == "host"  # which times calls as users make them, with gradients and without
        inputs = case.inputs(self.meter.device)
        want = expected(case, inputs)
        heat = Heat(section, case, draw, {}, {})
        for runner in (*(runners.backend_runner(x, forced=not on_host) for x in self.backends_of(section)), *peers):
            call, heat.results[runner.name] = admit(runner, case, inputs, want, inference=on_host)
            if call is not None:
                heat.calls[runner.name] = call
        return heat

    def _in_turns(self, heats: Sequence["Heat"], measure: str, unit: str = "TFLOP/s") -> list[Row]:
        """A row for each heat, from one race among all their calls."""
        forwards, work_of = PASSES[measure]
        long = all(heat.case.flops >= LONG_FLOPS for heat in heats)
        clock = partial(self.meter.device_seconds, calls=LONG_CALLS_A_TURN if long else CALLS_A_TURN)
        calls = {f"{i} {name}": call for i, heat in enumerate(heats) for name, call in heat.calls.items()}
        timed, rows = race(calls, clock, work_of, rounds=4), []
        for i, heat in enumerate(heats):
            seconds, work = {name: timed[f"{i} {name}"] for name in heat.calls}, forwards * heat.case.flops
            values = {name: s * 1e6 if unit == "us" else work / s / 1e12 for name, s in seconds.items()}
            rows.append(heat.row(measure, unit, values))
        return rows


@dataclass(frozen=True)
class Heat:
    """One case after its check: every runner's verdict, and the calls of those that passed."""

    section: str
    case: Case
    draw: str | None
    results: dict[str, Result]
    calls: dict[str, Call]

    def row(self, measure: str, unit: str, values: Mapping[str, float]) -> Row:
        results = {name: replace(result, value=values.get(name)) for name, result in self.results.items()}
        return Row(self.section, label_of(self.case, self.draw), facts_of(self.case, self.draw), measure, unit, results)
