"""Run by test_rdna2.py, in a process that the compiler may abort: compile every kernel with bfloat16 everywhere."""

import json
import re
import sys

import torch
import triton
import triton.language as tl

import warpwave as ww
from warpwave.attn.overrides import pinned
from warpwave.attn.tuning import Tiles
from warpwave.runtime import offline

LENGTH, HEADS, DIM = 40, 2, 16
ARITHMETIC = re.compile(r"(arith\.(?:add|sub|mul|div|rem|neg|m[ai]\w+|cmp)f|math\.\w+|tt\.atomic\w+) .* : .*bf16")


def new(*shape, grad=False):
    return torch.ones(shape, dtype=torch.bfloat16, requires_grad=grad)


def built_in():
    return {
        "rotary": ww.Rotary(new(LENGTH, DIM // 2), new(LENGTH, DIM // 2)),
        "seqs": ww.Sequences(lengths=torch.tensor([LENGTH])),
        "alibi": new(HEADS),
        "sinks": new(HEADS, grad=True),
        "bias": new(1, HEADS, LENGTH, LENGTH, grad=True),
        "softcap": 9.0,
        "dropout": 0.1,
    }


def functions(mapped=False):
    gains, table, ids = new(HEADS, grad=True), new(2 * LENGTH, grad=True), new(LENGTH)

    def score_mod(score, b, h, q_idx, kv_idx):
        low, near = score.bfloat16(), table[q_idx - kv_idx + LENGTH]
        mixed = (low * gains[h] + near * near - low / gains[h]).bfloat16()
        mixed = mixed + (near * gains[h]).bfloat16() + (low + near).bfloat16()  # LLVM could narrow these two.
        return torch.where(low > near, torch.maximum(-mixed, near.abs()), mixed.half()) * q_idx.bfloat16()

    def mask(b, h, q_idx, kv_idx):
        return ids[q_idx] * ids[kv_idx] + ids[q_idx] > kv_idx.bfloat16()

    blocks = ww.block_mask(mask, None, None, LENGTH, LENGTH, device="cpu") if mapped else mask
    return {"score_mod": score_mod, "mask": blocks}


FORMS = {
    "built in": built_in,
    "functions": functions,
    "block mask": lambda: functions(mapped=True),
    "interleaved": lambda: {"rotary": ww.Rotary(new(LENGTH, 4), new(LENGTH, 4), interleaved=True)},
}


@triton.jit
def square(x):
    at = x + tl.arange(0, 256)
    tl.store(at, tl.load(at) * tl.load(at))


def attend(form):
    q, k, v = (new(1, LENGTH, heads, DIM, grad=True) for heads in (HEADS, 1, 1))
    results = ww.attention(q, k, v, causal=True, return_lse=True, backend="portable", **FORMS[form]())
    torch.autograd.backward(results, [torch.empty_like(x) for x in results])


def decode(form):
    """Between the forms every kernel of a cache runs, with float8 and without."""
    options = {name: x for name, x in FORMS[form]().items() if name not in ("seqs", "bias", "dropout")}
    stored, scale = (torch.float8_e4m3fn, new(1)) if form == "built in" else (torch.bfloat16, None)
    options |= {"k_scale": scale, "v_scale": scale, "page_table": torch.tensor([[1, 0]]), "backend": "portable"}
    caches = [new(2, LENGTH // 2, 1, DIM).to(stored) for _ in "kv"]
    for queries, splits in ((1, 2), (LENGTH, None))[: 1 + (form == "built in")]:
        q, k = (new(1, queries, heads, DIM) for heads in (HEADS, 1))
        with torch.no_grad():
            ww.cached_attention(q, *caches, torch.tensor([LENGTH - queries]), k=k, v=k, splits=splits, **options)


def main(arch, forms):
    # With no matrix instruction a product is unrolled, so the smallest tiles compile several times faster.
    small = dict.fromkeys(("forward", "dq", "dkdv"), Tiles(16, 16, 4, 1))
    small["decode"] = Tiles(16, 16, 4, 1, resident=1)
    with offline.compiling_for(arch) as compiler, pinned(small):
        for form in forms:
            print(f"compiling {form}", file=sys.stderr, flush=True)
            attend(form)
            if form in ("built in", "functions"):
                decode(form)
    with offline.compiling_for("gfx942"):  # Where it is harmless.
        planted = square.warmup(new(256), grid=(1,))
    print(
        json.dumps([(kernel.name, ARITHMETIC.findall(kernel.asm["ttir"])) for kernel in (*compiler.kernels, planted)])
    )


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
