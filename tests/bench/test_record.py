import json
import sys
from pathlib import Path

import pytest
import torch

from warpwave.bench.record import record
from warpwave.bench.results import Result, Row, read_report


def row(length, ours, peer, unit="TFLOP/s"):
    """A number stands for a good result with that value."""
    results = {
        name: value if isinstance(value, Result) else Result(name == "hopper", value=value, default=name == "hopper")
        for name, value in (("hopper", ours), ("cudnn", peer))
    }
    case = {"dim": 128, "length": length, "causal": False, "dtype": "bfloat16"}
    return Row("dense", f"length {length}", case, "forward", unit, results)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Records the given sections, with matplotlib absent."""
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    return lambda **sections: record("attention", "the command", sections, torch.device("cpu"), tmp_path)


def test_the_files_hold_what_was_measured_and_printed(run, tmp_path, capsys):
    rows = [row(1024, 800.0, 100.0), row(4096, 100.0, 200.0)]
    assert run(dense=lambda: rows) == 0
    report = read_report(tmp_path / "attention.json")
    assert (report.rows, report.command, report.machine["torch"]) == (rows, "the command", torch.__version__)
    (mean,) = json.loads((tmp_path / "attention.json").read_text())["means"]
    assert (mean["ratio"], mean["worst"], mean["cases"]) == (pytest.approx(2), 0.5, 2)
    table = (tmp_path / "attention.md").read_text()
    assert "| length 4096 | forward | TFLOP/s | 100* | 200 | 0.50 |" in " ".join(table.split())
    assert capsys.readouterr().out.startswith(table)


def test_the_worst_time_is_the_highest(run, tmp_path):
    run(dense=lambda: [row(1024, 8.0, 1.0, "us"), row(4096, 1.0, 2.0, "us")])
    assert read_report(tmp_path / "attention.json").means()[0]["worst"] == 8


def test_a_row_is_printed_and_saved_before_the_next_is_measured(run, tmp_path, capsys):
    def section():
        yield row(1024, 1.0, 1.0)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(dense=section)
    assert "length 1024" in capsys.readouterr().out
    assert len(read_report(tmp_path / "attention.json").rows) == 1


def test_a_failing_section_fails_the_run_and_loses_nothing_else(run, tmp_path, capsys):
    def section():
        yield row(1024, 1.0, 1.0)
        raise RuntimeError("out of\nmemory")

    assert run(first=section, second=lambda: [row(4096, 1.0, 1.0)]) == 1
    report = read_report(tmp_path / "attention.json")
    assert (len(report.rows), report.failures) == (2, {"first": "RuntimeError: out of memory"})
    assert "out of memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ours", "peer", "status"),
    [
        (Result(True, "wrong", reason="because"), 1.0, 1),
        (Result(True, "failed", reason="because"), 1.0, 1),
        (Result(True, "skipped", reason="because"), 1.0, 0),
        (1.0, Result(False, "wrong", reason="because"), 0),
    ],
)
def test_only_our_own_faults_fail_the_run(run, tmp_path, ours, peer, status):
    assert run(dense=lambda: [row(1024, 1.0, 1.0), row(4096, ours, peer)]) == status
    assert "(dense, length 4096): because" in (tmp_path / "attention.md").read_text()


def test_without_matplotlib_it_says_so_and_leaves_no_stale_chart(run, tmp_path, capsys):
    for name in ("attention.png", "attention-cells.png"):
        (tmp_path / name).write_bytes(b"old")
    run(dense=lambda: [row(1024, 1.0, 1.0)])
    assert "needs matplotlib" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["attention.json", "attention.md"]


def test_the_chart_has_a_bar_for_every_value_won_or_lost(tmp_path):
    pytest.importorskip("matplotlib")
    from warpwave.bench import chart

    rows = [row(1024, 800.0, 100.0), row(4096, 150.0, 200.0), row(8192, Result(True, "wrong", reason="because"), 50.0)]
    record("attention", "the command", {"dense": lambda: rows}, torch.device("cpu"), tmp_path)
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")
    (axes,) = chart.draw(read_report(tmp_path / "attention.json")).axes
    assert [bar.get_height() for bar in axes.patches] == [800, 150, 100, 200, 50]
    assert axes.get_ylim()[0] == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 2}', "format version 2"),
        ('{"format_version": 1}', "not a warpwave benchmark report"),
        ("[]", "not a warpwave benchmark report"),
        ("{", "not a warpwave benchmark report"),
    ],
)
def test_the_reader_refuses_other_files(tmp_path, text, message):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_report(tmp_path / "other.json")


@pytest.mark.parametrize("name", ["attention", "attention-costs", "mods", "step"])
def test_the_published_reports_still_open(name):
    report = read_report(Path(__file__).parents[2] / "docs" / "results" / f"{name}.json")
    assert report.rows
    results = [result for row in report.rows for result in row.results.values()]
    assert all(result.status == "ok" or (result.status == "skipped" and not result.ours) for result in results)
