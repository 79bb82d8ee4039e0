"""A compiled forward and backward in JAX, on our backends and on cuDNN. Torch makes the inputs, and checks."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from warpwave.bench.cases import BACKWARD_WORK, Case
from warpwave.bench.check import expected, refusal, tile_error, verdict
from warpwave.bench.meter import take_turns
from warpwave.bench.results import Result, Row

HEADS, DIM, TOKENS = 16, 128, 16384
CALLS_A_TURN = 10


def rows(device: torch.device, lengths: Sequence[int], backends: Sequence[str]) -> Iterator[Row]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Torch needs room too.
    import jax

    from warpwave.compat.jax import dot_product_attention

    if (jax.default_backend() == "gpu") != (device.type == "cuda"):
        raise RuntimeError(f"JAX {jax.__version__} does not see the GPU; install its build for this card")
    runners = {name: partial(dot_product_attention, implementation=name) for name in backends}
    runners["cudnn"] = partial(jax.nn.dot_product_attention, implementation="cudnn")
    for length, causal in product(lengths, (False, True)):
        case = Case((length,) * max(TOKENS // length, 1), HEADS, DIM, causal, torch.bfloat16)
        inputs = case.inputs(device)
        want, arrays = expected(case, inputs), [jax.dlpack.from_dlpack(x) for x in inputs]
        results, turns = {}, {}
        for name, attend in runners.items():
            step = partial(jax.jit(partial(_both_passes, partial(attend, is_causal=causal))), *arrays)
            results[name] = _checked(step, want, ours=name in backends)
            if results[name].status == "ok":
                turns[name] = partial(_seconds, step)
        for name, seconds in take_turns(turns).items():
            results[name] = replace(results[name], value=(1 + BACKWARD_WORK) * case.flops / seconds / 1e12)
        facts = {"batch": len(case.lengths), "length": length, "heads": HEADS, "dim": DIM, "causal": causal}
        label = f"{len(case.lengths)} x {length}{', causal' * causal}"
        yield Row("jax", label, facts | {"jax": jax.__version__}, "forward+backward", "TFLOP/s", results)


def _both_passes(attend: Callable[..., Any], q: Any, k: Any, v: Any, dout: Any) -> tuple[Any, ...]:
    import jax

    out, pull = jax.vjp(attend, q, k, v)
    return out, *pull(dout)


def _checked(step: Callable[[], Sequence[Any]], want: Sequence[torch.Tensor], ours: bool) -> Result:
    try:
        got = [torch.from_dlpack(x.block_until_ready()) for x in step()]
    except Exception as error:
        return refusal(Result(ours), error)
    errors = zip(map(tile_error, got, want), ("out", "dq", "dk", "dv"), strict=True)
    return verdict(ours, *max(errors)[::-1])


def _seconds(step: Callable[[], Sequence[Any]]) -> list[float]:
    """By the wall clock, with the calls queued one behind another."""
    step()[-1].block_until_ready()
    start = time.perf_counter()
    for _ in range(CALLS_A_TURN):
        last = step()
    last[-1].block_until_ready()
    return [(time.perf_counter() - start) / CALLS_A_TURN]
