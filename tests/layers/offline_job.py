"""Run by test_offline.py, in a process with no interpreter: compile layers for targets and print the reports."""

import json
import re
import sys

import torch

from warpwave.layers.cross_entropy.execute import score
from warpwave.layers.cross_entropy.problem import Squash
from warpwave.layers.rms_norm import ops as norm_ops
from warpwave.layers.rms_norm.execute import rms_norm
from warpwave.layers.rotary import ops
from warpwave.layers.rotary.problem import NO_EXTENTS, Setting
from warpwave.layers.swiglu import ops as swiglu_ops
from warpwave.layers.swiglu.execute import swiglu
from warpwave.runtime import offline


def call(width=None, train=None, **options):
    if train is not None:
        return TRAINING[train](width, **options)
    return rotate(**options) if width is None else rowwise(width, **options)


def rowwise(width, rows=3):
    x = torch.empty(rows, width, dtype=torch.bfloat16)
    rms_norm(x, x, x[0], 1e-5, "portable")
    swiglu(x, "portable")


def norm(width, rows, dtype, trained=False, offset=0.0):
    x = torch.empty(rows, width, dtype=getattr(torch, dtype), requires_grad=True)
    weight = x.new_empty(width).requires_grad_(trained)
    norm_ops.rms_norm(x, weight, 1e-5, offset, backend="portable").backward(x)


def activation(width, rows, dtype, gelu=False, joined=False):
    gate = torch.empty(rows, width * (1 + joined), dtype=getattr(torch, dtype), requires_grad=True)
    out = swiglu_ops.swiglu(gate, None if joined else gate, gelu, "portable")
    out.backward(out)


def loss(width, rows, dtype, cap=None, gradient=True):
    logits, labels = torch.empty(rows, width, dtype=getattr(torch, dtype)), torch.zeros(rows, dtype=torch.int64)
    score(logits, labels, -100, Squash(1.0, cap), torch.ones(()) if gradient else None, "portable")


TRAINING = {"norm": norm, "activation": activation, "loss": loss}


def rotate(dim=128, pairs=64, interleaved=False, packed=False, batch=2, length=300):
    q, k = (torch.empty(batch, length, heads, dim, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 1))
    table, extents = torch.empty(length, pairs), NO_EXTENTS
    if packed:
        q, k, extents = q.flatten(0, 1), k.flatten(0, 1), (torch.arange(batch + 1) * length, None, None) * 2
    results = ops.rotate(
        q, k, table, table, extents, Setting("thd" if packed else "bshd", interleaved, backend="portable")
    )
    torch.autograd.backward(results, [torch.empty_like(x) for x in results])


def describe(report):
    return {
        "name": report.name,
        "spilled_bytes": report.spilled_bytes,
        "stores": sorted(set(re.findall(r"\b(?:STG|(?:global|buffer)_store)[\w.]*", report.assembly))),
    }


def kernels_for(arch, calls):
    with offline.compiling_for(arch) as compiler:
        for arguments in calls:
            call(**arguments)
    # Not an earlier target's, from a cache.
    assert all(arch in report.assembly.lower().replace("sm_", "sm") for report in compiler.reports())
    return [describe(report) for report in compiler.reports()]


if __name__ == "__main__":
    print(json.dumps({arch: kernels_for(arch, json.loads(sys.argv[2])) for arch in sys.argv[1].split()}))
