"""The layers that are compiled for every target, and the checks that hold on all of them."""

import dataclasses
from pathlib import Path

import pytest

from tests.offline import run_job
from warpwave.bench.compiled.calls import Layer
from warpwave.runtime import versions
from warpwave.runtime.target import Target

HALVES = ("float16", "bfloat16")
BUSY = ("act-order", "bias")


def layer(dtype, bits=4, group_size=128, inputs=1024, options=(), large=False):
    return Layer(dtype, bits, group_size, inputs, options, large, "portable")


FORMS = {
    "plain": [layer(dtype) for dtype in HALVES],
    "act-order": [layer(dtype, options=BUSY) for dtype in HALVES],
    **{f"groups of {n}": [layer(dtype, group_size=n, options=BUSY) for dtype in HALVES] for n in (16, 32, 48, 64)},
    "small groups alone": [layer("bfloat16", group_size=n) for n in (32, 64, 96)],
    "one group": [layer(dtype, group_size=-1) for dtype in HALVES],
    "uneven": [layer(dtype, options=("uneven",)) for dtype in HALVES],
    "odd inputs": [layer("float16", inputs=1001), layer("bfloat16", group_size=32, inputs=1001, options=BUSY)],
    "float32": [layer("float32", 4, size, 2**14, x) for size, x in ((128, BUSY), (16, ()), (128, ("uneven",)))],
    "other bits": [layer("float16", 2, 16), layer("bfloat16", 3, options=BUSY), layer("bfloat16", 8, 32)],
}


def examined(arch, layers):
    """What offline_job.py finds for each layer, once it is seen to keep its budgets and to compile once a class."""
    target = Target("amd" if arch.startswith("gfx") else "nvidia", arch, arch, triton=versions.installed())
    if reason := target.without_triton():
        pytest.skip(reason)
    found = run_job(Path(__file__).with_name("offline_job.py"), arch, [dataclasses.asdict(x) for x in layers])
    faults = [f"{x['layer']}: {fault}" for x in found for fault in x["faults"]]
    assert not faults, "\n".join(faults)
    for asked, x in zip(layers, found, strict=True):
        names = {kernel["name"] for kernel in x["kernels"]}
        assert names >= {"quant_add", "quant_unpack"}, (x["layer"], names)
        assert ("quant_reorder" in names) == ("act-order" in asked.options), x["layer"]
        assert not x["compiled_anew"], (x["layer"], x["compiled_anew"])
        assert not x["bfloat16_arithmetic"], x["layer"]  # It aborts the compiler on RDNA2, and is slow on other AMD.
    return found


def products(found):
    """The kernels that multiply."""
    return [kernel for kernel in found["kernels"] if kernel["resident"]]
