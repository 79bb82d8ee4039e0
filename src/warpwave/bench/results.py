"""What a benchmark finds, and its JSON form."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Literal

FORMAT_VERSION = 1
FASTEST = "fastest"
"""A peer that stands for the best of the others in its row."""
CHARTED_SECTIONS = ("dense", "packed")
"""Those of `bench attention` that its chart shows."""


@dataclass
class Result:
    """How one runner did in one row. It has a `value` if its status is "ok", and otherwise a `reason`."""

    ours: bool
    status: Literal["ok", "skipped", "wrong", "failed"] = "ok"
    value: float | None = None
    error: float | None = None  # What the check measured.
    default: bool = False
    reason: str | None = None


@dataclass
class Row:
    """One quantity of one case, for each runner. `label` is `case` in words."""

    section: str
    label: str
    case: dict[str, Any]
    measure: str
    unit: str
    results: dict[str, Result]

    def values(self, *, ours: bool) -> dict[str, float]:
        return {name: r.value for name, r in self.results.items() if r.ours == ours and r.value is not None}

    def default(self) -> str:
        """The backend that warpwave chose, or "" if it was not measured."""
        return next((name for name, r in self.results.items() if r.ours and r.default), "")

    def speed_over(self, name: str, others: Iterable[str]) -> float | None:
        """How many times faster `name` is than the fastest of those `others` that ran. None if nothing compares."""
        values = self.values(ours=True) | self.values(ours=False)
        ratios = [values[name] / values[other] for other in others if name in values and other in values]
        return min((ratio if higher_is_better(self.unit) else 1 / ratio for ratio in ratios), default=None)

    def rivals(self) -> list[str]:
        """The peers that ratios are taken against."""
        return [FASTEST] if FASTEST in self.results else [name for name, r in self.results.items() if not r.ours]


@dataclass
class Report:
    benchmark: str
    command: str
    date: str
    machine: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # Why a section stopped early.

    def faults(self) -> list[str]:
        """What makes this run a failure. Losing to a peer does not, and nor does anything a peer did."""
        faults = [f"section {section} stopped: {reason}" for section, reason in self.failures.items()]
        for row in self.rows:
            for name, result in row.results.items():
                if result.ours and result.status in ("wrong", "failed"):
                    faults.append(f"{name}, {row.section}, {row.label}: {result.status}: {result.reason}")
        if not faults and not any(row.values(ours=True) for row in self.rows):
            faults.append("none of the chosen backends can run these cases here")
        return list(dict.fromkeys(faults))

    def means(self) -> list[dict[str, Any]]:
        """The geometric mean of ours / peer, over the cases that both ran.

        Those of `bench mods` span the head dims, and have a backend "default" where cases differ in theirs.
        """
        ratios, mods = defaultdict(list), self.benchmark == "mods"
        mixed = self._sections_of_mixed_defaults() if mods else set()
        for row in self.rows:
            backends, peers, dim = row.values(ours=True), row.values(ours=False), None if mods else row.case.get("dim")
            if row.section in mixed and row.default() in backends:
                backends["default"] = backends[row.default()]
            for (backend, ours), peer in product(backends.items(), filter(peers.__contains__, row.rivals())):
                ratios[row.section, dim, row.measure, row.unit, backend, peer].append(ours / peers[peer])
        keys = ("section", "dim", "measure", "unit", "backend", "peer")
        return [
            dict(zip(keys, key, strict=True), ratio=statistics.geometric_mean(r), worst=_worst(r, key[3]), cases=len(r))
            for key, r in ratios.items()
        ]

    def _sections_of_mixed_defaults(self) -> set[str]:
        defaults = {(row.section, row.default()) for row in self.rows if row.default()}
        return {section for section, count in Counter(section for section, _ in defaults).items() if count > 1}

    def to_json(self) -> str:
        document = {"format_version": FORMAT_VERSION, **asdict(self), "means": self.means()}
        return json.dumps(document, indent=1, allow_nan=False) + "\n"


def read_report(path: str | Path) -> Report:
    """Load the JSON that a benchmark wrote. Raises ValueError for any other file, or another format version."""
    try:
        document = json.loads(Path(path).read_bytes())
        version = document["format_version"]
        if version == FORMAT_VERSION:
            rows = [_read_row(**row) for row in document["rows"]]
            head = {key: document[key] for key in ("benchmark", "command", "date", "machine", "failures")}
            return Report(rows=rows, **head)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a warpwave benchmark report ({type(error).__name__}: {error})") from error
    raise ValueError(f"{path} has format version {version!r}, and this warpwave reads version {FORMAT_VERSION}")


def fastest_peer(results: dict[str, Result]) -> Result:
    values = [result.value for result in results.values() if not result.ours and result.value is not None]
    return Result(False, value=max(values)) if values else Result(False, "skipped", reason="no peer could run")


def higher_is_better(unit: str) -> bool:
    """Rates are better high; times, sizes and counts are better low."""
    return unit.endswith("/s")


def one_line(text: str, limit: int = 600) -> str:
    """`text` on one line. A long one keeps both ends, since a compiler puts its verdict last."""
    text = " ".join(text.split())
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def _worst(ratios: list[float], unit: str) -> float:
    return min(ratios) if higher_is_better(unit) else max(ratios)


def _read_row(results: dict[str, dict[str, Any]], **rest: Any) -> Row:
    return Row(results={name: Result(**result) for name, result in results.items()}, **rest)
