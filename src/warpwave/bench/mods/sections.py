"""The sections of `warpwave bench mods`. Each yields its rows as they are measured."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace

from warpwave.bench.cases import BACKWARD_WORK
from warpwave.bench.check import refusal
from warpwave.bench.meter import Meter, Work
from warpwave.bench.mods import check
from warpwave.bench.mods.cases import Case
from warpwave.bench.mods.runners import BASELINES, BUILT_IN, runners_of
from warpwave.bench.results import FASTEST, Result, Row, fastest_peer
from warpwave.bench.runners import Call, Runner, race

_PASSES: dict[str, tuple[float, Callable[[Call], Work]]] = {
    "forward": (1, lambda call: call.forward),
    "backward": (BACKWARD_WORK, Call.backward),
}
"""Each one's work in forwards, and how to repeat it."""

Results = dict[str, Result]


def rows(meter: Meter, section: str, cases: Sequence[Case], backends: Sequence[str]) -> Iterator[Row]:
    runners = runners_of(section, backends)
    passes = ["backward"] if section == "deterministic" else [*_PASSES]
    measures = [*passes, "forward+backward"] if section in ("documents", *BUILT_IN) else passes
    for case in cases:
        try:
            speeds = _speeds(meter, case, runners, passes, measures)
        except Exception as error:  # Such as a lack of memory, which the next case may not meet.
            speeds = {measure: {runner.name: refusal(runner, error) for runner in runners} for measure in measures}
        for measure, results in speeds.items():
            if section in BUILT_IN:
                results[FASTEST] = fastest_peer(results)
            for name in results.keys() & BASELINES:
                if results[name].status == "ok":  # It stands as the peer, but its faults are ours.
                    results[name] = replace(results[name], ours=False, default=False)
            yield Row(section, case.label, asdict(case) | {"dtype": "bfloat16"}, measure, "TFLOP/s", results)


def _speeds(
    meter: Meter, case: Case, runners: Sequence[Runner], passes: Sequence[str], measures: Sequence[str]
) -> dict[str, Results]:
    """Check every runner, then time the passes of those that are right. A measure may be a sum of passes."""
    inputs = case.inputs(meter.device)
    want = None if case.dropout else check.expected(case, inputs)
    verdicts, calls = {}, {}
    for runner in runners:
        call, verdicts[runner.name] = check.admit(runner, case, inputs, want)
        if call is not None:
            try:
                _rehearse(call)
                calls[runner.name] = call
            except Exception as error:
                verdicts[runner.name] = refusal(runner, error)
    seconds = {name: race(calls, meter.device_seconds, _PASSES[name][1], rounds=4) for name in passes}
    teraflops, speeds = case.flops(meter.device) / 1e12, {}
    for measure in measures:
        parts = measure.split("+")
        work = teraflops * sum(_PASSES[part][0] for part in parts)
        values = {name: work / sum(seconds[part][name] for part in parts) for name in calls}
        speeds[measure] = {name: replace(verdict, value=values.get(name)) for name, verdict in verdicts.items()}
        for name, call in calls.items():
            if reason := call.unfit.get(measure):
                speeds[measure][name] = Result(verdicts[name].ours, "skipped", reason=reason)
    return speeds


def _rehearse(call: Call) -> None:
    """The check ran the backward once. A runner that cannot repeat it must fail alone, and not in the race."""
    backward = call.backward()
    with call.context():
        backward()
        backward()
