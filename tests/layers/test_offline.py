"""The kernels of the layers, compiled for GPUs that this machine need not have."""

from pathlib import Path

import pytest

from tests.offline import run_job
from warpwave.attn.tuning import AMD_TARGETS, NVIDIA_TARGETS

pytest.importorskip("triton")


def compile_for(archs, *calls):
    """The kernels of each target. One process serves all, since it takes longer to start than they take to compile."""
    compiled = run_job(Path(__file__).with_name("offline_job.py"), " ".join(archs), calls)
    assert list(compiled) == archs
    return compiled


@pytest.fixture
def targets(request):
    """Of the unmeasured NVIDIA targets a sample, unless `--whole-matrix` is given."""
    whole = request.config.getoption("whole_matrix")
    return ["sm90", *(NVIDIA_TARGETS if whole else ("sm80", "sm120")), *AMD_TARGETS]


@pytest.mark.slow
def test_rotary_compiles_to_16_byte_stores_without_spills(targets):
    calls = {"packed": True}, {"interleaved": True}, {"dim": 192, "pairs": 48}
    for arch, kernels in compile_for(targets, *calls).items():
        assert [kernel["name"] for kernel in kernels] == ["rotary_positions", "rotary", "rotary", "rotary"], arch
        assert not any(kernel["spilled_bytes"] for kernel in kernels), arch
        assert all(store.endswith(("128", "x4")) for kernel in kernels[1:] for store in kernel["stores"]), arch
        assert all(kernel["stores"] for kernel in kernels), arch


@pytest.mark.slow
@pytest.mark.parametrize(("packed", "count"), [(False, 1), (True, 2)])
def test_one_set_of_kernels_serves_every_length_and_batch_size_both_ways(packed, count):
    shapes = [{"batch": length % 17 + 1, "length": length} for length in (*range(1, 201), 256, 4096, 4097)]
    assert len(compile_for(["sm90"], *({"packed": packed, **shape} for shape in shapes))["sm90"]) == count


@pytest.mark.slow
def test_a_norm_compiles_once_for_each_width_and_an_activation_once(targets):
    calls = ({"width": width, "rows": rows} for width in (4096, 16384) for rows in (1, 2, 16, 999))
    for arch, kernels in compile_for(targets, *calls).items():
        assert [kernel["name"] for kernel in kernels] == ["rms_norm", "swiglu", "rms_norm"], arch
        assert not any(kernel["spilled_bytes"] for kernel in kernels), arch
        assert all(x["stores"] and all(store.endswith(("128", "x4")) for store in x["stores"]) for x in kernels), arch


@pytest.mark.slow
def test_training_compiles_once_for_any_rows_to_16_byte_stores_without_spills(targets):
    calls = (
        {"train": "norm", "width": 4096, "dtype": "bfloat16"},
        {"train": "norm", "width": 4096, "dtype": "float16", "trained": True, "offset": 1.0},
        {"train": "activation", "width": 14336, "dtype": "bfloat16"},
        {"train": "activation", "width": 14336, "dtype": "float16", "gelu": True, "joined": True},
        {"train": "loss", "width": 128256, "dtype": "bfloat16"},
        {"train": "loss", "width": 128256, "dtype": "float16", "cap": 30.0},
        {"train": "loss", "width": 128256, "dtype": "float16", "gradient": False},
    )
    compiled = compile_for(targets, *({**call, "rows": rows} for call in calls for rows in (1, 16, 35)))
    names = ["rms_norm", "rms_norm_backward"] * 2 + ["swiglu", "swiglu_backward"] * 2 + ["cross_entropy"] * 3
    for arch, kernels in compiled.items():
        assert [kernel["name"] for kernel in kernels] == names, arch
        assert not any(kernel["spilled_bytes"] for kernel in kernels), (arch, kernels)
        for kernel in kernels[:-1]:
            narrow = [store for store in kernel["stores"] if not store.endswith(("128", "x4"))]
            loss = kernel["name"] == "cross_entropy"  # which stores one number for a row
            assert len(kernel["stores"]) > len(narrow) == loss, (arch, kernel)
