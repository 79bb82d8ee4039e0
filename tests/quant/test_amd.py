"""The 4-bit kernels, compiled for every AMD target. A sample, unless `--whole-matrix` is given."""

import math
import re

import pytest

from tests.quant.compiled import BUSY, FORMS, HALVES, examined, layer, products
from warpwave.attn.tuning import AMD_TARGETS, amd_family
from warpwave.quant import amd
from warpwave.runtime import versions
from warpwave.runtime.target import Target

pytest.importorskip("triton")

LARGE = {"large": [layer("float16", large=True), layer("bfloat16", group_size=32, options=BUSY, large=True)]}
SAMPLE = {  # Each has the layer that comes closest to a limit there, or else one that no other has.
    "gfx1030": layer("bfloat16", group_size=32, options=BUSY),
    "gfx1100": layer("bfloat16", group_size=32, options=BUSY),
    "gfx1151": layer("bfloat16", 3, options=BUSY),
    "gfx1201": layer("bfloat16", options=("uneven",)),
    "gfx90a": layer("float16", group_size=16, options=BUSY),
    "gfx942": layer("float16", group_size=48, options=BUSY),
    "gfx950": layer("float32", inputs=2**14, options=BUSY),
}
MOST_FOR_A_WEIGHT = {"gfx10": 5.5, "gfx11": 5, "gfx12": 5, "gfx9": 5.7}
"""Instructions, with one row."""


def pytest_generate_tests(metafunc):
    whole = metafunc.config.getoption("whole_matrix")
    if "layers" in metafunc.fixturenames:
        forms = {name: layers for name, layers in (FORMS | LARGE).items() if name != "plain"}
        every = {f"{arch} {name}": (arch, layers) for arch in AMD_TARGETS for name, layers in forms.items()}
        cases = every if whole else {arch: (arch, [one]) for arch, one in SAMPLE.items()}
        metafunc.parametrize(("arch", "layers"), cases.values(), ids=list(cases))
    if "dtype" in metafunc.fixturenames:
        every = [(arch, dtype) for arch in AMD_TARGETS for dtype in HALVES]
        metafunc.parametrize(("arch", "dtype"), every if whole else [every[n] for n in (0, 3, 6, 11)])


@pytest.mark.slow
def test_every_budget_is_kept(arch, layers):
    examined(arch, layers)


def programs_that_fit(target, kernel):
    """In one unit of the family's smallest part."""
    cdna = target.wave_size == 64
    waves = 4 * min((512 if cdna else 1024) // (8 * math.ceil(kernel["registers"] / 8)), 8 if cdna else 16)
    return min(waves // kernel["warps"], target.shared_bytes * (1 if cdna else 2) // kernel["shared_bytes"])


@pytest.mark.slow
def test_the_tiles_have_what_they_were_chosen_for(arch, dtype):
    (found,) = examined(arch, [layer(dtype)])
    kernels = products(found)
    assert len(kernels) == len(amd.table(arch, dtype))
    assert bool(kernels[-1]["matrix"]) == (arch != "gfx1030")
    for kernel in kernels:
        assert any(re.fullmatch(r"(global|buffer)_load_(dwordx4|b128)", code) for code in kernel["loop"])
        assert not any(
            re.search(r"(global|buffer)_load_(d16|[us]short|[us]byte|[ui](8|16))", x) for x in kernel["loop"]
        )
    if versions.installed() == (3, 6):
        assert kernels[0]["cost"] <= MOST_FOR_A_WEIGHT[arch[:-2]]
        assert all(x["resident"] <= programs_that_fit(Target("amd", arch, arch), x) for x in kernels)


@pytest.mark.parametrize("arch", ["gfx1032", "gfx1102", "gfx1150", "gfx1200"])
def test_a_sibling_takes_its_familys_tiles(arch):
    assert amd.table(arch, "float16") is amd.table(amd_family(arch), "float16")
