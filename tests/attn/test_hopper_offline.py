"""What the compiler makes of the hopper kernels. CI runs this on the oldest Triton and the newest."""

import itertools

import pytest

from tests.attn.test_offline import compile_for, named
from tests.marks import hopper_compiles
from warpwave.runtime import versions

pytest.importorskip("triton")
pytestmark = hopper_compiles
slow = pytest.mark.slow


def compiled(dims, **call):
    kernels = compile_for("sm90", {"backend": "hopper", "dim": dims[0], "v_dim": dims[1], **call})
    return named(kernels, "hopper_forward", "hopper_backward")


def assert_asynchronous(kernel):
    assert {"HGMMA", "UTMALDG"} <= set(kernel["opcodes"])
    # Once ptxas doubts that a branch is uniform, it copies both descriptors of every product to uniform registers.
    assert kernel["to_uniform"] < 2 * kernel["products"]
    # Short of registers, ptxas waits after every product and says so only in its log.
    assert kernel["waits"] < kernel["products"] / 3


@pytest.mark.parametrize(
    ("dim", "dtype", "form"),
    [
        (128, "bfloat16", "dense"),
        pytest.param(128, "float16", "everything", marks=slow),
        pytest.param(128, "bfloat16", "packed", marks=slow),
        pytest.param(64, "bfloat16", "dense", marks=slow),
        pytest.param(64, "float16", "everything", marks=slow),
        *(pytest.param(128, "bfloat16", x, marks=slow) for x in ("dropout", "alibi", "documents", "deterministic")),
    ],
)
@pytest.mark.skipif(versions.installed() >= versions.FIRST_SHORT_OF_REGISTERS, reason="it spills more outside the loop")
def test_each_form_keeps_its_products_asynchronous_and_spills_little(dim, dtype, form):
    for kernel in compiled((dim, dim), dtype=dtype, form=form):
        assert_asynchronous(kernel)
        may_spill = kernel["name"] == "hopper_backward" or form in ("dropout", "documents")
        assert kernel["spilled_bytes"] <= (64 if may_spill else 0)


def pytest_generate_tests(metafunc):
    if "dims" in metafunc.fixturenames:
        every = list(itertools.product((40, 64, 72, 96, 128, 160, 192, 256), repeat=2))
        sample = [(64, 64), (128, 128), (96, 72), (40, 96), (192, 128), (256, 256)]
        metafunc.parametrize("dims", every if metafunc.config.getoption("whole_matrix") else sample, ids=str)


@slow
def test_the_main_loop_spills_nothing_and_has_no_needless_product(dims):
    forward, backward = compiled(dims)
    for kernel in (forward, backward):
        assert_asynchronous(kernel)
        assert kernel["loop"]["LDL"] == kernel["loop"]["STL"] == 0
    steps, parts = [-(-x // 16) for x in dims], [{72: 2, 96: 2, 160: 3, 192: 3, 256: 2}.get(x, 1) for x in dims]
    keys = 128 if dims[0] <= 192 and dims[1] <= 128 else 64
    # The loop holds the scores' product twice: once more for a block that outgrows its rows' maximum.
    assert forward["loop"]["HGMMA"] == 2 * steps[0] + (1 if dims[1] == 96 else parts[1]) * keys // 16
    # Past 128 the loop with the exponentials makes only the scores and dv.
    assert backward["loop"]["HGMMA"] == (steps[0] + 4 * parts[1] if max(dims) > 128 else sum(steps) + 4 * sum(parts))
