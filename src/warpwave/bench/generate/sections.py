"""The sections of `warpwave bench generate`. Each yields its rows as they are measured."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from warpwave.bench.check import refusal
from warpwave.bench.generate import fresh, memory, peers
from warpwave.bench.generate.check import Judge, Trace, tolerance_of, traces_of
from warpwave.bench.generate.serving import ALONE, Case, cases_of, serve
from warpwave.bench.generate.sizes import read_by_step
from warpwave.bench.generate.subject import Work, release
from warpwave.bench.generate.targets import IN_TURNS, INT4PACK, LIMIT, OURS, TRANSFORMERS
from warpwave.bench.meter import meter_of, take_turns
from warpwave.bench.race import copy_rates
from warpwave.bench.results import FASTEST, Result, Row
from warpwave.llm.cache import Holding
from warpwave.llm.engine import Engine

COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 27}
Section = Callable[[], Iterator[Row]]


@dataclass
class GenerateBench:
    work: Work
    rivals: Collection[str]
    right: Trace | None = None  # One greedy reply with the reference's logits, once the check has passed.

    def sections(self, names: Sequence[str]) -> dict[str, Section]:
        """The check, and then those named, which run only if it passes."""
        return {"check": self._check} | {name: partial(self._after_check, name) for name in names}

    def _after_check(self, name: str) -> Iterator[Row]:
        known = {"memory": self._memory, "decode": self._decode, "prompt": self._prompt, "first-token": self._start}
        if self.right is not None:
            yield from known[name](self.right)

    def _check(self) -> Iterator[Row]:
        (traces, results), tolerance = self._traces(), tolerance_of(self.work)
        judge = Judge(self.work) if traces else None
        for case in cases_of(self.work):
            if judge and case in traces:
                results[case] = judge(case, traces[case])
            yield self._row("check", case.name, "% off", {OURS: _shown(results[case])}, tolerance=tolerance)
        if judge and ALONE in traces and all(result.status in ("ok", "skipped") for result in results.values()):
            tokens = traces[ALONE][0].tokens
            self.right = Trace(tokens, judge.logits(tokens).cpu())

    def _traces(self) -> tuple[dict[Case, list[Trace]], dict[Case, Result]]:
        """The engine is gone before the reference is built."""
        engine, traces, absent = self.work.engine(batched=True), {}, {}
        for case in cases_of(self.work):
            if case.sequences > 1 and self.work.no_batch:
                absent[case] = Result(True, "skipped", reason=self.work.no_batch)
                continue
            try:
                traces[case] = traces_of(engine, self.work, case)
            except FloatingPointError as error:
                absent[case] = Result(True, "wrong", reason=str(error))
            except Exception as error:
                absent[case] = replace(refusal(Result(True), error), status="failed")
        return traces, absent

    def _memory(self, right: Trace) -> Iterator[Row]:
        yield from memory.own_rows(self.work)
        if self.work.subject.random:
            yield from memory.large_rows(self.work)

    def _decode(self, right: Trace) -> Iterator[Row]:
        work, bandwidths = self.work, {}
        for device in work.devices:
            row = _copy_row(device)
            bandwidths[device] = row.results[FASTEST].value
            yield row
        engine = work.engine(batched=True)
        for case in cases_of(work):
            if case.sequences > 1 and work.no_batch:
                continue
            read = read_by_step(engine, case.sequences, work.length + work.tokens // 2)
            seconds = take_turns({OURS: self._steps(engine, case)}, 3)[OURS]
            results = {OURS: Result(True, value=case.sequences / seconds), LIMIT: _limit(case, read, bandwidths)}
            yield self._row("decode", case.name, "tokens/s", results, step_bytes=read.total())
        if INT4PACK in self.rivals:
            peer = peers.decoding(work, engine, right)
            results = _in_turns(self._steps(engine, ALONE), INT4PACK, peer, 1)
            yield self._row("decode", IN_TURNS, "tokens/s", results, sdpa=peer.form)

    def _steps(self, engine: Engine, case: Case) -> peers.Turn:
        """A turn gives the seconds of a step, from the first token of a reply to the last. One is run here."""
        prompts, holdings = self.work.prompts(case.sequences), [Holding() for _ in range(case.sequences)]

        def turn() -> list[float]:
            times = serve(engine, prompts, self.work.tokens, case.sampling, holdings=holdings).times
            return [(times[-1] - times[0]) / (len(times) - 1)]

        turn()
        return turn

    def _prompt(self, right: Trace) -> Iterator[Row]:
        engine, prompts = self.work.engine(), self.work.prompts(1)
        serve(engine, prompts, 1)
        peer = peers.prompting(self.work, right) if TRANSFORMERS in self.rivals else None
        results = _in_turns(lambda: serve(engine, prompts, 1).times, TRANSFORMERS, peer, self.work.length)
        yield self._row("prompt", "speed", "tokens/s", results)

    def _start(self, right: Trace) -> Iterator[Row]:
        logits = right.logits[0].float()
        least = logits.max() - 6 * tolerance_of(self.work) * logits.std()  # Rounding may settle a near tie either way.
        wrong = Result(True, "wrong", reason="its first token is not among the reference's best")
        for cache, start in fresh.starts(self.work):
            for measure, seconds in {"load": start.load, "token 1": start.times[0], "token 3": start.times[2]}.items():
                result = Result(True, value=seconds) if logits[start.token] >= least else wrong
                yield self._row("first-token", f"{cache}, {measure}", "s", {OURS: result})

    def _row(self, section: str, measure: str, unit: str, results: dict[str, Result], **facts: Any) -> Row:
        return Row(section, self.work.label, self.work.facts() | facts, measure, unit, results)


def _shown(checked: Result) -> Result:
    if checked.status in ("wrong", "failed"):
        return replace(checked, reason=f"{checked.reason}. Nothing is timed")
    return checked if checked.error is None else replace(checked, value=100 * checked.error)


def _copy_row(device: torch.device) -> Row:
    release()
    size = COPY_BYTES[device.type]
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        results = copy_rates(meter_of(device), size)
    case = {"bytes": size, "device": str(device)}
    return Row("copy", f"{size >> 20} MiB on {device}", case, "bytes moved", "GB/s", results)


def _limit(case: Case, read: Mapping[torch.device, int], bandwidths: Mapping[torch.device, float | None]) -> Result:
    """The devices take turns, each reading as fast as it copies."""
    seconds = [size / bandwidth / 1e9 for device, size in read.items() if (bandwidth := bandwidths.get(device))]
    if len(seconds) < len(read):
        return Result(False, "skipped", reason="no copy was measured")
    return Result(False, value=case.sequences / sum(seconds))


def _in_turns(ours: peers.Turn, name: str, peer: peers.Peer | None, tokens: int) -> dict[str, Result]:
    results = {OURS: Result(True)} | ({name: peer.result} if peer else {})
    seconds = take_turns({OURS: ours} | ({name: peer.turn} if peer and peer.turn else {}), 6)
    return {x: replace(result, value=tokens / seconds[x]) if x in seconds else result for x, result in results.items()}
