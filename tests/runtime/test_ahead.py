"""A first forward that records gradients compiles both passes side by side. Triton's real launcher meets a stub."""

from pathlib import Path

import pytest
import torch

from tests.marks import hopper_compiles
from tests.offline import run_job
from tests.runtime import stubs

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

HOPPER = ["hopper_backward", "hopper_begin_backward", "hopper_finish_backward", "hopper_forward"]
WIDE_HOPPER = ["hopper_backward", "hopper_forward", "portable_dq"]
PORTABLE = ["portable_dkdv", "portable_dq", "portable_forward"]


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("the real driver is loaded")
    library = tmp_path_factory.mktemp("cuda") / "libcuda.so.1"
    return stubs.build("cuda_stub.c", library, f"-Wl,-soname,{library.name}").parent


@pytest.fixture
def job(stub, monkeypatch):
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(stub))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stub), prepend=":")
    monkeypatch.delenv("WARPWAVE_BACKEND", raising=False)
    return lambda name, **arguments: run_job(Path(__file__).with_name("ahead_job.py"), name, arguments)


def step(launches, ahead=(), late=()):
    return {"ahead": sorted(ahead), "late": sorted(late), "launches": launches}


@pytest.mark.parametrize(
    ("call", "kernels", "forward", "backward"),
    [
        pytest.param({"backend": "hopper", "dim": 64}, HOPPER, 1, 3, marks=hopper_compiles),
        pytest.param({"backend": "hopper", "dim": 256}, WIDE_HOPPER, 1, 2, marks=hopper_compiles),
        ({"backend": "portable", "dim": 16}, PORTABLE, 1, 2),
        ({"backend": "portable", "dim": 16, "packed": True}, PORTABLE + ["list_blocks"] * 2 + ["list_tiles"] * 3, 3, 6),
    ],
)
def test_the_first_forward_compiles_all_that_both_passes_launch(job, call, kernels, forward, backward):
    found = job("attention", **call)
    assert found["steps"] == [step(forward, ahead=kernels), step(backward), step(forward + backward)]
    assert found["rehearsals"] == 1


@hopper_compiles
def test_every_launcher_gives_the_driver_the_narrow_boxes(job):
    """With any other, the kernel would wait for the wrong number of bytes."""
    assert job("boxes") == [[8, 40, 64]] * 2


def test_a_forward_that_records_no_gradient_compiles_itself_alone(job):
    assert job("inference") == step(1, late=["portable_forward"])


def test_front_ends_run_one_at_a_time(job):
    assert job("front_ends") == [1, 1, 1]


def test_a_kernel_that_does_not_compile_raises_only_when_it_is_launched(job):
    found = job("with_a_fault")
    assert found["steps"] == [step(0, ahead=["fill"] * 2), step(2)]
    assert "the value must be positive" in found["error"]
    assert found["as_it_was"]


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_compile_that_fails_or_is_interrupted_leaves_the_kernel_usable(job, interrupted):
    found = job("with_a_passing_fault", interrupted=interrupted)
    assert found == {"raised": interrupted, "then": step(1, late=["fill"])}


def test_an_interrupt_waits_for_no_compile_that_has_not_begun(job):
    found = job("interrupted_with_a_backlog")
    assert found["compiled"] <= found["threads"]


def test_compiling_ahead_hides_no_warning_from_other_threads(job):
    assert job("filters_while_compiling") == [True]
