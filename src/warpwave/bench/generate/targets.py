"""What generation aims for on an H100, beside what a report's rows show."""

from collections.abc import Iterator, Sequence

from warpwave.bench.results import Row
from warpwave.bench.verdicts import judge, quotient

OURS, LIMIT, INT4PACK, TRANSFORMERS = "warpwave", "limit", "int4pack", "transformers"
SCRATCH, IN_TURNS = "peak scratch", "greedy, in turns"
SHAPE, LENGTH, BATCH = "8b", 2048, 16
LARGE, BUDGET_GIB = "65b", 24
COLUMNS = {"aim": 53, "verdict": 10, "target": 6, "measured": 8, "cases": 6}


def verdicts(rows: Sequence[Row]) -> Iterator[list[str]]:
    """The cells of `COLUMNS`. There are none unless the model and the prompt are those that the targets are for."""
    case = rows[0].case if rows else {}
    if [case.get(key) for key in ("model", "random", "length")] != [SHAPE, True, LENGTH]:
        return
    values = {(row.section, row.measure, name): x.value for row in rows for name, x in row.results.items()}

    def over(section: str, measure: str, peer: str) -> float | None:
        return quotient(values.get((section, measure, OURS)), values.get((section, measure, peer)))

    one, many = (values.get(("decode", f"{count} x greedy", OURS)) for count in (1, BATCH))
    speeds = {
        "one sequence, share of the limit": (over("decode", "1 x greedy", LIMIT), 0.62),
        "one sequence, over int4pack and SDPA": (over("decode", IN_TURNS, INT4PACK), 1.25),
        f"{BATCH} sequences, over one": (quotient(many, one), 8),
        "a 2k prompt, over Transformers": (over("prompt", "speed", TRANSFORMERS), 1.1),
    }
    for words, (figure, least) in speeds.items():
        yield [words, *judge([figure], min, least)]
    stages = [row for row in rows if "budget_gib" in row.case]
    on_one = " (on one card)" if stages and len(set(stages[0].case["devices"])) == 1 else ""
    costs = {
        "GiB beyond weights and cache, most": ([values.get(("memory", SCRATCH, OURS))], 0.7),
        f"GiB in a stage of {LARGE}{on_one}, most": ([row.results[OURS].value for row in stages] or [None], BUDGET_GIB),
        "seconds to the first token, warm, most": ([values.get(("first-token", "warm, token 1", OURS))], 2),
        "seconds to the first token, cold, most": ([values.get(("first-token", "cold, token 1", OURS))], 30),
    }
    for words, (figures, most) in costs.items():
        yield [words, *judge(figures, max, most, most=True)]
