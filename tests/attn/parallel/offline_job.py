"""Run by test_offline.py, in a process with no interpreter: compile merges for a target and print the reports."""

import torch

from tests.offline import serve_job
from warpwave.attn.parallel.total import Total


def call(dim, batch, heads, first, end):
    piece = torch.empty(batch, end - first, heads, dim, dtype=torch.bfloat16)
    total = Total((batch, end, heads, dim), piece.device, fused=True)
    total.add(slice(first, end), piece, torch.empty(batch, heads, end - first))


if __name__ == "__main__":
    serve_job(call, lambda report, target: [report.name, report.spilled_bytes])
