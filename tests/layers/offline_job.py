"""Run by test_offline.py, in a process with no interpreter: compile layers for a target and print the reports."""

import re

import torch

from tests.offline import serve_job
from warpwave.layers.rms_norm.execute import rms_norm
from warpwave.layers.rotary import ops
from warpwave.layers.rotary.problem import NO_EXTENTS, Setting
from warpwave.layers.swiglu.execute import swiglu


def call(width=None, **options):
    return rotate(**options) if width is None else rowwise(width, **options)


def rowwise(width, rows=3):
    x = torch.empty(rows, width, dtype=torch.bfloat16)
    rms_norm(x, x, x[0], 1e-5, "portable")
    swiglu(x, "portable")


def rotate(dim=128, pairs=64, interleaved=False, packed=False, batch=2, length=300):
    q, k = (torch.empty(batch, length, heads, dim, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 1))
    table, extents = torch.empty(length, pairs), NO_EXTENTS
    if packed:
        q, k, extents = q.flatten(0, 1), k.flatten(0, 1), (torch.arange(batch + 1) * length, None, None) * 2
    results = ops.rotate(
        q, k, table, table, extents, Setting("thd" if packed else "bshd", interleaved, backend="portable")
    )
    torch.autograd.backward(results, [torch.empty_like(x) for x in results])


def describe(report, target):
    return {
        "name": report.name,
        "spilled_bytes": report.spilled_bytes,
        "stores": sorted(set(re.findall(r"\b(?:STG|(?:global|buffer)_store)[\w.]*", report.assembly))),
    }


if __name__ == "__main__":
    serve_job(call, describe)
