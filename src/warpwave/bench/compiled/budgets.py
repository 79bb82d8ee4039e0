"""What compiled kernels are held to."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence

from warpwave.attn.cache.execute import FEW_QUERIES
from warpwave.attn.tuning import amd_family
from warpwave.bench.compiled.calls import GROUP, Call, Layer
from warpwave.bench.compiled.passes import Pass, programs_that_fit
from warpwave.bench.compiled.products import Kernel
from warpwave.runtime.offline import Report
from warpwave.runtime.target import Target

SEARCHED_TRITON = (3, 6)
"""Registers are allocated anew by each release, so spills, repeats and the cliff are held on this one alone."""

SPILLS = {
    "gfx1030": {64: 64, 128: 128, 256: 256},
    "gfx1100": {64: 64, 128: 192, 256: 256},
    "gfx1151": {64: 64, 128: 192, 256: 256},
    "gfx1201": {64: 0, 128: 0, 256: 128},
    "gfx90a": {64: 0, 128: 0, 256: 128},
    "gfx942": {64: 0, 128: 0, 256: 128},
    "gfx950": {64: 0, 128: 0, 256: 128},
}
"""Bytes of scratch memory a thread may use in a plain causal call, by head dim."""

DECODE_SPILLS = {"gfx1030": {256: 640}, "gfx1100": {256: 64}, "gfx1151": {256: 64}}
"""The same for a plain decode of 16 rows at head dims 64, 128 and 256, with pages or without. 0 where not listed."""

LARGE = dict.fromkeys(SPILLS, 256) | dict.fromkeys(("gfx1100", "gfx1151", "gfx90a"), 768)
"""Bytes more for tensors of 2 GiB, whose addresses take two registers each. Tiles are chosen for smaller ones."""

NVIDIA_DIMS = (16, 32, 64, 128, 256, 512)
"""At these a plain call, causal or not, may spill nothing on an NVIDIA card whose tiles were chosen by compiling."""

GATHER_SPILLS = 128
"""Bytes for a 4-bit layer on NVIDIA whose groups make it load a scale for each code. Others may spill none."""

CLIFF = 1.1
"""A pass's cost at head dim 128 is at most this many times that at 64."""


def broken(target: Target, call: Call, passes: Sequence[Pass]) -> Iterator[str]:
    """A sentence for each budget that the kernels of `call` break."""
    spills, sums_gradients = spill_budget(target, call), bool({"bias", "score-mod"} & set(call.options))
    for each in passes:
        for x in each.reports:
            multiplies = each.tiles is not None and call.dtype != "float32"
            yield from _unfit(target, x, multiplies, atomics=sums_gradients or not x.name.startswith("portable"))
        if spills is not None and each.spilled_bytes > spills:
            yield f"{each.name} spills {each.spilled_bytes} bytes a thread, and may spill {spills}"
        if spills is not None and each.repeats > 1:
            yield f"the waves of {each.name} do its matrix work {each.repeats:.2f} times over"
        if spills is not None and target.vendor == "nvidia" and each.tiles:
            fit = programs_that_fit(target, each.reports[0])
            if 0 < fit < each.tiles.resident:
                yield f"{each.name} counts on {each.tiles.resident} programs a unit, and there is room for {fit}"


def broken_by_layer(target: Target, layer: Layer, kernels: Sequence[Kernel]) -> Iterator[str]:
    """A sentence for each budget that the kernels of `layer` break."""
    spills = layer_spill_budget(target, layer)
    for each in kernels:
        x = each.report
        faults = [*_unfit(target, x, each.tiles is not None and each.tiles.kernel == "matrix", atomics=False)]
        if spills is not None and x.spilled_bytes > spills:
            faults.append(f"{x.name} spills {x.spilled_bytes} bytes a thread, and may spill {spills}")
        yield from (f"{text} (rows: {each.rows})" for text in faults)


