"""Run by test_budgets.py: judge a kernel that adds atomically, in float32 and then in both 16-bit types."""

import sys

import torch
import triton
import triton.language as tl

from warpwave.bench.compiled import budgets
from warpwave.bench.compiled.calls import Call
from warpwave.bench.compiled.passes import Pass
from warpwave.runtime import offline
from warpwave.runtime.launch import Launch


@triton.jit
def add(x, SPEC: tl.constexpr):
    tl.atomic_add(x + tl.arange(0, SPEC), 1.0, sem="relaxed")


for dtype in (torch.float32, torch.float16, torch.bfloat16):
    with offline.compiling_for(sys.argv[1]) as compiler:
        compiler.bind(Launch(add, 1, (), 256, {}))(0, torch.zeros(256, dtype=dtype))
    print(list(budgets.broken(compiler.target, Call(64), [Pass("add", None, 64, compiler.reports())])))
