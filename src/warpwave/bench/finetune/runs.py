"""Contenders, each checked and then measured: alone, and in turns."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from warpwave.bench.check import refusal
from warpwave.bench.finetune import check, liger
from warpwave.bench.finetune.card import Card, is_out_of_memory
from warpwave.bench.finetune.job import Contender, Job, Probe
from warpwave.bench.finetune.targets import LIGER, OURS, SDPA
from warpwave.bench.meter import Meter, take_turns
from warpwave.bench.results import Result, one_line
from warpwave.compat.transformers import patch, watch

FORMS = {name: (name, f"{name}+autocast") for name in (SDPA, LIGER)} | {OURS: (OURS,)}
TIMED_STEPS = 3


@dataclass
class Run:
    """How one contender did. It has figures only as far as it got, and `result` says why it stopped."""

    result: Result
    out_of_memory: bool = False
    loss: float | None = None
    speed: float | None = None
    allocated: int | None = None
    reserved: int | None = None
    facts: dict[str, Any] = field(default_factory=dict)

    def stop(self, error: Exception) -> None:
        self.out_of_memory = is_out_of_memory(error)
        if self.out_of_memory:
            said = one_line(". ".join(str(error).split(". ")[:2]))  # PyTorch goes on for a paragraph.
            self.result = replace(self.result, status="skipped", reason=f"it does not fit: {said}")
        else:
            self.result = replace(refusal(self.result, error), error=self.result.error)

    def shown(self, value: float | None, scale: float = 1) -> Result:
        return self.result if value is None else Result(self.result.ours, value=value * scale, error=self.result.error)


@dataclass
class Runner:
    """Takes contenders through one job."""

    meter: Meter
    job: Job
    right: Probe

    def measure(self, run: Run, contender: Contender, steps: int) -> None:
        """A first step, which is checked and makes the optimizer's state; and if it is right, `steps` timed ones."""
        with watch() as seen:
            got = self.job.probe(contender, self.right.tokens)
        if bool(seen.calls) != run.result.ours:
            raise RuntimeError(f"its attention reached warpwave {seen.calls} times")
        run.facts["attention"] = "+".join(sorted(seen.backends))
        run.result = check.compare(got, self.right, ours=run.result.ours)
        if run.result.status == "ok":
            run.loss = got.loss
            seconds = [x for _ in range(steps) for x in self.turn(contender)]
            run.speed = self.job.ids.numel() / statistics.median(seconds)

    def turn(self, contender: Contender) -> list[float]:
        return self.meter.wall_seconds(partial(self.job.step, contender))


def ours(job: Job, run: Run, *, offload: bool = False) -> Contender:
    model = job.model()
    done = patch(model, offload=offload)
    run.facts |= {"patched": dict(done.patched), "left": dict(done.left)}
    return Contender(model)


def alone(runner: Runner, unpatched: Contender, floor: int, runs: Mapping[str, Run]) -> dict[str, Contender]:
    """Fill in each form's run, its memory counted from `floor`. Returns the forms that ran."""
    job, card, ran = runner.job, Card(runner.meter.device), {}
    makers: dict[str, Callable[[], Contender]] = {
        SDPA: lambda: unpatched,
        LIGER: lambda: liger.contender(job.model()),
        OURS: partial(ours, job, runs[OURS]),
    }
    for name, forms in FORMS.items():
        made = None
        for form in forms:
            run = runs[form]
            try:
                made = made or makers[name]()
                contender = made._replace(autocast=form != name)
                card.forget_peaks()
                runner.measure(run, contender, 1)
            except Exception as error:
                run.stop(error)
            if run.speed is None:
                card.empty()
            else:
                run.allocated, ran[form] = card.peak_allocated() - floor, contender
    return ran


def in_turns(runner: Runner, contenders: Mapping[str, Contender], runs: Mapping[str, Run]) -> dict[str, Run]:
    """The faster form of each, by name. One that has none that ran keeps the reason."""
    chosen = {name: max(forms, key=lambda form: runs[form].speed or 0) for name, forms in FORMS.items()}
    finals = {name: Run(runs[form].result, facts={"form": form}) for name, form in chosen.items()}

    def turn(name: str) -> list[float]:
        if finals[name].result.status == "ok":
            try:
                return runner.turn(contenders[chosen[name]])
            except Exception as error:
                finals[name].stop(error)
            runner.job.restart()
        return [0.0]  # Never shown.

    runner.job.restart()
    for name, seconds in take_turns({x: partial(turn, x) for x in chosen if chosen[x] in contenders}, 3).items():
        if finals[name].result.status == "ok":
            finals[name].speed = runner.job.ids.numel() / seconds
    return finals
