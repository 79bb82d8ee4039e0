"""What the times of a report come to, and what 4-bit products aim for on an H100."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from warpwave.bench.matmul.cases import MODELS, Shape, shapes_of
from warpwave.bench.matmul.runners import ACT_ORDER, DENSE, OURS
from warpwave.bench.results import FASTEST, Row
from warpwave.bench.verdicts import judge, quotient

LARGE_BYTES = 50_000_000
FOUR_BIT = "fastest 4-bit"
LEAST_SPEEDS = {1: {FOUR_BIT: 1.25}, 16: {FOUR_BIT: 1.1, DENSE: 2.5}, 64: {DENSE: 1.5}, 2048: {DENSE: 0.85}}
LEAST_OF_COPY = 0.85
LEAST_WITH_ACT_ORDER = 1 / 1.05

COLUMNS = {"aim": 57, "verdict": 10, "target": 6, "measured": 8, "cases": 6}
RATE_COLUMNS = {"case": 12, "backend": 9, "rows": 4, "GB/s": 5, "of copy": 7, "TFLOP/s": 7}
RATE_COLUMNS |= {"x 4-bit": 7, "x bf16": 6, "act-order": 9}


def rates(rows: Sequence[Row]) -> Iterator[list[str]]:
    """The cells of `RATE_COLUMNS` for the default backend. The last is its speed with act-order over that without."""
    copy = _copy_rate(rows)
    for row in sorted((row for row in rows if row.section == "speed"), key=lambda row: row.case["rows"]):
        case, us = row.case, row.results[OURS].value
        if us is not None:
            ratios = (_over(FOUR_BIT, row), _over(DENSE, row), _act_order(row))
            yield [
                f"{case['model']} {case['projection']}",
                case["backend"],
                str(case["rows"]),
                f"{case['bytes'] / us / 1e3:.0f}",
                _cell(_of_copy(copy, row), ".0%"),
                f"{2 * case['rows'] * case['inputs'] * case['outputs'] / us / 1e6:.1f}",
                *(_cell(ratio, ".2f") for ratio in ratios),
            ]


def verdicts(rows: Sequence[Row]) -> Iterator[list[str]]:
    """The cells of `COLUMNS`, for each target that has rows. One is met only on the shapes of every model."""
    shapes = list(shapes_of(MODELS))
    for count, least in LEAST_SPEEDS.items():
        timed = [row for row in rows if row.section == "speed" and row.case["rows"] == count]
        if not timed:
            continue
        for peer, bound in least.items():
            yield _mean(timed, f"over {_rivals(peer, timed)}", shapes, partial(_over, peer), bound)
        if count == 1:
            large, words = [shape for shape in shapes if shape.bytes > LARGE_BYTES], f"over {LARGE_BYTES / 1e6:g} MB"
            yield _mean(timed, f"share of a copy, {words}", large, partial(_of_copy, _copy_rate(rows)), LEAST_OF_COPY)
        yield _mean(timed, "with act-order over without", shapes, _act_order, LEAST_WITH_ACT_ORDER)
    yield from _memory([row for row in rows if row.section == "memory"], shapes)


def _memory(rows: Sequence[Row], shapes: Sequence[Shape]) -> Iterator[list[str]]:
    """An act-order layer holds its order too, so it is judged on scratch alone."""
    for measure in dict.fromkeys(row.measure for row in rows):
        some = [row for row in rows if row.measure == measure]
        if measure == "held":
            aims = {OURS: "held over codes and 4 bytes a group"}
        else:
            aims = {name: f"{measure} scratch over a 16-bit layer, {name}" for name in some[0].results}
        for name, words in aims.items():
            values = {row.label: row.results[name].value for row in some}
            yield [f"{words}, most", *judge([values.get(shape.label) for shape in shapes], max, 1, most=True)]


def _mean(
    rows: Sequence[Row], words: str, shapes: Sequence[Shape], ratio: Callable[[Row], float | None], least: float
) -> list[str]:
    ratios = {row.label: ratio(row) for row in rows}
    every = [ratios.get(shape.label) for shape in shapes]
    return [f"{rows[0].measure}, {words}", *judge(every, statistics.geometric_mean, least)]


def _rivals(peer: str, rows: Sequence[Row]) -> str:
    names = dict.fromkeys(name for row in rows for name in _peer_times(peer, row))
    return f"the {FOUR_BIT} peer ({', '.join(names) or 'none'})" if peer == FOUR_BIT else peer


def _peer_times(peer: str, row: Row) -> dict[str, float]:
    return {name: us for name, us in row.values(ours=False).items() if (name == DENSE) == (peer == DENSE)}


def _over(peer: str, row: Row) -> float | None:
    return quotient(min(_peer_times(peer, row).values(), default=None), row.results[OURS].value)


def _act_order(row: Row) -> float | None:
    return quotient(row.results[OURS].value, row.results[ACT_ORDER].value)


def _of_copy(copy: float | None, row: Row) -> float | None:
    return quotient(quotient(row.case["bytes"] / 1e3, row.results[OURS].value), copy)


def _copy_rate(rows: Sequence[Row]) -> float | None:
    return next((row.results[FASTEST].value for row in rows if row.section == "copy"), None)


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
