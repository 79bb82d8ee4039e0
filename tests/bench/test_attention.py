import pytest
import torch

from tests.bench.fakes import FakeMeter, replace_attention
from warpwave.bench import attention
from warpwave.bench.attention import AttentionBench


@pytest.fixture
def bench():
    return AttentionBench(FakeMeter(), ["reference"], [16], [64], torch.bfloat16, tokens=128, width=32)


def test_dense_turns_time_into_flops_for_each_pass(bench):
    rows = list(bench.dense())
    forward = 4 * 2 * 2 * 64**2 * 16 / 1e6  # Batch 2 and 2 heads, in one microsecond.
    assert [(row.case["causal"], row.measure) for row in rows] == [
        (causal, measure) for causal in (False, True) for measure in ("forward", "backward")
    ]
    for name in ("reference", "flash"):
        speeds = [row.results[name].value for row in rows]
        assert speeds == pytest.approx([forward, 2.5 * forward, forward / 2, 1.25 * forward])
    assert rows[0].results["reference"].default


def test_the_timed_backward_gives_all_three_gradients(bench):
    list(bench.dense())
    assert [x.numel() for x in bench.meter.timed[-1]] == [128 * 32] * 3


def test_what_cannot_run_is_listed_with_its_reason(bench):
    bench.backends.append("hopper")
    row = next(bench.dense())
    peer = "efficient" if torch.version.hip else "cudnn"
    for name in ("hopper", peer):
        assert (row.results[name].status, row.results[name].value) == ("skipped", None)
        assert row.results[name].reason


def test_a_wrong_result_is_never_timed(bench, monkeypatch):
    outputs = []
    replace_attention(monkeypatch, lambda out: outputs.append(out) or out * 1.05)
    rows = list(bench.dense())
    assert len(outputs) == 2  # The check of each case, and nothing more.
    assert {(row.results["reference"].status, row.results["reference"].value) for row in rows} == {("wrong", None)}
    assert all(row.results["flash"].value for row in rows)


def test_packed_counts_the_work_of_each_sequence(bench, monkeypatch):
    monkeypatch.setattr(attention, "draw_lengths", lambda draw, tokens: (70, 9, 130))
    rows = list(bench.packed())
    work = 3.5 * 4 * 32 * (70**2 + 9**2 + 130**2) / 1e6
    assert [row.results["reference"].value for row in rows] == pytest.approx([work, work, work / 2, work / 2])
    assert rows[0].case["lengths"] == [70, 9, 130]


def test_host_time_is_taken_without_and_with_gradients(bench):
    rows = bench.host()
    for measure, recorded in (("forward, no grad", False), ("forward", True)):
        bench.meter.timed.clear()
        row = next(rows)
        assert (row.measure, row.results["sdpa"].value, row.results["reference"].value) == (measure, 1, 1)
        assert {out.requires_grad for out in bench.meter.timed} == {recorded}
        assert torch.is_grad_enabled()
    assert next(rows).measure == "forward+backward"
    assert len(bench.meter.timed[-1]) == 4


def test_memory_is_what_the_call_adds_at_doubling_lengths(bench):
    rows = list(bench.memory())
    assert [row.case["length"] for row in rows] == [128, 256, 512]
    assert rows[-1].values(ours=True) | rows[-1].values(ours=False) == {"reference": 2048, "flash": 2048}


def test_the_second_sweep_has_only_new_lengths_and_batch_sizes_besides_one_and_two():
    (batches, lengths), (new_batches, new_lengths) = (zip(*sweep, strict=True) for sweep in attention.SWEEPS.values())
    assert not set(lengths) & set(new_lengths)
    assert set(batches) & set(new_batches) <= {1, 2}


def test_compiles_are_counted_for_each_sweep(bench, monkeypatch):
    knobs = pytest.importorskip("triton").knobs
    monkeypatch.setattr(attention, "SWEEPS", {"first sweep": ((1, 8), (3, 20)), "second sweep": ((2, 9),)})
    replace_attention(monkeypatch, lambda out: knobs.compilation.listener(cache_hit=False) or out)
    bench.backends.append("hopper")
    rows = list(bench.compiles())
    assert [row.results["reference"].value for row in rows] == [2, 1, 2, 1]
    assert [row.case["packed"] for row in rows] == [False, False, True, True]
    assert {row.results["hopper"].status for row in rows} == {"skipped"}
