"""Run through compiled.py, in a process with no interpreter: compile layers for a target, and print what was found."""

import json
import sys
from collections import Counter

import torch

from tests.attn.rdna2_job import ARITHMETIC
from warpwave.bench.compiled import budgets
from warpwave.bench.compiled.calls import Layer
from warpwave.bench.compiled.passes import compiling, served
from warpwave.bench.compiled.products import compile_layer


def describe(kernel, target):
    report, tiles = kernel.report, kernel.tiles
    facts = {name: getattr(report, name) for name in ("name", "matrix", "registers", "shared_bytes", "warps", "loop")}
    return facts | {"resident": tiles and tiles.resident, "cost": tiles and kernel.cost(target)}


def with_many_row_counts(arch, layer, most):
    """The distinct kernels, forward and backward."""
    built = layer.build()
    with compiling(arch, layer.large) as compiler:
        for rows in (*range(1, most), 512):
            out = built(torch.zeros(rows, layer.inputs, dtype=getattr(torch, layer.dtype), requires_grad=True))
            if rows % 64 < 2:
                out.backward(torch.zeros_like(out))
    return {id(kernel): kernel for kernel in compiler.kernels}.values()


def examine(arch, layer):
    target, kernels = served(arch), compile_layer(arch, layer)
    every = with_many_row_counts(arch, layer, 300 if layer.inputs <= 1024 else 20)
    sources = [x.asm["ttir"] for x in every] if target.vendor == "amd" else []
    return {
        "layer": str(layer),
        "faults": list(budgets.broken_by_layer(target, layer, kernels)),
        "kernels": [describe(kernel, target) for kernel in kernels],
        "compiled_anew": list((Counter(x.name for x in every) - Counter(x.report.name for x in kernels)).elements()),
        "bfloat16_arithmetic": [found for text in sources for found in ARITHMETIC.findall(text)],
    }


if __name__ == "__main__":
    print(json.dumps([examine(sys.argv[1], Layer(**fields)) for fields in json.loads(sys.argv[2])]))
