"""The kernels that real calls would launch, compiled for GPUs that this machine need not have.

The budgets are in test_hopper_offline.py, test_nvidia.py and test_amd.py.
"""

from pathlib import Path

import pytest

from tests.offline import run_job, run_python

pytest.importorskip("triton")


def compile_for(arch, *calls):
    kernels = run_job(Path(__file__).with_name("offline_job.py"), arch, calls)
    assert all(kernel["fits"] for kernel in kernels), kernels
    return kernels


def named(kernels, *names):
    found = [kernel for kernel in kernels if kernel["name"] in names]
    assert {kernel["name"] for kernel in found} == set(names)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "product"), [("sm86", "HMMA"), ("sm90", "HGMMA")])
def test_portable_compiles_with_matrix_instructions_and_no_atomics(arch, product):
    forms = [("bfloat16", "packed"), ("float16", "everything")]
    calls = [{"backend": "portable", "dim": d, "dtype": t, "form": f} for d in (64, 128, 256) for t, f in forms]
    for kernel in named(compile_for(arch, *calls), "portable_forward", "portable_dq", "portable_dkdv"):
        assert kernel["opcodes"] == [product]


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm86", "sm90"])
def test_head_dim_512_fits_shared_memory_and_has_matrix_instructions(arch):
    kernels = compile_for(arch, {"backend": "portable", "dim": 512})
    for kernel in named(kernels, "portable_forward", "portable_dq", "portable_dkdv"):
        assert kernel["opcodes"] in (["HMMA"], ["HGMMA"])


@pytest.mark.slow
def test_a_bias_leaves_the_softmax_in_the_layout_of_the_product():
    (forward,) = named(compile_for("sm90", {"backend": "portable", "dim": 128, "form": "bias"}), "portable_forward")
    assert forward["shuffles"] < 50  # In the layout of a load, every row's maximum and sum cross a whole warp.


@pytest.mark.slow
def test_float32_fits_shared_memory():
    dims = (64, 128, 256, 512)
    kernels = compile_for("sm86", *({"backend": "portable", "dim": dim, "dtype": "float32"} for dim in dims))
    assert len(named(kernels, "portable_forward")) == len(dims)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "backend"),
    [("gfx1030", "portable"), ("sm86", "portable"), ("sm90", "hopper")],
)
def test_every_variant_at_once_fits_shared_memory_and_only_dq_has_atomics(arch, backend):
    kernels = compile_for(arch, {"backend": backend, "dim": 64, "form": "every variant"})
    last = "portable_dkdv" if backend == "portable" else "hopper_backward"
    for kernel in named(kernels, f"{backend}_forward", "portable_dq", last):
        atomics = [op for op in kernel["opcodes"] if op.endswith("_atomic") or op in ("ATOM", "RED")]
        if kernel["name"].startswith("portable"):  # Hopper's claim their tiles from a counter.
            assert bool(atomics) == (kernel["name"] == "portable_dq")


@pytest.mark.slow
def test_fresh_functions_with_new_numbers_and_lengths_compile_nothing():
    shapes = [{"batch": length % 5 + 1, "length": length} for length in (1, 2, 16, 17, 64, 200, 4096)]
    calls = [{"backend": "portable", "dim": 32, "form": "fresh functions", **shape} for shape in shapes]
    assert len(compile_for("gfx1100", *calls)) == len(compile_for("gfx1100", calls[-1]))


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "backend", "count"), [("sm90", "hopper", 4), ("gfx1100", "portable", 3)])
def test_one_set_of_kernels_serves_every_length_and_batch_size(arch, backend, count):
    shapes = [{"batch": length % 17 + 1, "length": length} for length in (*range(1, 201), 256, 4096, 4097)]
    assert len(compile_for(arch, *({"backend": backend, "dim": 64, **shape} for shape in shapes))) == count


@pytest.mark.slow
def test_a_table_indexed_by_the_score_does_not_abort_the_pipeliner():
    assert named(compile_for("sm90", {"backend": "portable", "dim": 64, "form": "table by score"}), "portable_dkdv")


@pytest.mark.slow
def test_an_lse_of_2_gib_gets_wide_addresses_even_if_the_first_call_wants_none():
    code = """
import torch, warpwave as ww
from warpwave.runtime import offline
with offline.compiling_for("gfx942") as compiler:
    for batch in (2, 2**13):
        x = torch.empty(1, 1, 1, 1).half().expand(batch, 2**12, 16, 1)
        ww.attention(x, x[:, :1].clone(), x[:, :1].clone())
        print("pointer_range" in compiler.kernels[-1].asm["ttir"].partition("%lse:")[2].partition("loc(")[0])
"""
    done = run_python("-c", code)
    assert done.stdout.split() == ["True", "False"], done.stderr
