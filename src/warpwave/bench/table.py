"""A report as Markdown, padded so that it reads in a terminal too and can be printed a row at a time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from warpwave.bench.attention import targets as attention
from warpwave.bench.decode import targets as decode
from warpwave.bench.finetune import targets as finetune
from warpwave.bench.generate import targets as generate
from warpwave.bench.matmul import targets as matmul
from warpwave.bench.results import Report, Result, Row, higher_is_better

TARGETS_TITLE = "Targets for an H100"
LEGEND = (
    "`*` marks the default backend. A ratio is ours / peer, so above 1 is better for a rate and below 1 for a time or a"
    " size.\nThe `vs` columns are for the first of our backends that ran."
)


def render(report: Report) -> str:
    rows = [row_lines(row, previous) for previous, row in zip([None, *report.rows], report.rows, strict=False)]
    return "\n".join([heading(report), *rows, summary(report)]) + "\n"


def heading(report: Report) -> str:
    machine = ", ".join(f"{key} {value}" for key, value in report.machine.items() if value is not None)
    return f"# warpwave bench {report.benchmark}\n\n`{report.command}`, {report.date}\n\n{machine}\n\n{LEGEND}"


def row_lines(row: Row, previous: Row | None) -> str:
    """The row, under a new header if it opens a section or has other runners."""
    peers = row.rivals()
    ours, theirs = next(iter(row.values(ours=True).values()), None), row.values(ours=False)
    ratios = [f"{ours / theirs[peer]:.2f}" if ours is not None and peer in theirs else "-" for peer in peers]
    names = ["case", "measure", "unit", *row.results, *(f"vs {peer}" for peer in peers)]
    widths = [34, 16, 8, *(max(8, len(name)) for name in names[3:])]
    line = _line([row.label, row.measure, row.unit, *map(_cell, row.results.values()), *ratios], widths, 3)
    if previous is not None and (previous.section, [*previous.results]) == (row.section, [*row.results]):
        return line
    return f"\n## {row.section}\n\n{_header(names, widths, 3)}\n{line}"


def summary(report: Report) -> str:
    """The geometric means, the reason for everything that was not measured, and any targets."""
    lines = []
    if means := [mean for mean in report.means() if mean["cases"] > 1]:
        names = ["section", "dim", "measure", "backend", "peer", "better", "ratio", "worst", "cases"]
        widths = [13, 3, 16, 9, 10, 6, 5, 5, 5]
        lines += ["", "## Geometric means", "", _header(names, widths, 6)]
        for mean in means:
            cells = mean | {
                "better": "higher" if higher_is_better(mean["unit"]) else "lower",
                "dim": mean["dim"] or "all",
            }
            cells |= {key: f"{mean[key]:.3f}" for key in ("ratio", "worst")}
            lines.append(_line([str(cells[name]) for name in names], widths, 6))
    missing = defaultdict(list)
    for row in report.rows:
        for name, result in row.results.items():
            if result.status != "ok":
                missing[name, result.status, result.reason].append(row)
    if missing or report.failures:
        lines += ["", "## Not measured", ""]
    for (name, status, reason), rows in missing.items():
        cases = list(dict.fromkeys(f"{row.section}, {row.label}" for row in rows))
        more = f", and {len(cases) - 1} more" if len(cases) > 1 else ""
        lines.append(f"- {name}, {status} ({cases[0]}{more}): {reason}")
    lines += [f"- the rest of {section}: {reason}" for section, reason in report.failures.items()]
    if report.benchmark == "attention":
        lines += _table(TARGETS_TITLE, attention.COLUMNS, attention.verdicts(report.rows), 3)
    if report.benchmark == "decode":
        lines += _table(TARGETS_TITLE, decode.COLUMNS, decode.verdicts(report.rows), 3)
    if report.benchmark == "matmul":
        lines += _table("Rates on the default backend", matmul.RATE_COLUMNS, matmul.rates(report.rows), 2)
        lines += _table(TARGETS_TITLE, matmul.COLUMNS, matmul.verdicts(report.rows), 2)
    if report.benchmark == "generate":
        lines += _table(TARGETS_TITLE, generate.COLUMNS, generate.verdicts(report.rows), 2)
    if report.benchmark == "finetune":
        lines += _table(TARGETS_TITLE, finetune.COLUMNS, finetune.verdicts(report.rows), 2)
    return "\n".join(lines)


def _table(title: str, columns: Mapping[str, int], rows: Iterable[Sequence[str]], words: int) -> list[str]:
    """Nothing if there are no rows. `columns` gives the width of each."""
    widths = list(columns.values())
    lines = [_line(cells, widths, words) for cells in rows]
    return ["", f"## {title}", "", _header(list(columns), widths, words), *lines] if lines else []


def _cell(result: Result) -> str:
    if result.value is None:
        return result.status
    digits = 0 if result.value >= 100 or isinstance(result.value, int) else 1 if result.value >= 20 else 3
    return f"{result.value:.{digits}f}{'*' if result.default else ' '}"


def _header(names: Sequence[str], widths: Sequence[int], words: int) -> str:
    rules = ["-" * width if i < words else "-" * (width - 1) + ":" for i, width in enumerate(widths)]
    return f"{_line(names, widths, words)}\n{_line(rules, widths, words)}"


def _line(cells: Sequence[str], widths: Sequence[int], words: int) -> str:
    """The first `words` cells are aligned left, and the numbers after them right."""
    padded = [cell.ljust(widths[i]) if i < words else cell.rjust(widths[i]) for i, cell in enumerate(cells)]
    return f"| {' | '.join(padded)} |"
