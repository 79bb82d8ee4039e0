"""`warpwave bench charts`: the pictures of a folder of reports, such as those in the README."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from matplotlib.figure import Figure

from warpwave.bench import cells, chart
from warpwave.bench.results import CHARTED_SECTIONS, Report, Row, read_report
from warpwave.runtime.files import write_together

# By benchmark: the sections that are drawn, the picture's subject, and its panels.
GRIDS = {
    "attention": (CHARTED_SECTIONS, "Attention", cells.attention),
    "decode": (("peers",), "Decoding", cells.decode),
    "matmul": (("speed",), "4-bit products", cells.matmul),
}


def draw_folder(folder: Path) -> list[Path]:
    """Write the pictures beside the reports. Each one's metadata has a digest of the rows that it was drawn from."""
    reports = {path: read_report(path) for path in sorted(folder.iterdir()) if path.suffix == ".json"}
    pictures: dict[Path, bytes] = {}
    for benchmark in GRIDS:
        if report := _joined(benchmark, reports):
            digest = hashlib.sha256(json.dumps(list(map(asdict, report.rows))).encode()).hexdigest()
            pictures |= {folder / name: chart.png(figure, Source=digest) for name, figure in _figures(report)}
    if not pictures:
        raise ValueError(f"{folder} has no speeds from bench {', '.join(GRIDS)}, so there is nothing to draw")
    write_together(pictures)
    return list(pictures)


def _figures(report: Report) -> Iterator[tuple[str, Figure]]:
    _, subject, panels_of = GRIDS[report.benchmark]
    if report.benchmark == "attention":
        yield "attention.png", chart.draw(report)
    if panels := panels_of(report):
        title = f"{subject}: our speed over the fastest peer's. Orange cells lose\n{chart.setting_of(report)}"
        yield f"{report.benchmark}-cells.png", cells.draw(title, panels)


def _joined(benchmark: str, reports: dict[Path, Report]) -> Report | None:
    """The rows to draw from every run of the benchmark. Runs must share their setting, and no case."""
    parts = {}
    for path, report in reports.items():
        rows = [row for row in report.rows if report.benchmark == benchmark and row.section in GRIDS[benchmark][0]]
        if rows:
            parts[path] = replace(report, rows=rows)
    if not parts:
        return None
    first = next(iter(parts))
    seen: dict[tuple[str, str, str], tuple[Path, Row]] = {}
    for path, report in parts.items():
        if (theirs := chart.setting_of(report)) != (ours := chart.setting_of(parts[first])):
            raise ValueError(f"one chart cannot show both {first} ({ours}) and {path} ({theirs}); move one away")
        for row in report.rows:
            other, _ = seen.setdefault((row.section, row.label, row.measure), (path, row))
            if other != path:
                raise ValueError(f"{other} and {path} both have {row.section}, {row.label}; move the older away")
    return replace(parts[first], rows=[row for _, row in seen.values()])
