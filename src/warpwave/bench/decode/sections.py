"""The sections of `warpwave bench decode`. Each yields its rows as they are measured."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from warpwave.bench.decode import calls
from warpwave.bench.decode.cases import Cache, Case
from warpwave.bench.decode.timing import rotation_of
from warpwave.bench.meter import Meter
from warpwave.bench.race import Entrant, memory_copies, race, rate
from warpwave.bench.results import FASTEST, Result, Row, fastest_peer

OURS = "warpwave"
Results = dict[str, Result]


@dataclass(frozen=True)
class DecodeBench:
    meter: Meter
    dims: Sequence[int]
    shapes: Sequence[tuple[int, int]] = ((1, 4096), (1, 32768), (1, 131072), (16, 4096), (64, 8192))  # batch, length
    large_bytes: int = 256_000_000
    long_tokens: int = 131072  # In a batch.
    copy_bytes: int = 1 << 30
    uneven_lengths: tuple[int, ...] = (65536, *[512] * 63)
    chunk: tuple[int, int] = (2048, 8192)  # queries, keys
    page: int = 16

    def peers(self) -> Iterator[Row]:
        for case in self._cases():
            yield self._row("peers", case, "K and V read", "GB/s", self._beside_peers)

    def copy(self) -> Iterator[Row]:
        for case in self._cases():
            if case.bytes >= self.large_bytes:
                yield self._row("copy", case, "bytes moved", "GB/s", self._beside_copies)

    def pages(self) -> Iterator[Row]:
        for case in self._cases():
            against = partial(self._beside_ourselves, "contiguous", calls.cached, case, case.bytes / 1e9)
            yield self._row("pages", replace(case, page=self.page), f"pages of {self.page}", "GB/s", against)

    def uneven(self) -> Iterator[Row]:
        lengths, batch = self.uneven_lengths, len(self.uneven_lengths)
        length, spare = divmod(sum(lengths), batch)
        for dim in self.dims:
            even = Case((length + 1,) * spare + (length,) * (batch - spare), dim, self.page)
            against = partial(self._beside_ourselves, "even", calls.cached, even, even.bytes / 1e9)
            yield self._row("uneven", replace(even, lengths=lengths), f"pages of {self.page}", "GB/s", against)

    def float8(self) -> Iterator[Row]:
        for case in self._cases():
            if (tokens := sum(case.lengths)) >= self.long_tokens:
                against = partial(self._beside_ourselves, "bf16", calls.cached, case, tokens / 1e6)
                yield self._row("float8", replace(case, float8=True), "tokens read", "Mtok/s", against)

    def prefill(self) -> Iterator[Row]:
        for dim, page in product(self.dims, (None, self.page)):
            case = Case((self.chunk[1],), dim, queries=self.chunk[0])
            against = partial(self._beside_ourselves, "attention", calls.uncached, case, case.flops / 1e12)
            measure = "contiguous" if page is None else f"pages of {page}"
            yield self._row("prefill", replace(case, page=page), measure, "TFLOP/s", against)

    def _cases(self) -> list[Case]:
        return [Case((length,) * batch, dim) for dim, (batch, length) in product(self.dims, self.shapes)]

    def _row(self, section: str, case: Case, measure: str, unit: str, run: Callable[[Case], Results]) -> Row:
        try:
            results = run(case)
        except torch.OutOfMemoryError:  # The next case may be smaller.
            results = {OURS: Result(True, "skipped", reason="the caches do not fit in this GPU's memory")}
        return Row(section, case.label, case.facts(), measure, unit, results)

    def _entrant(self, call: Callable[[Cache], Tensor], case: Case) -> Entrant:
        return Entrant(True, call, rotation_of(case, self.meter.device))

    def _beside_peers(self, case: Case) -> Results:
        ours = self._entrant(calls.cached, case)
        theirs = {name: Entrant(False, call, ours.rotation) for name, call in calls.peers().items()}
        results = {name: rate(x, case.bytes / 1e9) for name, x in race(self.meter, {OURS: ours, **theirs}).items()}
        return results | {FASTEST: fastest_peer(results)}

    def _beside_copies(self, case: Case) -> Results:
        ours = self._entrant(calls.cached, case)
        timed = race(self.meter, {OURS: ours, **memory_copies(self.copy_bytes, self.meter.device)})
        results = {name: rate(x, (case.bytes if x.ours else 2 * self.copy_bytes) / 1e9) for name, x in timed.items()}
        return results | {FASTEST: fastest_peer(results)}

    def _beside_ourselves(
        self, name: str, call: Callable[[Cache], Tensor], usual: Case, amount: float, case: Case
    ) -> Results:
        timed = race(self.meter, {OURS: self._entrant(calls.cached, case), name: self._entrant(call, usual)})
        if timed[name].status in ("ok", "skipped"):  # It stands as the peer, but its faults are ours.
            timed[name] = replace(timed[name], ours=False)
        return {name: rate(x, amount) for name, x in timed.items()}