def layer_spill_budget(target: Target, layer: Layer) -> int | None:
    """None for what the tiles were not chosen for."""
    narrow_loads, wide_addresses = layer.inputs % 8, layer.large and target.vendor == "amd"
    if layer.bits != 4 or narrow_loads or wide_addresses or target.triton != SEARCHED_TRITON:
        return None
    gathers = "uneven" in layer.options or (layer.group_size not in (-1, 16) and layer.group_size % 32)
    return GATHER_SPILLS if gathers and target.vendor == "nvidia" else 0


def _unfit(target: Target, x: Report, multiplies: bool, atomics: bool) -> Iterator[str]:
    """`atomics` says whether the kernel may have those of 32 bits."""
    wanted = _matrix_instructions(target) if multiplies else None
    if x.shared_bytes > target.shared_bytes:
        yield f"{x.name} needs {x.shared_bytes} bytes of shared memory, and there are {target.shared_bytes}"
    if x.tensor_columns > target.tensor_columns:
        yield f"{x.name} needs {x.tensor_columns} columns of tensor memory, and there are {target.tensor_columns}"
    if wanted and not any(re.match(wanted, code) for code in x.loop):
        yield f"{x.name} has no matrix instruction in its loop"
    if x.narrow_atomics:
        yield f"{x.name} has 16-bit atomics"
    if x.atomics and not atomics:
        yield f"{x.name} has atomics: {', '.join(sorted(x.atomics))}"


def cliffs(target: Target, by_call: Mapping[Call, Sequence[Pass]]) -> Iterator[str]:
    """A sentence for each pass that costs too much more at head dim 128 than in the same call at 64."""
    for call, passes in by_call.items():
        held = call.dim == 128 and target.vendor == "amd" and spill_budget(target, call) is not None
        costs = {x.name: x.cost for x in by_call.get(dataclasses.replace(call, dim=64), ())} if held else {}
        for each in passes:
            if each.cost and (base := costs.get(each.name)) and each.cost > CLIFF * base:
                yield f"{each.name} costs {each.cost / base:.2f} times as much at head dim 128 as at 64 ({call})"


def spill_budget(target: Target, call: Call) -> int | None:
    """None for what the tiles were not chosen for."""
    if call.dtype == "float32" or target.triton != SEARCHED_TRITON:
        return None
    if target.vendor == "nvidia":
        return _nvidia_spill_budget(target, call)
    if call.queries:
        return _decode_spill_budget(target, call)
    if set(call.options) - {"packed", "deterministic"} != {"causal"}:
        return None
    budget = SPILLS[amd_family(target.arch)].get(call.dim)
    return budget if budget is None or not call.large else budget + LARGE[amd_family(target.arch)]


def _decode_spill_budget(target: Target, call: Call) -> int | None:
    plain = set(call.options) - {"paged", "append", "deterministic"} == {"causal"}
    searched = call.queries * GROUP <= 16 and call.dim in (64, 128, 256) and not call.large
    return DECODE_SPILLS.get(amd_family(target.arch), {}).get(call.dim, 0) if plain and searched else None


def _nvidia_spill_budget(target: Target, call: Call) -> int | None:
    """The tiles of sm90 were timed, and the fastest are kept even where they spill."""
    if target.arch == "sm90" or call.dim not in NVIDIA_DIMS:
        return None
    if not call.queries:
        return 0 if set(call.options) <= {"causal", "packed", "deterministic"} else None
    plain = set(call.options) - {"paged", "append", "float8"} == {"causal"}
    return 0 if plain and call.dim >= 64 and call.queries <= FEW_QUERIES else None


def _matrix_instructions(target: Target) -> str | None:
    if target.vendor == "nvidia":
        return r"HG?MMA|UTC\w*MMA"
    return "v_mfma" if target.arch.startswith("gfx9") else None if amd_family(target.arch) == "gfx1030" else "v_wmma"
