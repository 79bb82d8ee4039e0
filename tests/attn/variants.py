"""Mods and option values that several test files share. On a GPU each new function costs a compile, so they are few."""

import itertools
import math

import pytest
import torch

import warpwave as ww
from tests.attn.oracle import Capturing, ramp, random_qkv

DIMS = (64, 64)
PATTERNS = ["".join(axes) for axes in itertools.product("B1", "H1", "Q1", "K1")] + ["HQK", "QK", "K", ""]
"""Every way to broadcast to (B, H, Lq, Lk)."""


def _cases(name, values, quick):
    """Each value on each backend. The kernels take those outside `quick` among the slow tests."""
    cases = [
        pytest.param(backend, *value, marks=() if backend == "reference" or value in quick else pytest.mark.slow)
        for backend in ("reference", "portable", "hopper")
        for value in values
    ]
    return pytest.mark.parametrize(("backend", *name), cases, indirect=["backend"])


def thinned(name, values, *, gpu=None, interpreter=None):
    """Like `parametrize`. A GPU pays for each compile and the interpreter for each tile, so each may take a few."""
    quick = gpu if torch.cuda.is_available() else interpreter
    return _cases([name], [(x,) for x in values], [(x,) for x in (values if quick is None else quick)])


slow_on_a_gpu = _cases([], [()], [] if torch.cuda.is_available() else [()])
slow_in_the_interpreter = _cases([], [()], [()] if torch.cuda.is_available() else [])
slow_on_kernels = _cases([], [()], [])


def shape_of(pattern, *sizes):
    return [{**dict(zip("BHQK", sizes, strict=True)), "1": 1}[axis] for axis in pattern]


def inputs(device, **shape):
    """q, k and v of the dtype and head dim that most tests of variants share."""
    return random_qkv(device, **{"dims": DIMS, **shape})


def ramps(device, q_len, kv_len, **shape):
    return ramp(device, q_len, kv_len, dim=DIMS[0], **shape)


def means(out):
    """Of a `ramp`: for each query, the mean index of the keys that it saw."""
    return out[0, :, 0, 0].tolist()


def close_to(values, dtype=torch.float16):
    return pytest.approx(values, rel=2 * torch.finfo(dtype).eps)


def learned(device, *shape, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def memory_used(device, action):
    """Bytes: on a GPU the peak, on a CPU the most that one operation took."""
    if device == "cpu":
        with torch.profiler.profile(profile_memory=True) as profile:
            action()
        return max(event.self_cpu_memory_usage for event in profile.events())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before


def rotary_tables(device, positions, dim, interleaved=False):
    angles = torch.arange(positions, dtype=torch.float64)[:, None] * 1e4 ** (-torch.arange(0, dim, 2) / dim)
    return ww.Rotary(*(x.to(device, torch.float32) for x in (angles.cos(), angles.sin())), interleaved=interleaved)


def same_document(ids):
    return lambda b, h, q_idx, kv_idx: ids[q_idx] == ids[kv_idx]


def document_ids(device, *lengths):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)


def looked_up(table, block):
    """A mask of any pattern: `table` is (B, H, rows, columns), and each entry stands for a square of side `block`."""
    return lambda b, h, q_idx, kv_idx: table[b, h, q_idx // block, kv_idx // block]


def key_table(table):
    return lambda score, b, h, q_idx, kv_idx: score + table[h, kv_idx]


def learned_key_table(device, heads, kv_len):
    return Capturing(key_table, (learned(device, heads, kv_len),))


def wavy(amount):
    """Not linear in the score, so that its place in the order and its derivative both show; reads every index."""
    return lambda score, b, h, q_idx, kv_idx: (
        torch.tanh(score) * (1 + amount * (h % 3)) + torch.sin((q_idx - 2 * kv_idx + b) % 11 * (2 * math.pi / 11))
    )


def gated(gains, buckets):
    """Two captured tensors, one of them multiplying the score."""

    def score_mod(score, b, h, q_idx, kv_idx):
        bucket = ((kv_idx - q_idx) // 8).clamp(-4, 3) + 4
        return score * torch.sigmoid(gains[h, q_idx % 4]) + buckets[bucket, h]

    return score_mod


def learned_gated(device, heads):
    return Capturing(gated, (learned(device, heads, 4), learned(device, 8, heads)))
