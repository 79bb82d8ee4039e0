"""What attention aims for on an H100, beside what a report's rows show."""

from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean

from warpwave.bench.attention.grid import IN_TWO_PIECES, LARGE_DIMS, Grid, dims_of, facts_of
from warpwave.bench.attention.sections import BLAS, EACH_PASS, PAIRED
from warpwave.bench.cases import Case
from warpwave.bench.results import Row
from warpwave.bench.verdicts import judge, quotient

FULL = Grid()
HOPPER, PORTABLE = "hopper", "portable"
PEERS = ("cudnn", "flash")
OVER_ALL_DIMS, OVER_EACH_DIM, OVER_EACH_CELL = 1.08, 1.0, 0.95
PEAK_DIM, OF_BLAS = 128, {"forward": 0.92, "backward": 0.8}
PORTABLE_OVER_FLASH = {"forward": 1.4, "backward": 1.2}
TWO_PIECES = 0.9  # at most this share of the next power of two's time, and at least this share of the peers' speed
OF_PLAIN = 0.95
FIRST_CALL_SECONDS = 10
COLUMNS = {"section": 10, "aim": 64, "verdict": 10, "target": 6, "measured": 8, "cases": 8}

Find = Callable[[Sequence[Case], str], list[Row | None]]  # The row of each case for a measure, where there is one.
Lines = Iterator[list[str]]


def verdicts(rows: Sequence[Row]) -> Lines:
    """The cells of `COLUMNS`, for each section that has rows. A target is met only on every case of `FULL`."""
    rows = [row for row in rows if row.case.get("dtype") == "bfloat16" or row.section == "fp16"]
    blas = max((x for row in rows if row.section == "blas" and (x := row.results[BLAS].value)), default=None)
    for section in dict.fromkeys(row.section for row in rows):
        find, cases = _finder(rows, section), [case for case, _ in FULL.trials(section)]
        lines: list[list[str]] = []
        if section == "dense":
            lines += _dense(find, cases, blas)
        elif section in ("odd-dims", "v-dim"):
            lines += _odd_dims(find, cases, section)
        elif section in PAIRED:
            lines += _variant(find, cases, section)
        elif section == "large":
            lines += _large(find)
        elif section == "first-call":
            lines += _first_call(find)
        yield from ([section, *line] for line in lines)


def _dense(find: Find, cases: Sequence[Case], blas: float | None) -> Lines:
    for measure in EACH_PASS:
        every = find(cases, measure)
        by_dim = {dim: find([case for case in cases if case.dim == dim], measure) for dim in FULL.dims}
        yield _over_peers(f"{measure} over the faster peer, mean", every, geometric_mean, OVER_ALL_DIMS)
        for dim, some in by_dim.items():
            yield _over_peers(f"{measure} over the faster peer, dim {dim}, mean", some, geometric_mean, OVER_EACH_DIM)
        yield _over_peers(f"{measure} over the faster peer, worst", every, min, OVER_EACH_CELL)
        shares = [quotient(_value(row, HOPPER), blas) for row in by_dim.get(PEAK_DIM, ())]
        yield [f"{measure} over the best of blas, dim {PEAK_DIM}, best", *judge(shares, max, OF_BLAS[measure])]
        ratios = [_speed(row, PORTABLE, ["flash"]) for row in every]
        yield [f"{measure} on portable over flash, mean", *judge(ratios, geometric_mean, PORTABLE_OVER_FLASH[measure])]
    yield _chosen(find(cases, "forward"))


def _odd_dims(find: Find, cases: Sequence[Case], section: str) -> Lines:
    column, _ = PAIRED[section]
    for words in dict.fromkeys(map(dims_of, cases)):
        some = [case for case in cases if dims_of(case) == words]
        for measure in EACH_PASS:
            rows = find(some, measure)
            times = [quotient(_value(row, HOPPER), _value(row, column)) for row in rows]
            aim = f"{measure} time over the next {column}, {words}"
            yield [f"{aim}, most", *judge(times, max, 1, most=True)]
            if section == "odd-dims" and some[0].dim in IN_TWO_PIECES:
                yield [f"{aim}, mean at most", *judge(times, geometric_mean, TWO_PIECES, most=True)]
                yield _over_peers(f"{measure} over the faster peer, {words}, mean", rows, geometric_mean, TWO_PIECES)
    yield _chosen(find(cases, "forward"))


def _variant(find: Find, cases: Sequence[Case], section: str) -> Lines:
    column, _ = PAIRED[section]
    for measure in EACH_PASS:
        ratios = [_speed(row, HOPPER, [column]) for row in find(cases, measure)]
        yield [f"{measure} over the {column} case, worst", *judge(ratios, min, OF_PLAIN)]


def _large(find: Find) -> Lines:
    (small, large), trials = LARGE_DIMS, FULL.trials("large")
    for measure in EACH_PASS:
        rows, bases = (find(cases, measure) for cases in zip(*trials, strict=True))
        for name in (HOPPER, PORTABLE):
            ratios = [quotient(_value(a, name), _value(b, name)) for a, b in zip(rows, bases, strict=True)]
            yield [f"{measure} on {name}, dim {large} over dim {small}, worst", *judge(ratios, min, 1)]


def _first_call(find: Find) -> Lines:
    for name in (HOPPER, PORTABLE):
        seconds = [_value(row, name) for row in find(FULL.first_calls(), "forward+backward")]
        yield [f"seconds on {name}, most", *judge(seconds, max, FIRST_CALL_SECONDS, most=True)]


def _over_peers(
    words: str, rows: Sequence[Row | None], combine: Callable[[Sequence[float]], float], least: float
) -> list[str]:
    """A cell that one peer refused counts against the other. That may be the slower, so the target is not then met."""
    verdict, *figures = judge([_speed(row, HOPPER, PEERS) for row in rows], combine, least)
    absent = {name: count for name in PEERS if (count := sum(_value(row, name) is None for row in rows if row))}
    note = "".join(f"; no {name} in {count}" for name, count in absent.items())
    return [words + note, "incomplete" if absent and verdict == "met" else verdict, *figures]


def _chosen(rows: Sequence[Row | None]) -> list[str]:
    """The targets are judged with `hopper` forced, which helps a user only where it is also the default."""
    chosen = [None if row is None or HOPPER not in row.results else float(row.default() == HOPPER) for row in rows]
    return ["share of cases where hopper is the default", *judge(chosen, lambda x: sum(x) / len(x), 1)]


def _finder(rows: Sequence[Row], section: str) -> Find:
    def row_of(facts: dict[str, object], measure: str) -> Row | None:
        return next((row for row in rows if (row.section, row.measure, row.case) == (section, measure, facts)), None)

    return lambda cases, measure: [row_of(facts_of(case), measure) for case in cases]


def _value(row: Row | None, name: str) -> float | None:
    return row.results[name].value if row is not None and name in row.results else None


def _speed(row: Row | None, name: str, others: Sequence[str]) -> float | None:
    return None if row is None else row.speed_over(name, others)
