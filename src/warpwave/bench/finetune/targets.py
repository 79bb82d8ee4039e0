"""What fine-tuning aims for on an H100, beside what a report's rows show."""

from collections.abc import Iterator, Sequence

from warpwave.bench.results import Row
from warpwave.bench.verdicts import judge, quotient

OURS, SDPA, LIGER = "warpwave", "sdpa", "liger"
IN_TURNS, ABOVE, RESERVED = "speed, in turns", "above weights", "peak reserved"
BF16, FOUR_BIT = "bf16", "4-bit"
LAYERS, TOKENS = 32, 8192
CAPS_GIB = {FOUR_BIT: 15, BF16: 19}
QUOTED_SPEED, QUOTED_GIB = 6590, 14  # Transformers, PEFT and SDPA on an H100, when the targets were set.
FASTER, SMALLER = 1.35, 1 / 3
COLUMNS = {"aim": 47, "verdict": 10, "target": 6, "measured": 8, "cases": 6}


def verdicts(rows: Sequence[Row]) -> Iterator[list[str]]:
    """The cells of `COLUMNS`. Ratios within the run are always judged, and fixed figures only at the full size."""
    full = bool(rows) and rows[0].case["full_size"]

    def best(measure: str, name: str) -> float | None:
        """Only memory has several forms of a peer in one row, and there the least is the best."""
        results = next((row.results for row in rows if (row.section, row.measure) == ("peers", measure)), {})
        values = [x.value for form, x in results.items() if form.partition("+")[0] == name and x.value is not None]
        return min(values, default=None)

    speed, size = best(IN_TURNS, OURS), best(ABOVE, OURS)
    if full:
        yield from (_capped(rows, base, cap) for base, cap in CAPS_GIB.items())
        yield [f"speed, over {QUOTED_SPEED:,} tokens/s", *judge([quotient(speed, QUOTED_SPEED)], min, FASTER)]
        words = f"memory above the weights, over {QUOTED_GIB} GiB, most"
        yield [words, *judge([quotient(size, QUOTED_GIB)], max, SMALLER, most=True)]
    for peer, name, least, most in ((SDPA, "SDPA", FASTER, SMALLER), (LIGER, "Liger", 1, 1)):
        yield [f"speed, over {name}'s", *judge([quotient(speed, best(IN_TURNS, peer))], min, least)]
        words = f"memory above the weights, over {name}'s, most"
        yield [words, *judge([quotient(size, best(ABOVE, peer))], max, most, most=True)]


def _capped(rows: Sequence[Row], base: str, cap: int) -> list[str]:
    """Judged without offloading."""
    found = [row for row in rows if row.measure == RESERVED and row.case["base"] == base and not row.case["offload"]]
    verdict, *rest = judge([row.results[OURS].value for row in found] or [None], max, cap, most=True)
    overflowed = any(row.case["overflowed"] for row in found)
    return [f"GiB reserved on a {base} base, most", "missed" if overflowed else verdict, *rest]
