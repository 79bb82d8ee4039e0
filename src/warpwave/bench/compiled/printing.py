"""The tables that `warpwave compile` prints."""

from collections.abc import Iterator, Sequence

from warpwave.bench.compiled import budgets
from warpwave.bench.compiled.calls import Call, Layer
from warpwave.bench.compiled.passes import Pass
from warpwave.bench.compiled.products import Kernel
from warpwave.runtime import versions
from warpwave.runtime.offline import Report
from warpwave.runtime.target import Target


def launches(passes: Sequence[Pass]) -> Iterator[tuple[str, Report]]:
    """Each launch, under a name of its own."""
    for each in passes:
        for number, report in enumerate(each.reports, 1):
            yield (f"{each.name}.{number}" if len(each.reports) > 1 else each.name), report


def render(target: Target, call: Call, passes: Sequence[Pass]) -> str:
    lines = _table(target, str(call), budgets.spill_budget(target, call), [*launches(passes)])
    for each in passes:
        if each.tiles:
            cost = f"; {each.cost:.0f} instructions a MFLOP" if each.cost else ""
            if each.cost_of_a_key:
                cost = f"; {each.tiles.resident} programs a unit; {each.cost_of_a_key:.1f} instructions a key"
            stages = each.reports[0].stages if each.name.startswith("portable") else each.tiles.stages
            lines.append(f"  {each.name}: {each.tiles._replace(stages=stages)} ({each.tiles.source}){cost}")
    return "\n".join(lines)


def render_layer(target: Target, layer: Layer, kernels: Sequence[Kernel]) -> str:
    named = [(each.label, each.report) for each in kernels]
    lines = _table(target, str(layer), budgets.layer_spill_budget(target, layer), named)
    for each in kernels:
        if tiles := each.tiles:
            cost = f"; {each.cost(target):.1f} instructions a weight" if target.vendor == "amd" else ""
            shape = f"{tiles.rows} x {tiles.outputs} outputs, {tiles.warps} warps, {tiles.resident} to a unit"
            lines.append(f"  {each.label}: rows {each.rows}, in tiles of {shape}{cost}")
    return "\n".join(lines)


def _table(target: Target, subject: str, spills: int | None, named: Sequence[tuple[str, Report]]) -> list[str]:
    assert target.triton is not None
    shared = "LDS" if target.vendor == "amd" else "shared"
    limits = f"{shared} {target.shared_bytes // 1024} KiB" + ("" if spills is None else f", spills {spills} B")
    limits += f", {target.tensor_columns} columns of tensor memory" if target.tensor_columns else ""
    columns = ["columns"] if target.tensor_columns else []
    rows = [("kernel", "matrix instruction", "registers", "spills", shared, *columns, "loop")]
    for name, x in named:
        sizes = (f"{x.spilled_bytes} B", f"{x.shared_bytes / 1024:.1f} KiB", *(str(x.tensor_columns) for _ in columns))
        rows.append((name, x.matrix or "none", str(x.registers), *sizes, str(len(x.loop) or "-")))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{target.arch}, Triton {versions.dotted(target.triton)}: {subject}. Budget: {limits}."]
    for row in rows:
        cells = (cell.rjust(n) if i > 1 else cell.ljust(n) for i, (cell, n) in enumerate(zip(row, widths, strict=True)))
        lines.append("  " + "  ".join(cells))
    return lines
