"""Run a benchmark's sections, printing each row as it arrives and keeping the files up to date."""

import datetime
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch

from warpwave.bench import table
from warpwave.bench.machine import describe_machine
from warpwave.bench.results import CHARTED_SECTIONS, Report, Row, one_line
from warpwave.runtime.files import write_atomically, write_together

Section = Callable[[], Iterable[Row]]


def record(benchmark: str, command: str, sections: Mapping[str, Section], device: torch.device, folder: Path) -> int:
    """Write `benchmark`.json, .md and, for training speeds, .png in `folder`. Returns the exit status."""
    folder.mkdir(parents=True, exist_ok=True)
    report = Report(benchmark, command, datetime.date.today().isoformat(), describe_machine(device))
    json, markdown, picture = (folder / f"{benchmark}.{suffix}" for suffix in ("json", "md", "png"))

    def save() -> None:
        for stale in (picture, folder / f"{benchmark}-cells.png"):  # An earlier run's must not pass for this one's.
            stale.unlink(missing_ok=True)
        write_together({json: report.to_json(), markdown: table.render(report)})

    print(table.heading(report), flush=True)
    for row in _surviving(sections, report.failures):
        print(table.row_lines(row, report.rows[-1] if report.rows else None), flush=True)
        report.rows.append(row)
        save()  # A kernel that hangs or kills the process then loses only its own row.
    save()
    print(table.summary(report), f"\nWrote {json} and {markdown}", sep="\n", flush=True)
    if any(benchmark == "mods" or row.section in CHARTED_SECTIONS for row in report.rows):
        _save_chart(report, picture)
    faults = report.faults()
    for fault in faults:
        print(f"warpwave bench: {fault}", file=sys.stderr)
    return 1 if faults else 0


def _surviving(sections: Mapping[str, Section], failures: dict[str, str]) -> Iterator[Row]:
    """Every section's rows. One that raises is noted in `failures`, and the next still runs."""
    for name, section in sections.items():
        try:
            yield from section()
        except Exception as error:
            failures[name] = one_line(f"{type(error).__name__}: {error}")


def _save_chart(report: Report, path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("No chart: it needs matplotlib, which warpwave's 'bench' extra brings")
        return
    from warpwave.bench import chart

    write_atomically(path, chart.png(chart.draw(report)))
    print(f"Wrote {path}")
