"""What decoding aims for on an H100, beside what a report's rows show."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from warpwave.bench.results import Row
from warpwave.bench.verdicts import judge


class Target(NamedTuple):
    section: str
    words: str
    of_ratios: Callable[[Sequence[float]], float]
    least: float


TARGETS = (
    Target("peers", "over the fastest peer, geometric mean", statistics.geometric_mean, 1.05),
    Target("peers", "over the fastest peer, worst case", min, 0.97),
    Target("copy", "large caches over a copy, worst case", min, 0.96),
    Target("pages", "pages over contiguous, worst case", min, 1 / 1.05),
    Target("uneven", "an uneven batch over an even one", min, 1 / 1.25),
    Target("float8", "float8 over bf16, worst case", min, 1.6),
)
COLUMNS = {"speed": 37, "dim": 3, "verdict": 10, "target": 6, "measured": 8, "cases": 8}


def verdicts(rows: Sequence[Row]) -> Iterator[list[str]]:
    """The cells of `COLUMNS`, for each target and head dim that has rows. One is met only if every case was timed."""
    for target in TARGETS:
        section = [row for row in rows if row.section == target.section]
        for dim in dict.fromkeys(row.case["dim"] for row in section):
            every = [_ratio(row) for row in section if row.case["dim"] == dim]
            yield [target.words, str(dim), *judge(every, target.of_ratios, target.least)]


def _ratio(row: Row) -> float | None:
    ours, theirs = row.values(ours=True).values(), row.values(ours=False).values()
    return max(ours) / max(theirs) if ours and theirs else None
