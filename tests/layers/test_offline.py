"""The kernels of the layers, compiled for GPUs that this machine need not have."""

from pathlib import Path

import pytest

from tests.offline import run_job
from warpwave.attn.tuning import AMD_TARGETS

pytest.importorskip("triton")


def compile_for(arch, *calls):
    return run_job(Path(__file__).with_name("offline_job.py"), arch, calls)


@pytest.mark.parametrize(
    "arch", ["sm90", *(pytest.param(arch, marks=pytest.mark.slow) for arch in ("gfx1030", "gfx1100", "gfx942"))]
)
def test_it_compiles_to_16_byte_stores_without_spills(arch):
    kernels = compile_for(arch, {"packed": True}, {"interleaved": True}, {"dim": 192, "pairs": 48})
    assert [kernel["name"] for kernel in kernels] == ["rotary_positions", "rotary", "rotary", "rotary"]
    assert not any(kernel["spilled_bytes"] for kernel in kernels)
    assert all(store.endswith(("128", "x4")) for kernel in kernels[1:] for store in kernel["stores"]), kernels
    assert all(kernel["stores"] for kernel in kernels)


@pytest.mark.slow
@pytest.mark.parametrize(("packed", "count"), [(False, 1), (True, 2)])
def test_one_set_of_kernels_serves_every_length_and_batch_size_both_ways(packed, count):
    shapes = [{"batch": length % 17 + 1, "length": length} for length in (*range(1, 201), 256, 4096, 4097)]
    assert len(compile_for("sm90", *({"packed": packed, **shape} for shape in shapes))) == count


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm80", "sm90", *AMD_TARGETS])
def test_a_norm_compiles_once_for_each_width_and_an_activation_once(arch):
    kernels = compile_for(
        arch, *({"width": width, "rows": rows} for width in (4096, 16384) for rows in (1, 2, 16, 999))
    )
    assert [kernel["name"] for kernel in kernels] == ["rms_norm", "swiglu", "rms_norm"]
    assert not any(kernel["spilled_bytes"] for kernel in kernels)
    assert all(kernel["stores"] and all(x.endswith(("128", "x4")) for x in kernel["stores"]) for kernel in kernels)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm90", *AMD_TARGETS])
def test_training_compiles_once_for_any_rows_to_16_byte_stores_without_spills(arch):
    calls = (
        {"train": "norm", "width": 4096, "dtype": "bfloat16"},
        {"train": "norm", "width": 4096, "dtype": "float16", "trained": True, "offset": 1.0},
        {"train": "activation", "width": 14336, "dtype": "bfloat16"},
        {"train": "activation", "width": 14336, "dtype": "float16", "gelu": True, "joined": True},
        {"train": "loss", "width": 128256, "dtype": "bfloat16"},
        {"train": "loss", "width": 128256, "dtype": "float16", "cap": 30.0},
        {"train": "loss", "width": 128256, "dtype": "float16", "gradient": False},
    )
    kernels = compile_for(arch, *({**call, "rows": rows} for call in calls for rows in (1, 16, 35)))
    names = ["rms_norm", "rms_norm_backward"] * 2 + ["swiglu", "swiglu_backward"] * 2 + ["cross_entropy"] * 3
    assert [kernel["name"] for kernel in kernels] == names
    assert not any(kernel["spilled_bytes"] for kernel in kernels), kernels
    for kernel in kernels[:-1]:
        narrow = [store for store in kernel["stores"] if not store.endswith(("128", "x4"))]
        assert len(kernel["stores"]) > len(narrow) == (kernel["name"] == "cross_entropy"), kernel  # A row's loss.
