"""A report's attention speeds as a picture: every case and every runner, on axes that start at zero."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from warpwave.bench.results import CHARTED_SECTIONS, Report, Row

STYLES = {
    "hopper": ("warpwave hopper", "#0b5cad"),
    "portable": ("warpwave portable", "#74b3e8"),
    "reference": ("warpwave reference", "#c6def3"),
    "2 stages": ("warpwave portable, 2 stages", "#3f8fd2"),
    "cudnn": ("PyTorch cuDNN", "#e08a1e"),
    "flash": ("PyTorch FlashAttention-2", "#a3a3a3"),
    "efficient": ("PyTorch memory-efficient", "#e08a1e"),
}


def draw(report: Report) -> Figure:
    """A row of panels for each head dim, and a column for each pass. The report must have a row to show."""
    if report.benchmark == "mods":
        return _draw_ratios(report)
    rows = [row for row in report.rows if row.section in CHARTED_SECTIONS]
    report, dims = replace(report, rows=rows), sorted({row.case["dim"] for row in rows}, reverse=True)
    columns = {(row.section, row.measure): row for row in rows}
    panels = [
        [[row for row in rows if (row.section, row.measure) == column and row.case["dim"] == dim] for column in columns]
        for dim in dims
    ]
    widths = [max(map(len, column)) for column in zip(*panels, strict=True)]
    figure = Figure(figsize=(max(8, 0.85 * sum(widths)), 1 + 3 * len(dims)), dpi=130, layout="constrained")
    grid = figure.subplots(len(dims), len(columns), squeeze=False, sharey=True, width_ratios=widths)
    legend: dict[str, Artist] = {}
    for dim, line, line_panels in zip(dims, grid, panels, strict=True):
        line[0].set_ylabel("TFLOP/s")
        for (section, measure), axes, panel in zip(columns, line, line_panels, strict=True):
            title = measure if section == "dense" else f"{section}, {measure}"
            axes.set_title(f"Dim {dim}: {title.replace('+', ' + ')}", fontsize=10.5, loc="left")
            _draw_panel(axes, panel)
            if not panel:
                axes.text(0.5, 0.5, "not timed", ha="center", color="#777777", transform=axes.transAxes)
            handles, labels = axes.get_legend_handles_labels()
            legend.update(zip(labels, handles, strict=True))
    return _finish(figure, report, "Attention speed, higher is better", legend)


def _draw_ratios(report: Report) -> Figure:
    """A row of panels for each section, and a column for each pass: our speed over the best peer's."""
    sections = dict.fromkeys(row.section for row in report.rows)
    labels = [list(dict.fromkeys(row.label for row in report.rows if row.section == name)) for name in sections]
    heights = [len(x) for x in labels]
    figure = Figure(figsize=(11, 1.4 + 0.3 * sum(heights) + 0.35 * len(heights)), dpi=110, layout="constrained")
    grid = figure.subplots(len(sections), 2, squeeze=False, sharex=True, sharey="row", height_ratios=heights)
    legend: dict[str, Artist] = {}
    for section, cases, line in zip(sections, labels, grid, strict=True):
        for measure, axes in zip(("forward", "backward"), line, strict=True):
            rows = [row for row in report.rows if (row.section, row.measure) == (section, measure)]
            if not rows:
                continue
            axes.set_title(f"{section}: {measure}, against {', '.join(rows[0].rivals())}", fontsize=10, loc="left")
            _draw_ratio_panel(axes, rows)
            handles, names = axes.get_legend_handles_labels()
            legend.update(zip(names, handles, strict=True))
        line[0].set_yticks(range(len(cases)), cases, fontsize=8.5)
        line[0].set_ylim(len(cases) - 0.5, -0.5)
    for axes in grid.flat:
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    return _finish(figure, report, "Speed as a multiple of the peer's, higher is better", legend)


def _draw_ratio_panel(axes: Axes, rows: Sequence[Row]) -> None:
    peers = [max(row.values(ours=False).values(), default=None) for row in rows]
    ratios = [
        {name: value / peer for name, value in row.values(ours=True).items() if peer}
        for row, peer in zip(rows, peers, strict=True)
    ]
    for name, width, bars in _side_by_side(ratios):
        label, colour = STYLES[name]
        drawn = axes.barh(list(bars), list(bars.values()), width, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.2f", fontsize=7, padding=2, color="#333333")
    axes.axvline(1, color="#e08a1e", linewidth=1)
    axes.margins(x=0.08)


def _side_by_side(values: Sequence[dict[str, float]]) -> Iterator[tuple[str, float, dict[float, float]]]:
    """Each runner's name, the width of its bars, and its values by where their bars stand."""
    names = [name for name in STYLES if any(name in cell for cell in values)]
    for place, name in enumerate(names):
        width = 0.84 / len(names)
        shift = (place - (len(names) - 1) / 2) * width
        yield name, width, {i + shift: cell[name] for i, cell in enumerate(values) if name in cell}


def _finish(figure: Figure, report: Report, title: str, legend: dict[str, Artist]) -> Figure:
    figure.suptitle(f"{title}\n{setting_of(report)}", fontsize=11.5)
    if labels := [label for label, _ in STYLES.values() if label in legend]:
        figure.legend([legend[x] for x in labels], labels, loc="outside lower center", ncols=len(labels), frameon=False)
    return figure


def setting_of(report: Report) -> str:
    machine = report.machine
    dtype = next(row.case["dtype"] for row in report.rows if "dtype" in row.case)
    return f"{machine['gpu']}, {dtype}, torch {machine['torch']}, Triton {machine['triton']}"


def png(figure: Figure, **metadata: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata=metadata)
    return buffer.getvalue()


def _draw_panel(axes: Axes, rows: Sequence[Row]) -> None:
    for name, width, bars in _side_by_side([row.values(ours=True) | row.values(ours=False) for row in rows]):
        label, colour = STYLES[name]
        drawn = axes.bar(list(bars), list(bars.values()), width, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.0f", fontsize=7.5, rotation=90, padding=2, color="#333333")
    axes.set_xticks(range(len(rows)), [tick_of(row) for row in rows], fontsize=9)
    axes.margins(x=0.02, y=0.13)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.grid(axis="y", color="#e8e8e8")
    axes.set_axisbelow(True)


def tick_of(row: Row) -> str:
    length = row.case.get("length")
    size = row.case["draw"] if length is None else f"{length // 1024}k" if length % 1024 == 0 else str(length)
    return f"{size}\ncausal" if row.case["causal"] else size
