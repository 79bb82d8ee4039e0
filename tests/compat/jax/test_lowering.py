"""What JAX would launch on each GPU. The plugin for NVIDIA describes the AMD launches too."""

from pathlib import Path

import pytest
from jaxlib import gpu_triton

from tests.offline import run_job, run_python
from warpwave.compat.jax import _target

JOB = str(Path(__file__).with_name("lowering_job.py"))


def test_importing_and_calling_it_does_not_import_torch():
    call = "import jax, sys, warpwave.compat.jax as w; w.dot_product_attention(*[jax.numpy.ones((4, 2, 8))] * 3)"
    done = run_python("-c", call + "; print('torch' in sys.modules)")
    assert done.stdout == "False\n", done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(gpu_triton, "TritonKernel"), reason="needs a GPU plugin of JAX's")
@pytest.mark.parametrize("arch", ["sm90", "gfx1100", "gfx942"])
def test_a_step_is_our_kernels_and_nothing_else(arch):
    found = run_job(JOB, arch, [{"dim": 128}, {"dim": 64, "varied": True}])
    names = {launch["name"] for launch in found["launches"]}
    backend = "hopper" if arch == "sm90" and _target.launches_hopper() else "portable"
    assert {f"{backend}_forward", "portable_dq", "list_tiles", "list_blocks"} <= names
    assert all(launch["takes"] == launch["given"] for launch in found["launches"])
    plain, varied = ({name for name in each if name.startswith("@")} for each in found["operations"])
    assert plain == varied <= {"@triton_kernel_call", "@triton_kernel_call_ffi"}
    assert not {"transpose", "dot_general", "while"} & {*found["operations"][0]}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(gpu_triton, "TritonKernel"), reason="needs a GPU plugin of JAX's")
@pytest.mark.skipif(not _target.launches_hopper(), reason="this JAX cannot launch hopper's kernels")
def test_the_last_columns_of_a_head_get_a_narrow_box():
    """XLA puts the inputs first: q, k, v, k and v again, and then the output."""
    forward = run_job(JOB, "sm90", [{"dim": 40}])["launches"][0]
    assert (forward["widths"], forward["takes"]) == ([64, 64, 64, 40, 40, 64], forward["given"])


def test_types_are_spelt_as_triton_spells_them():
    from triton.runtime.jit import mangle_type

    from warpwave.attn.hopper.copies import describe
    from warpwave.attn.operands import Divisor, Strides
    from warpwave.attn.problem import Axes
    from warpwave.compat.jax._entry import Pointer, type_of

    box, _ = describe(Axes(2, 9, 2, 64), Strides(144, 16, 8), 64, 64)
    pointers = [Pointer(dtype, 64) for dtype in ("float16", "bfloat16", "float32", "int32", "bool")]
    for x in (*pointers, box.descriptor(pointers[1]), 3, 2**31, -(2**31), 0.5, True, (None, Divisor.of(3))):
        assert type_of(x) == mangle_type(x)
