"""What plans promise, on targets that need not be present."""

import random

import pytest

from warpwave.quant.plan import MOST_SPLITS, make_plan
from warpwave.quant.problem import DTYPES, Packing, Problem, cdiv
from warpwave.quant.shared.operands import describe
from warpwave.runtime import versions
from warpwave.runtime.target import Target

ARCHES = ("sm80", "sm89", "sm90", "sm100", "gfx1030", "gfx1100", "gfx1151", "gfx1201", "gfx90a", "gfx942", "gfx950")
PLACES = [("sm90", "hopper", dtype) for dtype in DTYPES[:2]] + [(a, "portable", d) for a in ARCHES for d in DTYPES]


def planned(arch, backend, dtype, rows, inputs=4096, outputs=4096):
    target = Target("nvidia" if arch.startswith("sm") else "amd", arch, arch, units=96, triton=versions.OLDEST)
    problem = Problem(Packing(4, inputs, outputs, 128, cdiv(inputs, 128)), rows, dtype)
    plan = make_plan(problem, target, backend, None)
    return plan, *describe(problem, plan, inputs)


@pytest.mark.parametrize("place", PLACES, ids="-".join)
def test_200_rows_meet_every_kernel(place):
    def kernels(counts):
        return {(plan.tiles, spec) for plan, spec, _ in (planned(*place, rows) for rows in counts)}

    first = kernels(range(1, 201))
    assert len(first) <= 7
    assert kernels([*range(201, 401), 2048, 5000, 10**6]) <= first


@pytest.mark.parametrize("place", PLACES, ids="-".join)
def test_act_order_adds_two_kernels_at_most(place):
    passes, specs = pytest.importorskip("warpwave.quant.shared.passes"), set()
    for rows in (*range(1, 201), 2048):
        problem = Problem(Packing(4, 4096, 4096, 128, 32), rows, place[2])
        specs.add(passes.reorder(problem, planned(*place, rows)[0], 4096).spec)
    assert len(specs) <= 2


@pytest.mark.parametrize("place", PLACES, ids="-".join)
def test_splits_cover_the_inputs_and_their_sums_stay_small(place):
    pick = random.Random(0)
    for _ in range(100):
        rows, inputs, outputs = (int(2 ** pick.uniform(0, most)) for most in (9, 12, 12))
        plan, _, sizes = planned(*place, rows, inputs * 8, outputs * 8)
        assert 1 <= plan.splits <= MOST_SPLITS
        assert (plan.splits - 1) * sizes.share < sizes.blocks <= plan.splits * sizes.share
        assert plan.splits == 1 or 4 * plan.splits * rows <= 2 * inputs * 8


@pytest.mark.parametrize(("inputs", "kernel"), [(32768, "vector"), (32776, "matrix")])
def test_hopper_keeps_one_row_in_shared_memory_only_where_it_fits(inputs, kernel):
    assert planned("sm90", "hopper", "bfloat16", 1, inputs)[0].tiles.kernel == kernel


@pytest.mark.parametrize(("rows", "tile"), [(384, 128), (4096, 256)])
def test_hopper_prefill_takes_the_tile_that_wastes_less(rows, tile):
    assert planned("sm90", "hopper", "bfloat16", rows)[0].tiles.rows == tile
