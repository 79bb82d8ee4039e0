"""Tuning one dtype and head dim: check the shipped tiles, explore from them, then confirm the leaders."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from warpwave.attn.tuned import FORMS
from warpwave.attn.tuning import Tiles
from warpwave.bench.results import one_line
from warpwave.bench.tune.frontier import Frontier, bare
from warpwave.bench.tune.trials import Trial, Verdict, Workload
from warpwave.bench.tune.workers import Lost, Workers

FINALISTS = 2
ROUNDS = 6
LEAST_GAIN = 1.02
TIMED_FORMS = tuple(form for form in FORMS if not form.left)
GRACE_SECONDS = 5.0  # for the compiles under way when time is up, since a new process takes as long to start


class Outcome(NamedTuple):
    tiles: Tiles | None  # None if the shipped ones stay
    speedup: float = 1.0


def confirmed(speedups: Sequence[Sequence[float]]) -> float | None:
    """From the speedups of each round, by form, their mean; or None unless the gain is more than noise.

    The tiles must gain in every round, by `LEAST_GAIN` in the median one, and lose no more than that in any form.
    """
    rounds = [statistics.geometric_mean(forms) for forms in speedups]
    worst_form = min(statistics.median(form) for form in zip(*speedups, strict=True))
    gain = statistics.median(rounds)
    return gain if min(rounds) > 1 and gain >= LEAST_GAIN and worst_form * LEAST_GAIN >= 1 else None


class Search:
    """Workers compile and check. This process runs only tiles that came through that alive and right."""

    def __init__(
        self, workload: Workload, workers: Workers, clock: Callable[[Trial], list[float]], show: Callable[[str], None]
    ) -> None:
        self._workload, self._workers, self._clock, self._show = workload, workers, clock, show
        self.shipped = workload.shipped()
        self.counts: Counter[str] = Counter()  # of the candidates, by verdict
        self.rejected: list[tuple[Trial, Verdict]] = []
        self.rejected_leaders: list[tuple[Trial, Verdict]] = []

    def run(self, seconds: float, earlier: Mapping[str, Tiles | None]) -> Iterator[tuple[str, Outcome]]:
        """Tune the passes named in `earlier`, whose tiles from the cache are finalists. `seconds` is for exploring."""
        self._check_shipped()
        dim, target = self._workload.dim, self._workload.target
        frontiers = {name: Frontier(name, self.shipped[name], dim, target) for name in earlier}
        self._explore(frontiers, seconds)
        finalists = [
            Trial(self._workload, name, tiles)
            for name, cached in earlier.items()
            for tiles in dict.fromkeys([*frontiers[name].leaders(FINALISTS), *([bare(cached)] if cached else [])])
        ]
        faults = self._faults("checking the leaders in every form", finalists)
        self.rejected_leaders += faults.values()
        for name in earlier:
            self._show(f"timing the leaders of {name} again")
            gains = {x.tiles: self._race(x) for x in finalists if x.name == name and x not in faults}
            winners = [Outcome(tiles, gain) for tiles, gain in gains.items() if gain]
            yield name, max(winners, key=lambda outcome: outcome.speedup, default=Outcome(None))

    def _check_shipped(self) -> None:
        baseline = Trial(self._workload, "forward", self.shipped["forward"])
        for trial, verdict in self._faults("compiling and checking the shipped tiles", [baseline]).values():
            raise NotImplementedError(
                f"the shipped tiles do not work here ({trial.form}: {verdict.reason}); "
                "please report this, with what `warpwave doctor` prints"
            )

    def _explore(self, frontiers: Mapping[str, Frontier], seconds: float) -> None:
        start = time.monotonic()
        given = dict.fromkeys(frontiers, 0)

        def feed() -> None:
            while self._workers.free and time.monotonic() - start < seconds:
                offers = ((name, frontiers[name].take()) for name in sorted(given, key=given.__getitem__))
                trial = next((Trial(self._workload, name, tiles) for name, tiles in offers if tiles), None)
                if trial is None:
                    return
                given[trial.name] += 1
                self._workers.submit(trial)

        feed()
        while self._workers.busy and time.monotonic() - start < seconds + GRACE_SECONDS:
            for trial, verdict in self._collect():
                self.counts[verdict.status] += 1
                if verdict.status == "right":
                    # The least sample, since the workers' checks share the GPU; and a ratio, since its clock drifts.
                    ours, theirs = (min(self._clock(x)) for x in (trial, self._rival(trial)))
                    frontiers[trial.name].times[trial.tiles] = ours / theirs
                else:
                    self.rejected.append((trial, verdict))
                feed()
            leads = ", ".join(f"{name} {1 / min(x.times.values()):.2f}x" for name, x in frontiers.items())
            self._show(f"{time.monotonic() - start:.0f} of {seconds:g} s, {self.counts.total()} tried: {leads}")
        if self._workers.busy:
            self.counts["unfinished"] = self._workers.busy
            self._workers.abandon()

    def _faults(self, doing: str, candidates: Iterable[Trial]) -> dict[Trial, tuple[Trial, Verdict]]:
        """Check each in every form, and at the size that is timed. For those that fail, where and how."""
        owners = {x._replace(form=form): x for x in candidates for form in FORMS}
        owners |= {x._replace(full_size=True): x for x in owners.values()}
        waiting = list(owners)
        faults: dict[Trial, tuple[Trial, Verdict]] = {}
        while waiting or self._workers.busy:
            while waiting and self._workers.free:
                self._workers.submit(waiting.pop(0))
            self._show(f"{doing}: {len(owners) - len(waiting) - self._workers.busy} of {len(owners)}")
            faults |= {owners[x]: (x, verdict) for x, verdict in self._collect() if verdict.status != "right"}
        return faults

    def _race(self, trial: Trial) -> float | None:
        def speedup(ours: Trial, first: bool) -> float:
            pair = (ours, self._rival(ours))
            times = {x: statistics.median(self._clock(x)) for x in (pair if first else pair[::-1])}
            return times[pair[1]] / times[ours]

        return confirmed(
            [[speedup(trial._replace(form=form), turn % 2 == 0) for form in TIMED_FORMS] for turn in range(ROUNDS)]
        )

    def _rival(self, trial: Trial) -> Trial:
        return trial._replace(tiles=self.shipped[trial.name])

    def _collect(self) -> list[tuple[Trial, Verdict]]:
        return [
            (trial, Verdict("failed", one_line(answer.reason)) if isinstance(answer, Lost) else answer)
            for trial, answer in self._workers.collect(0.5)
        ]
