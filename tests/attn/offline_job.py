"""Run by test_offline.py, in a process with no interpreter: compile some calls for a target and print the reports."""

import re

import torch

import warpwave as ww
from tests.offline import serve_job

LEVELS = torch.zeros(4, 9)


def documents(batch, length):
    ids = torch.zeros(length, dtype=torch.int32)
    return {"mask": ww.block_mask(ww.masks.documents(ids), None, None, length, length, device="cpu")}


def fresh_functions(batch, length):
    table = torch.zeros(batch + 1, length + 1)
    return {
        "score_mod": lambda s, b, h, i, j: s * (length / 7) + table[b, (i + j) // length],
        "mask": lambda b, h, i, j: (i - j) % (length + 1) < batch,
    }


def every_variant(batch, length):
    heads, bias = torch.ones(4), torch.zeros(1, 4, length, length, requires_grad=True)
    return {"dropout": 0.1, "alibi": heads, "softcap": 9, "sinks": heads, "bias": bias} | fresh_functions(batch, length)


VARIANTS = {
    "dropout": lambda batch, length: {"dropout": 0.1},
    "alibi": lambda batch, length: {"alibi": torch.ones(4)},
    "bias": lambda batch, length: {"bias": torch.zeros(length, length)},
    "deterministic": lambda batch, length: {"deterministic": True},
    "table by score": lambda batch, length: {"score_mod": lambda s, b, h, i, j: s + LEVELS[h, s.long()]},
    "documents": documents,
    "fresh functions": fresh_functions,
    "every variant": every_variant,
}


def call(backend, dim, dtype="bfloat16", form="dense", batch=2, length=300, v_dim=None):
    shapes = ((4, dim), (2, dim), (2, v_dim or dim))
    q, k, v = (torch.empty(batch, length, *x, dtype=getattr(torch, dtype), requires_grad=True) for x in shapes)
    options = {"causal": True}
    if form == "packed":
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        options |= {"layout": "thd", "seqs": ww.Sequences(lengths=torch.full((batch,), length))}
    if form == "everything":
        spans = torch.zeros(3, batch, length, dtype=torch.int32)
        seqs = ww.Sequences(lengths=torch.full((batch,), length))
        options |= {"window": (9, 0), "seqs": seqs, "mask": ww.KeySpans(*spans)}
    options |= VARIANTS[form](batch, length) if form in VARIANTS else {}
    out = ww.attention(q, k, v, backend=backend, **options)
    out.backward(torch.empty_like(out))


def describe(report, target):
    loops = [[code.partition(".")[0] for code in loop] for loop in report.loops]
    unmasked = min((loop for loop in loops if "HGMMA" in loop and loop.count("MUFU") >= 32), key=len, default=[])
    return {
        "loop": {code: unmasked.count(code) for code in ("HGMMA", "LDL", "STL")},
        "name": report.name,
        "spilled_bytes": report.spilled_bytes,
        "fits": report.shared_bytes <= target.shared_bytes,
        "opcodes": sorted(
            set(re.findall(r"\b(?:v_wmma|v_mfma|HGMMA|HMMA|UTMALDG|\w+_atomic|ATOM|RED)", report.assembly))
        ),
        "products": report.assembly.count("HGMMA"),
        "shuffles": report.assembly.count("SHFL"),
        "to_uniform": report.assembly.count("R2UR"),
        "waits": report.assembly.count("WARPGROUP.DEPBAR"),
    }


if __name__ == "__main__":
    serve_job(call, describe)
