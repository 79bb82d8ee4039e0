import pytest

from tests.bench.fakes import FakeMeter
from warpwave.attn.parallel.total import Total
from warpwave.bench import ring, table
from warpwave.bench.results import Report

TINY = {"lengths": [48], "ranks": [2, 4], "heads": (4, 2), "dim": 16}


@pytest.fixture(autouse=True)
def reference_backend(monkeypatch):
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")


def test_the_model_takes_measured_times_and_the_bytes_really_sent(monkeypatch):
    class ByRows(FakeMeter):
        def wall_seconds(self, work):
            found = work()
            return [3.0 * found[0].shape[1] if isinstance(found, tuple) else 1.0 * found.shape[1]]

    keys = 12 * 2 * 16 * 2 * 2  # The bytes of a shard of k and v among 4 ranks. Their gradients have twice that.
    monkeypatch.setattr(ring, "LINKS", {"slow": keys / 6, "instant": 1e30})
    rows = list(ring.ring_rows(ByRows(), **TINY))
    values = {(row.label, row.measure): [x.value for x in row.results.values()] for row in rows}
    assert values["48 tokens", "backward"] == [144e3]
    assert values["48 tokens, 4 ranks", "forward"] == [12e3, 12e3]
    forward, backward = [6, 6, 6, 3], [6, 9, 18, 12, 12]  # The longer of each step's work and its transfer.
    assert values["48 tokens, 4 ranks", "full overlap"] == pytest.approx([192 / sum(forward + backward), 4])
    assert values["48 tokens, 4 ranks", "no overlap"] == pytest.approx([192 / (48 + 6 * (3 + 3 + 2 * 3)), 4])
    assert values["48 tokens, 2 ranks", "full overlap"] == pytest.approx([192 / (12 + 12 + 12 + 36 + 27), 2])
    assert all(("a model" in row.section) == (row.unit == "x") for row in rows)
    report = Report("ring", "warpwave bench ring", "today", {}, rows)
    assert not report.faults()
    assert "a model, not measured" in table.render(report)


@pytest.mark.parametrize("fault", ["merge", "sums"])
def test_a_wrong_ring_is_neither_timed_nor_modelled(fault, monkeypatch):
    if fault == "merge":
        real = Total.add
        monkeypatch.setattr(Total, "add", lambda self, rows, out, lse: real(self, rows, out, lse * 0))
    else:
        monkeypatch.setattr("warpwave.attn.parallel.ring._move_into", lambda sums, found: None)
    rows = list(ring.ring_rows(FakeMeter(), **TINY))
    assert [row.results["reference"].status for row in rows] == ["ok"] * 2 + ["wrong"] * 4


@pytest.mark.parametrize("ranks", [1, 5])
def test_sizes_that_make_no_ring_are_refused_before_any_work(ranks):
    with pytest.raises(ValueError, match=f"48 tokens on {ranks} ranks"):
        next(ring.ring_rows(None, [48], [2, ranks]))
