import pytest

from tests.bench.fakes import FakeMeter, replace_attention
from warpwave.attn.parallel.total import Total
from warpwave.bench import ring, table
from warpwave.bench.results import Report


def rows_of(meter):
    bench = ring.RingBench(meter, [48], [2, 4], heads=(4, 2), dim=16)
    return [*bench.measured(), *bench.model()]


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
    rows = rows_of(ByRows())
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
    rows = rows_of(FakeMeter())
    assert [row.results["reference"].status for row in rows] == ["ok"] * 2 + ["wrong"] * 4


def test_a_wrong_whole_is_not_the_measure_of_a_ring(monkeypatch):
    replace_attention(monkeypatch, lambda out: out.flip(1))
    assert [row.results["reference"].status for row in rows_of(FakeMeter())] == ["wrong"] * 2
