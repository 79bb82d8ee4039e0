"""Compiling a call, and counting what each of its passes costs."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator

import torch
from triton import knobs

import warpwave as ww
from warpwave.attn import execute
from warpwave.attn.api import normalise
from warpwave.attn.operands import cdiv, tile_width
from warpwave.attn.plan import Decode
from warpwave.attn.problem import NO_INDICES
from warpwave.attn.tuning import Tiles
from warpwave.bench.compiled.calls import Call
from warpwave.runtime import assembly, offline
from warpwave.runtime.offline import Report
from warpwave.runtime.target import Target

_PRODUCTS = {"portable_forward": 2, "portable_dq": 3, "portable_dkdv": 4}  # that each needs, at every step
_RESERVED = 1024  # bytes of shared memory that CUDA keeps for each program


@dataclasses.dataclass(frozen=True)
class Pass:
    """The launches of one kernel: two if dk and dv are made apart. A helper kernel has no tiles."""

    name: str
    tiles: Tiles | None
    dim: int
    reports: list[Report]

    @property
    def spilled_bytes(self) -> int:
        return max(x.spilled_bytes for x in self.reports)

    @property
    def cost(self) -> float | None:
        """Instructions that the waves issue in the loop, spill traffic included, for a million useful FLOPs."""
        if self.name not in _PRODUCTS:
            return None
        return 1e6 * sum(len(x.loop) * x.warps for x in self.reports) / self._flops(_PRODUCTS[self.name], self.dim)

    @property
    def cost_of_a_key(self) -> float | None:
        """As `cost`, for each key that a decode reads with its value."""
        if self.name != "portable_decode" or self.tiles is None:
            return None
        return sum(len(x.loop) * x.warps for x in self.reports) / self.tiles.block_kv

    @property
    def repeats(self) -> float:
        """How many times over the waves do the loop's matrix work, on AMD. 1 if they share it out."""
        if self.name not in _PRODUCTS:
            return 0
        needed = self._flops(_PRODUCTS[self.name] + len(self.reports) - 1, tile_width(self.dim))
        return sum(assembly.matrix_flops(x.loop) * x.warps for x in self.reports) / needed

    def _flops(self, products: int, width: int) -> int:
        assert self.tiles is not None
        return 2 * products * self.tiles.block_q * self.tiles.block_kv * width


def programs_that_fit(target: Target, x: Report) -> int:
    """On one NVIDIA multiprocessor, by its registers, its shared memory and its tensor memory."""
    warps = 4 * (512 // (8 * cdiv(x.registers, 8)))
    shared = (target.shared_bytes + _RESERVED) // (x.shared_bytes + _RESERVED)
    return min(warps // x.warps, shared, target.tensor_columns // x.tensor_columns if x.tensor_columns else shared)


def served(arch: str) -> Target:
    """The target named, if kernels are compiled for it."""
    target = offline.Compiler(arch).target
    if reason := target.without_triton():
        raise NotImplementedError(f"{arch} runs on the reference backend, which compiles nothing: {reason}")
    return target


@contextlib.contextmanager
def compiling(arch: str, large: bool, only: Collection[str] | None = None) -> Iterator[offline.Compiler]:
    """With `large`, as if every tensor had 2 GiB or more."""
    with offline.compiling_for(arch, only) as compiler, knobs.amd.scope():
        if large:
            knobs.amd.use_buffer_ops = False
        yield compiler


def compile_call(arch: str, call: Call, only: Collection[str] | None = None) -> list[Pass]:
    """Every kernel that `call` launches on `arch`, or `only` those named, in the order of launch."""
    with compiling(arch, call.large, only) as compiler:
        tiles = _on_a_cache(call) if call.queries else _forward_and_backward(call)
    by_name: dict[str, list[Report]] = {}
    for report in compiler.reports():
        by_name.setdefault(report.name, []).append(report)
    passes = []
    for name, reports in by_name.items():
        backend, _, stage = name.partition("_")
        passes.append(Pass(name, tiles.get(stage) if backend in ("portable", "hopper") else None, call.dim, reports))
    return passes


def _forward_and_backward(call: Call) -> dict[str, Tiles]:
    qkv, options = call.arguments()
    tiles = ww.explain(*qkv, **options).tiles
    out = ww.attention(*qkv, **options)
    out.backward(torch.empty_like(out))
    return tiles


def _on_a_cache(call: Call) -> dict[str, Tiles]:
    """The tiles are those of both kernels that such a call may take: the decode, and the forward of a long chunk."""
    tensors, keywords = call.cached_arguments()
    ww.cached_attention(*tensors, **keywords)
    q, chosen = tensors[0], set(call.options)
    k = q.new_empty(len(q), 1, *tensors[1].shape[2:])
    options = normalise(q, k, k, "bshd", True, "bottom_right", None, None, "deterministic" in chosen, call.backend)[3]
    problem = execute.describe(q, k, k, NO_INDICES, options)
    busy = not chosen.isdisjoint({"paged", "spans", "score-mod", "mask-mod"})
    plans = (execute.plan_for(problem, q.device, Decode(few, "float8" in chosen, busy)) for few in (False, True))
    return {name: tiles for plan in plans for name, tiles in plan.tiles.items()}
