"""Compiled FlexAttention as a peer, with its default kernel options."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
import torch._inductor.config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from warpwave.bench.cases import Inputs
from warpwave.bench.mods.cases import Case
from warpwave.bench.runners import Call

RECOMPILE_LIMIT = 256  # Every case is compiled for its own shapes, and Dynamo's default stops at 8.
_SET_BY_INDUCTOR = ("TRITON_CACHE_DIR", "TRITON_PTXAS_PATH")


def bind(case: Case, inputs: Inputs) -> Call:
    if case.dropout:
        raise NotImplementedError("FlexAttention has no dropout")
    q, k, v = leaves = [x.transpose(1, 2).detach().requires_grad_() for x in inputs[:3]]
    mask, score_mod, _ = case.mods(q.device)
    blocks = None if mask is None else create_block_mask(mask, None, None, case.length, case.length, q.device)
    forward = functools.partial(_compiled(), q, k, v, score_mod, blocks, enable_gqa=case.heads != case.kv_heads)
    return Call(forward, leaves, inputs.grad_out.transpose(1, 2), _settings, heads_first=True)


@functools.cache
def _compiled() -> Callable[..., Any]:
    """With `fullgraph`, whatever would drop it to its slow eager form raises instead."""
    if torch.cuda.is_available():
        import triton

        # Triton asks once for its assembler's version, to key its cache. Let it ask before Inductor swaps assemblers.
        triton.compiler.make_backend(triton.runtime.driver.active.get_current_target()).hash()
    return torch.compile(flex_attention, fullgraph=True, dynamic=False)


@contextlib.contextmanager
def _settings() -> Iterator[None]:
    unset = [name for name in _SET_BY_INDUCTOR if name not in os.environ]
    try:
        with (
            torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT),
            torch._functorch.config.patch(donated_buffer=False),  # Donating forbids a repeated backward.
            torch._inductor.config.patch(compile_threads=1),  # Its own pool of processes would compete with ours.
        ):
            yield
    finally:
        # Left set, these would give our kernels another assembler, and another cache than the one that was warmed.
        for name in unset:
            os.environ.pop(name, None)
