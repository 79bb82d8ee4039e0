"""Run by test_amd.py: compile the forward of the 16 cases that are measured against FlexAttention."""

import re
import sys

import torch

import warpwave as ww
from warpwave.bench.mods.cases import SECTIONS
from warpwave.runtime import offline

for case in SECTIONS["flex"]:
    q, k = (
        torch.empty(case.batch, case.length, h, case.dim, dtype=torch.bfloat16) for h in (case.heads, case.kv_heads)
    )
    mods = case.mods(q.device)
    with offline.compiling_for(sys.argv[1], only=["portable_forward"]) as compiler:
        ww.attention(q, k, k, mask=mods.mask, score_mod=mods.score_mod, backend="portable")
    (kernel,) = compiler.kernels
    assert kernel.metadata.shared <= compiler.target.shared_bytes
    # A pipelined loop hands the tiles that it fetched ahead, in LDS, to its next turn.
    pipelined = re.search(r"scf\.for .*-> \(.*ttg\.memdesc", kernel.asm["ttgir"])
    print(f"{kernel.metadata.num_stages} stages, {'pipelined' if pipelined else 'not pipelined'}")
