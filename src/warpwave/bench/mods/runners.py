"""Who is measured in each section, and how each is told of a variant."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import warpwave as ww
from warpwave.bench.cases import Inputs
from warpwave.bench.mods import flex, stages
from warpwave.bench.mods.cases import Case
from warpwave.bench.runners import Call, Runner, backend_call

BUILT_IN = ("dropout", "alibi", "window")
"""The sections in which we use options rather than functions, and meet every route that PyTorch has."""

FLEX = Runner("flex", False, flex.bind)
USUAL = "usual"
ONE_STAGE, TWO_STAGES = "1 stage", "2 stages"
BASELINES = (USUAL, ONE_STAGE)
"""Runners of ours that stand as their section's peer."""


def runners_of(section: str, backends: Sequence[str]) -> list[Runner]:
    """Ours, then the peers."""
    if section == "deterministic":
        ours = [Runner(name, True, partial(_bind_options, name, deterministic=True)) for name in backends]
        return [*ours, Runner(USUAL, True, partial(_bind_options, None))]
    if section == "stages":
        return [Runner(name, True, partial(_bind_stages, n)) for name, n in ((TWO_STAGES, 2), (ONE_STAGE, 1))]
    if section not in BUILT_IN:
        return [*(Runner(name, True, partial(_bind_functions, name)) for name in backends), FLEX]
    routes = {
        "cudnn": partial(_bind_sdpa, SDPBackend.CUDNN_ATTENTION),
        "flash": _bind_varlen if section == "window" else partial(_bind_sdpa, SDPBackend.FLASH_ATTENTION),
        "efficient": partial(_bind_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    }
    peers = [Runner(name, False, bind) for name, bind in routes.items() if name != "cudnn" or not torch.version.hip]
    return [*(Runner(name, True, partial(_bind_options, name)) for name in backends), *peers, FLEX]


def _bind_functions(backend: str, case: Case, inputs: Inputs) -> Call:
    return backend_call(backend, inputs, _functions(case, inputs.q.device))


def _bind_stages(count: int, case: Case, inputs: Inputs) -> Call:
    return stages.staged_call(count, inputs, _functions(case, inputs.q.device))


def _functions(case: Case, device: torch.device) -> dict[str, Any]:
    mask, score_mod, _ = case.mods(device)
    blocks = None if mask is None else ww.block_mask(mask, None, None, case.length, case.length, device=device)
    return {"mask": blocks, "score_mod": score_mod}


def _bind_options(backend: str | None, case: Case, inputs: Inputs, **more: Any) -> Call:
    return backend_call(backend, inputs, _options(case, inputs) | more)


def _options(case: Case, inputs: Inputs) -> dict[str, Any]:
    options = case.mods(inputs.q.device).options
    assert options is not None, f"{case.variant} is not built in"
    return options


def _bind_sdpa(kernel: SDPBackend, case: Case, inputs: Inputs) -> Call:
    q, k, v = leaves = [x.transpose(1, 2).detach().requires_grad_() for x in inputs[:3]]
    bias = None if case.dropout else _materialised(case, q)
    # Told that it is causal as well, a kernel skips the tiles above the diagonal.
    forward = partial(scaled_dot_product_attention, q, k, v, bias, case.dropout, is_causal=True)
    context = partial(sdpa_kernel, kernel)
    try:
        with context():
            forward()
    except RuntimeError:
        if bias is None:
            raise
        forward = partial(scaled_dot_product_attention, q, k, v, bias)
    return Call(forward, leaves, inputs.grad_out.transpose(1, 2), context, heads_first=True)


def _materialised(case: Case, like: torch.Tensor) -> torch.Tensor:
    """The variant as a bias that the batch shares, and the heads too unless they differ."""
    (mask, score_mod, _), at = case.mods(like.device), torch.arange(case.length, device=like.device)
    assert mask is not None
    bias = like.new_zeros(1, 1 if score_mod is None else case.heads, case.length, case.length)
    if score_mod is not None:
        for head in torch.arange(case.heads, device=like.device):
            bias[0, head] = score_mod(0.0, at[0], head, at[:, None], at)
    return bias.masked_fill_(~mask(at[0], at[0], at[:, None], at), -math.inf)


def _bind_varlen(case: Case, inputs: Inputs) -> Call:
    """PyTorch's FlashAttention-2 has windows, which only `varlen_attn` reaches."""
    from torch.nn.attention.varlen import varlen_attn  # Young and moving: a failure here costs only this peer.

    q, k, v = leaves = [x.flatten(0, 1).detach().requires_grad_() for x in inputs[:3]]
    offsets = torch.arange(case.batch + 1, dtype=torch.int32, device=q.device) * case.length
    window = _options(case, inputs)["window"]
    forward = partial(varlen_attn, q, k, v, offsets, offsets, case.length, case.length, window_size=window)
    return Call(forward, leaves, inputs.grad_out.flatten(0, 1))
