"""The 4-bit kernels, compiled for NVIDIA GPUs. A sample, unless `--whole-matrix` is given."""

import itertools

import pytest

from tests.marks import hopper_compiles
from tests.quant.compiled import BUSY, FORMS, HALVES, examined, layer, products
from warpwave.bench.compiled.calls import Layer
from warpwave.quant.plan import make_plan
from warpwave.quant.problem import Packing, Problem
from warpwave.runtime import versions
from warpwave.runtime.target import Target

pytest.importorskip("triton")

SAMPLE = {
    "sm80": [layer("float16", group_size=32, options=BUSY)],
    "sm86": [layer("bfloat16", group_size=48, options=BUSY)],
    "sm89": [layer("float16", group_size=16, options=BUSY), layer("float32", inputs=2**14, options=("uneven",))],
    "sm90": [layer("bfloat16", options=("uneven",))],
    "sm100": [layer("float16", group_size=32)],
    "sm120": [layer("bfloat16"), layer("bfloat16", group_size=64)],
}


def on_hopper(dtype, group_size, inputs, options=()):
    return Layer(dtype, 4, group_size, inputs, options, backend="hopper")


def pytest_generate_tests(metafunc):
    whole = metafunc.config.getoption("whole_matrix")
    if "arch" in metafunc.fixturenames:
        every = {f"{arch} {name}": (arch, layers) for arch in SAMPLE for name, layers in FORMS.items()}
        cases = every if whole else {arch: (arch, layers) for arch, layers in SAMPLE.items()}
        metafunc.parametrize(("arch", "layers"), cases.values(), ids=list(cases))
    elif "layers" not in metafunc.fixturenames:
        return
    elif whole:  # The vector kernel holds a row of x, so it is compiled for each power of two.
        forms = list(itertools.product(HALVES, (32, 64, 128), ((), BUSY)))
        cases = [[on_hopper(dtype, size, 2**n, options) for n in range(10, 17)] for dtype, size, options in forms]
        metafunc.parametrize("layers", cases, ids=[str(layers[-1]) for layers in cases])
    else:
        metafunc.parametrize("layers", [[on_hopper("bfloat16", 32, n, BUSY) for n in (1024, 65536)]], ids=["sample"])


@pytest.mark.slow
def test_portable_keeps_every_budget(arch, layers):
    for asked, found in zip(layers, examined(arch, layers), strict=True):
        wanted = "quant_vector" if asked.dtype == "float32" else "quant_matrix"
        assert products(found)[-1]["name"] == wanted


@pytest.mark.slow
@hopper_compiles
def test_hopper_keeps_every_budget(layers):
    found = examined("sm90", layers)
    assert {x["name"] for x in products(found[0])} == {"hopper_quant_vector", "hopper_quant_matrix"}
    vectors = [x for one in found for x in products(one) if x["name"] == "hopper_quant_vector"]
    assert all(x["shared_bytes"] > 114 * 1024 for x in vectors), "two would fit on a multiprocessor"


def test_hopper_declines_a_newer_triton_and_portable_serves():
    major, minor = versions.NEWEST_WITH_HOPPER
    last, newer = (Target("nvidia", "sm90", "H100", 132, triton=(major, n)) for n in (minor, minor + 1))
    problem = Problem(Packing(4, 4096, 4096, 128, 32), 1, "bfloat16")
    assert [make_plan(problem, target, None, None).backend for target in (last, newer)] == ["hopper", "portable"]
    with pytest.raises(NotImplementedError, match=rf"needs Triton {major}\.{minor} or older"):
        make_plan(problem, newer, "hopper", None)
