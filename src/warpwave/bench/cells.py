"""Speeds as grids of cells, each a multiple of the fastest peer's, in which a loss is as plain as a win."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from warpwave.bench.chart import tick_of
from warpwave.bench.results import FASTEST, Report, Row

WIN, LOSS = "#2f7fd0", "#e0522d"
FULL_WIN, FULL_LOSS = 2.0, 0.6  # the ratios that take the strongest colour
INCHES_A_LINE = 0.33
COLUMNS_A_PAGE = 14
PEERS = {"cudnn": "cuDNN", "flash": "FlashAttention-2", "gemlite": "GemLite", "bf16": "unpacked bf16"}


class Panel(NamedTuple):
    title: str
    cells: dict[tuple[str, str], float | None]  # by line and column. One that is absent or None was not measured.


def attention(report: Report) -> list[Panel]:
    rows = [row for row in report.rows if row.section == "dense"]
    backends = dict.fromkeys(name for row in rows for name, result in row.results.items() if result.ours)
    dims, panels = sorted({row.case["dim"] for row in rows}), []
    rows.sort(key=lambda row: (row.case["causal"], row.case["length"]))
    for measure in dict.fromkeys(row.measure for row in rows):
        some = [row for row in rows if row.measure == measure]
        lines = [(name, dim, f"{name}, dim {dim}") for name in sorted(backends) for dim in dims]
        cells: dict[tuple[str, str], float | None] = {(line, tick_of(row)): None for *_, line in lines for row in some}
        for name, dim, line in lines:
            cells |= {(line, tick_of(row)): _over_peers(row, name) for row in some if row.case["dim"] == dim}
        panels.append(Panel(f"{measure.capitalize()}, beside {_peers(some)}", cells))
    return panels


def decode(report: Report) -> list[Panel]:
    rows = [row for row in report.rows if row.section == "peers"]
    return _of_default("Batch x length", rows, lambda row: (f"dim {row.case['dim']}", row.label.partition(", ")[2]))


def matmul(report: Report) -> list[Panel]:
    rows = [row for row in report.rows if row.section == "speed"]
    return _of_default("Llama 3", rows, lambda row: (row.measure, f"{row.case['model']}\n{row.case['projection']}"))


def draw(title: str, panels: Sequence[Panel]) -> Figure:
    """The panels, which have the same lines, side by side if they fit a page and otherwise stacked."""
    lines, columns = len(_axis(panels[0], 0)), max(len(_axis(panel, 1)) for panel in panels)
    down, across = (1, len(panels)) if columns * len(panels) <= COLUMNS_A_PAGE else (len(panels), 1)
    size = (max(8.0, 1.6 + 0.72 * columns * across), 0.6 + down * (0.75 + INCHES_A_LINE * lines))
    figure = Figure(figsize=size, dpi=110, layout="constrained")
    for axes, panel in zip(figure.subplots(down, across, squeeze=False, sharey=True).flat, panels, strict=True):
        _draw_panel(axes, panel)
    figure.suptitle(title, fontsize=10.5)
    return figure


def _draw_panel(axes: Axes, panel: Panel) -> None:
    lines, columns = _axis(panel, 0), _axis(panel, 1)
    ratios = [[panel.cells.get((line, column)) for column in columns] for line in lines]
    axes.pcolormesh([[_colour(ratio) for ratio in line] for line in ratios], edgecolors="white", linewidth=1.5)
    for y, line in enumerate(ratios):
        for x, ratio in enumerate(line):
            words, size, ink = ("not timed", 7.5, "#777777") if ratio is None else (f"{ratio:.2f}", 10, "black")
            weight = "bold" if ratio is not None and ratio < 1 else "normal"
            axes.text(x + 0.5, y + 0.5, words, ha="center", va="center", fontsize=size, color=ink, weight=weight)
    axes.set_xticks([x + 0.5 for x in range(len(columns))], columns, fontsize=9)
    axes.set_yticks([y + 0.5 for y in range(len(lines))], lines, fontsize=9)
    axes.set_ylim(len(lines), 0)
    axes.set_title(panel.title, fontsize=9.5, loc="left")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _colour(ratio: float | None) -> tuple[float, float, float, float]:
    """The least loss is already tinted."""
    if ratio is None:
        return to_rgba("#f1f1f1")
    colour, full = (LOSS, FULL_LOSS) if ratio < 1 else (WIN, FULL_WIN)
    return to_rgba(colour, 0.25 + 0.5 * min(1, math.log(ratio) / math.log(full)))


def _axis(panel: Panel, index: int) -> list[str]:
    return list(dict.fromkeys(place[index] for place in panel.cells))


def _of_default(title: str, rows: Sequence[Row], place: Callable[[Row], tuple[str, str]]) -> list[Panel]:
    cells = {place(row): _over_peers(row, "warpwave") for row in rows}
    return [Panel(f"{title}, beside {_peers(rows)}", cells)] if rows else []


def _over_peers(row: Row, name: str) -> float | None:
    return row.speed_over(name, row.values(ours=False))


def _peers(rows: Sequence[Row]) -> str:
    """Those that ran, without their forms."""
    names = dict.fromkeys(name.split()[0] for row in rows for name in row.values(ours=False) if name != FASTEST)
    return " and ".join(", ".join(PEERS.get(name, name) for name in names).rsplit(", ", 1)) or "no peer"
