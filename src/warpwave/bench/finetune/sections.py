"""The sections of `warpwave bench finetune`."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from warpwave.bench import lora
from warpwave.bench.finetune import check, liger, runs
from warpwave.bench.finetune.card import Card
from warpwave.bench.finetune.job import Contender, Job, Probe
from warpwave.bench.finetune.runs import FORMS, TIMED_STEPS, Run, Runner
from warpwave.bench.finetune.targets import ABOVE, BF16, CAPS_GIB, FOUR_BIT, IN_TURNS, LAYERS, OURS, RESERVED, TOKENS
from warpwave.bench.finetune.weights import Frozen
from warpwave.bench.meter import Meter
from warpwave.bench.results import Result, Row
from warpwave.llm.placement import GIB, amount


@dataclass
class FinetuneBench:
    meter: Meter
    layers: int
    tokens: int  # on the bf16 base
    shape: Mapping[str, Any] = field(default_factory=lora.LLAMA_3_8B.copy)
    _right: dict[str, Probe] = field(default_factory=dict)  # The unpatched model's first step, by base.

    def peers(self) -> Iterator[Row]:
        alone, finals = self._race()
        facts = alone[OURS].facts | {"liger": liger.version()}

        def row(measure: str, unit: str, results: dict[str, Result], **more: Any) -> Row:
            ours_first = dict(sorted(results.items(), key=lambda item: item[0] != OURS))
            return self._row("peers", BF16, "", measure, unit, ours_first, facts | more)

        yield row("gradients", "% off", {OURS: alone[OURS].shown(alone[OURS].result.error, 100)})
        yield row("first loss", "nats", {form: x.shown(x.loss) for form, x in alone.items()})
        yield row(ABOVE, "GiB", {form: x.shown(x.allocated, 1 / GIB) for form, x in alone.items()})
        yield row("speed, one step", "tokens/s", {form: x.shown(x.speed) for form, x in alone.items()})
        if finals:
            forms = {name: x.facts["form"] for name, x in finals.items()}
            yield row(IN_TURNS, "tokens/s", {name: x.shown(x.speed) for name, x in finals.items()}, forms=forms)

    def capped(self) -> Iterator[Row]:
        for base, cap in CAPS_GIB.items():
            for offload in (False, True):
                run, overflowed = self._within(base, cap * GIB, offload)
                facts = run.facts | {"cap_gib": cap, "offload": offload, "overflowed": overflowed}
                figures = {
                    ("gradients", "% off"): run.shown(run.result.error, 100),
                    ("speed", "tokens/s"): run.shown(run.speed),
                    ("peak allocated", "GiB"): run.shown(run.allocated, 1 / GIB),
                    (RESERVED, "GiB"): run.shown(run.reserved, 1 / GIB),
                }
                words = f", {cap} GiB{', offload' * offload}"
                for (measure, unit), result in figures.items():
                    yield self._row("capped", base, words, measure, unit, {OURS: result}, facts)

    def _race(self) -> tuple[dict[str, Run], dict[str, Run]]:
        """Every form alone; and then, if ours ran, the faster form of each contender in turns."""
        card, alone = self._card, {form: Run(Result(form == OURS)) for forms in FORMS.values() for form in forms}
        card.empty()
        try:
            frozen = self._frozen(BF16)
            floor = card.allocated()
            job = Job(frozen, self._length(BF16))
            unpatched = Contender(job.model())
            if BF16 not in self._right:
                self._right[BF16] = check.reference(job, unpatched, card)
        except Exception as error:
            for run in alone.values():
                run.stop(error)
            return alone, {}
        runner = Runner(self.meter, job, self._right[BF16])
        ran = runs.alone(runner, unpatched, floor, alone)
        return alone, runs.in_turns(runner, ran, alone) if OURS in ran else {}

    def _within(self, base: str, cap: int, offload: bool) -> tuple[Run, bool]:
        """Also whether it was the cap that the run went past, and not the end of a smaller card."""
        card, run = self._card, Run(Result(True))
        try:
            right = self._right.get(base) or self._right.setdefault(base, self._reference(base))
        except Exception as error:
            run.stop(error)
            run.result.reason = f"with the unpatched model, which the check needs, {run.result.reason}"
            return run, False
        card.empty()
        room = card.room()
        card.forget_peaks()
        try:
            with card.capped(cap):
                job = Job(self._frozen(base), self._length(base))
                Runner(self.meter, job, right).measure(run, runs.ours(job, run, offload=offload), TIMED_STEPS)
        except Exception as error:
            run.stop(error)
        if run.speed is not None:
            run.allocated, run.reserved = card.peak_allocated(), card.peak_reserved()
        elif run.out_of_memory and room < cap:
            run.result.reason = f"this GPU has room for {amount(room)}, less than the cap, and {run.result.reason}"
        return run, run.out_of_memory and room >= cap

    def _reference(self, base: str) -> Probe:
        self._card.empty()
        job = Job(self._frozen(base), self._length(base))
        return check.reference(job, Contender(job.model()), self._card)

    @property
    def _card(self) -> Card:
        return Card(self.meter.device)

    def _length(self, base: str) -> int:
        return self.tokens * (2 if base == FOUR_BIT else 1)

    def _frozen(self, base: str) -> Frozen:
        config = lora.config_of(self.layers, self._length(base), self.shape)
        return Frozen(config, self.meter.device, packed=base == FOUR_BIT)

    def _row(
        self, section: str, base: str, words: str, measure: str, unit: str, results: dict[str, Result], facts: dict
    ) -> Row:
        tokens, right = self._length(base), self._right.get(base)
        case = {
            "base": base,
            "layers": self.layers,
            "tokens": tokens,
            "checked_tokens": right.tokens if right else None,
            "full_size": (self.layers, self.tokens, self.shape) == (LAYERS, TOKENS, lora.LLAMA_3_8B),
            "allocator": os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF"),
        }
        if measure in ("gradients", "first loss") and right:
            tokens = right.tokens
        return Row(
            section, f"{base}, {tokens}{words or ' tokens'}", case | lora.versions() | facts, measure, unit, results
        )
