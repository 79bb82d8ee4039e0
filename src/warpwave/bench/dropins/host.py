"""Each drop-in beside the call of warpwave's own that does the same work: its host time, and any memory for copies."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import warpwave as ww
from warpwave.bench.check import refusal, verdict
from warpwave.bench.meter import Meter
from warpwave.bench.results import Result, Row
from warpwave.compat import flash_attn, flex, sdpa, transformer_engine

BATCH, LENGTH, HEADS, DIM = 2, 128, 2, 64
ROUNDS = 40
OURS = "drop-in"


@dataclass(frozen=True)
class Pair:
    name: str
    dropin: Callable[[], Tensor]
    direct: Callable[[], Tensor]
    context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext  # around the drop-in's calls
    trains: bool = True


def rows(meter: Meter) -> Iterator[Row]:
    for pair in pairs(meter.device):
        for grad in (False, True) if pair.trains else (False,):
            with torch.set_grad_enabled(grad):
                figures = _measure(meter, pair)
            case = {"name": pair.name, "gradients": grad, "q_bytes": 2 * BATCH * LENGTH * HEADS * DIM}
            for (measure, unit), result in figures.items():
                yield Row("host", pair.name + ", with grad" * grad, case, measure, unit, {OURS: result})


def _measure(meter: Meter, pair: Pair) -> dict[tuple[str, str], Result]:
    def within(gauge: Callable[[Callable[[], Tensor]], float]) -> float:
        """The drop-in's figure, less the direct call's."""
        with pair.context():
            own = gauge(pair.dropin)
        return own - gauge(pair.direct)

    def peak(work: Callable[[], Tensor]) -> float:
        before, most = meter.memory_bytes(work)
        return most - before

    try:
        with pair.context():
            got = pair.dropin().detach().float().flatten()
        want = pair.direct().detach().float().flatten()
        result = verdict(True, "out", ((got - want).norm() / want.norm()).nan_to_num(torch.inf, torch.inf).item())
    except Exception as error:
        result = refusal(Result(True), error)
    if result.status != "ok":
        return {("time added", "us"): result}
    # A host's speed drifts, so each difference is between neighbouring turns.
    added = statistics.median(within(lambda work: meter.host_seconds(work)[0]) for _ in range(ROUNDS))
    return {
        ("time added", "us"): replace(result, value=1e6 * added),
        ("memory added", "bytes"): replace(result, value=within(peak)),
    }


def pairs(device: torch.device) -> Iterator[Pair]:
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16).requires_grad_()

    def three(*shape: int) -> tuple[Tensor, Tensor, Tensor]:
        return noise(*shape), noise(*shape), noise(*shape)

    bshd, thd = three(BATCH, LENGTH, HEADS, DIM), three(BATCH * LENGTH, HEADS, DIM)
    offsets = torch.tensor([0, LENGTH - 9, BATCH * LENGTH], dtype=torch.int32, device=device)
    longest, causal = LENGTH + 9, partial(ww.attention, causal=True)
    dense = partial(causal, *bshd)

    def packed() -> Tensor:
        return causal(*thd, layout="thd", seqs=ww.Sequences(offsets, max_length=longest))

    varlen = (*thd, offsets, offsets, longest, longest)
    yield Pair("flash_attn_func", partial(flash_attn.flash_attn_func, *bshd, causal=True), dense)
    yield Pair("flash_attn_varlen_func", partial(flash_attn.flash_attn_varlen_func, *varlen, causal=True), packed)
    qkv = noise(BATCH, LENGTH, 3, HEADS, DIM)
    yield Pair(
        "flash_attn_qkvpacked_func",
        partial(flash_attn.flash_attn_qkvpacked_func, qkv, causal=True),
        lambda: causal(*qkv.unbind(2)),
    )
    cached = (noise(BATCH, 1, HEADS, DIM).detach(), bshd[1].detach(), bshd[2].detach())
    lengths = torch.full((BATCH,), LENGTH - 9, dtype=torch.int32, device=device)
    yield Pair(
        "flash_attn_with_kvcache",
        partial(flash_attn.flash_attn_with_kvcache, *cached, cache_seqlens=lengths, causal=True),
        partial(ww.cached_attention, *cached, lengths),
        trains=False,
    )
    yield Pair("varlen_attn", partial(sdpa.varlen_attn, *varlen, window_size=(-1, 0)), packed)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return q_idx >= kv_idx

    theirs = flex.create_block_mask(mask_mod, None, None, LENGTH, LENGTH, device)
    ours = ww.block_mask(mask_mod, None, None, LENGTH, LENGTH, device=device)
    transposed = bshd[0].transpose(1, 2), bshd[1].transpose(1, 2), bshd[2].transpose(1, 2)
    for words, bhsd in (("", three(BATCH, HEADS, LENGTH, DIM)), (", transposed", transposed)):
        direct = partial(causal, *bhsd, layout="bhsd")
        yield Pair(f"sdpa{words}", partial(sdpa.scaled_dot_product_attention, *bhsd, is_causal=True), direct)
        routed = partial(torch.nn.functional.scaled_dot_product_attention, *bhsd, is_causal=True)
        yield Pair(f"switch{words}", routed, direct, sdpa.enable)
        direct = partial(ww.attention, *bhsd, layout="bhsd", mask=ours)
        yield Pair(f"flex{words}", partial(flex.flex_attention, *bhsd, block_mask=theirs), direct)

    module = partial(transformer_engine.DotProductAttention, HEADS, DIM)
    yield Pair("TE, bshd", partial(module(qkv_format="bshd"), *bshd), dense)
    sizes = {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets, "max_seqlen_q": longest, "max_seqlen_kv": longest}
    yield Pair("TE, thd", partial(module(qkv_format="thd", attn_mask_type="padding_causal"), *thd, **sizes), packed)
