import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import warpwave as ww
from tests.bench.fakes import TINY_GRID, FakeMeter, replace_attention
from warpwave.bench.attention import fresh, sections, warm
from warpwave.bench.attention.grid import Grid
from warpwave.bench.attention.sections import AttentionBench
from warpwave.bench.results import Report, Result
from warpwave.cli.bench import TARGET_SECTIONS

CPU = torch.device("cpu")


class SizeMeter(FakeMeter):
    """A call takes a microsecond for each element of its first result."""

    def device_seconds(self, work, calls=None):
        got = work()
        return [1e-6 * (got[0] if isinstance(got, tuple) else got).numel()]


@pytest.fixture
def bench():
    return AttentionBench(FakeMeter(), ["reference"], TINY_GRID)


@pytest.fixture
def one_sequence():
    return AttentionBench(SizeMeter(), ["reference"], replace(TINY_GRID, tokens=16))


@pytest.fixture
def calls(monkeypatch):
    """The shapes of q, k and v, their type and the `backend=` of each call of `ww.attention`."""
    real, calls = ww.attention, []

    def noting(*qkv, **options):
        calls.append((*(tuple(x.shape) for x in qkv), qkv[0].dtype, options.get("backend")))
        return real(*qkv, **options)

    monkeypatch.setattr(ww, "attention", noting)
    return calls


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
    monkeypatch.setattr(sections, "draw_lengths", lambda draw, tokens: (70, 9, 130))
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
    (batches, lengths), (new_batches, new_lengths) = (zip(*sweep, strict=True) for sweep in sections.SWEEPS.values())
    assert not set(lengths) & set(new_lengths)
    assert set(batches) & set(new_batches) <= {1, 2}


def test_compiles_are_counted_for_each_sweep(bench, monkeypatch):
    knobs = pytest.importorskip("triton").knobs
    monkeypatch.setattr(sections, "SWEEPS", {"first sweep": ((1, 8), (3, 20)), "second sweep": ((2, 9),)})
    replace_attention(monkeypatch, lambda out: knobs.compilation.listener(cache_hit=False) or out)
    bench.backends.append("hopper")
    rows = list(bench.compiles())
    assert [row.results["reference"].value for row in rows] == [2, 1, 2, 1]
    assert [row.case["packed"] for row in rows] == [False, False, True, True]
    assert {row.results["hopper"].status for row in rows} == {"skipped"}


@pytest.mark.parametrize(("section", "backend"), [("dense", "reference"), ("packed", "reference"), ("host", None)])
def test_even_the_default_backend_is_forced_unless_host_time_is_measured(bench, calls, section, backend):
    next(bench.section(section))
    assert {call[-1] for call in calls} == {backend}


def test_an_odd_dim_is_timed_beside_the_next_power_of_two_and_two_pieces_beside_the_peers_too(one_sequence):
    rows = [row for row in one_sequence.section("odd-dims") if (row.measure, row.case["causal"]) == ("forward", True)]
    times = {row.case["dim"]: (row.results["reference"].value, row.results["power of 2"].value) for row in rows}
    padded = {40: 64, 72: 128, 80: 128, 96: 128, 160: 256, 192: 256}
    assert times == {dim: pytest.approx((16 * dim, 16 * power)) for dim, power in padded.items()}
    assert [row.case["dim"] for row in rows if "flash" in row.values(ours=False)] == [96, 192]
    assert {row.unit for row in rows} == {"us"}


def shapes(length, heads, kv_heads, dim, v_dim, dtype=torch.bfloat16):
    return (1, length, heads, dim), (1, length, kv_heads, dim), (1, length, kv_heads, v_dim), dtype, "reference"


@pytest.mark.parametrize(
    ("section", "case", "base"),
    [
        ("v-dim", shapes(16, 1, 1, 192, 128), shapes(16, 1, 1, 256, 256)),
        ("grouped", shapes(16, 32, 8, 64, 64), shapes(16, 32, 32, 64, 64)),
        ("fp16", shapes(16, 1, 1, 64, 64, torch.float16), shapes(16, 1, 1, 64, 64)),
        ("edge", shapes(17, 1, 1, 64, 64), shapes(16, 1, 1, 64, 64)),
    ],
)
def test_a_case_and_its_base_are_checked_and_then_take_turns(one_sequence, calls, section, case, base):
    one_sequence.backends.append("portable")  # Only the first is held against itself.
    row = next(one_sequence.section(section))
    assert calls == [case, base] + [case, base, base, case] * 2
    assert [(x.ours, x.status) for x in row.results.values()] == [(True, "ok"), (False, "ok")]


def test_a_length_past_the_edge_is_credited_with_its_own_work(bench):
    row = next(bench.section("edge"))
    assert row.speed_over("reference", ["plain"]) == pytest.approx(17**2 / 16**2)


def test_a_wrong_base_is_our_fault_and_is_not_timed(one_sequence, monkeypatch):
    replace_attention(monkeypatch, lambda out: out * 1.05 if out.dtype == torch.bfloat16 else out)
    row = next(one_sequence.section("fp16"))
    assert (row.results["reference"].status, row.results["plain"].value) == ("ok", None)
    (fault,) = Report("attention", "", "", {}, [row]).faults()
    assert fault.startswith("plain, fp16, dim 64, length 16: wrong")


def test_a_backend_that_refuses_an_odd_dim_is_listed_and_no_other_stands_in(one_sequence, calls):
    one_sequence.backends.insert(0, "hopper")
    row = next(one_sequence.section("v-dim"))
    assert {name: x.status for name, x in row.results.items()} == {"hopper": "skipped", "power of 2": "skipped"}
    assert "H100" in row.results["hopper"].reason
    assert {call[-1] for call in calls} == {"hopper"}


def test_the_large_batch_has_a_row_for_each_dim_with_every_backend():
    bench = AttentionBench(SizeMeter(), ["hopper", "reference"], TINY_GRID)
    rows = list(bench.large())[:4]
    assert [(row.measure, row.case["dim"]) for row in rows] == [
        (measure, dim) for measure in ("forward", "backward") for dim in (64, 128)
    ]
    assert {(row.case["batch"], row.case["heads"], *row.results) for row in rows} == {(2, 3, "hopper", "reference")}
    speeds = [row.results["reference"].value for row in rows]
    assert speeds == pytest.approx([64e-6, 64e-6, 160e-6, 160e-6])  # 4 x length operations for each element


def test_only_long_cases_take_fewer_calls_a_turn(bench, monkeypatch):
    turns = []
    monkeypatch.setattr(bench.meter, "device_seconds", lambda work, calls: turns.append(calls) or [1.0])
    monkeypatch.setattr(sections, "LONG_FLOPS", TINY_GRID.trials("dense")[0].case.flops)
    list(bench.dense())
    assert turns == [2] * 16 + [5] * 16  # The causal case has half the work.


def test_the_blas_is_checked_and_then_timed(bench, monkeypatch):
    (row,) = bench.blas()
    assert row.values(ours=False) == {"torch.mm": pytest.approx(2 * 64**3 / 1e6)}
    assert {x.dtype for x in bench.meter.timed} == {torch.bfloat16}
    bench.meter.timed.clear()
    monkeypatch.setattr(torch, "mm", lambda a, b: b @ a)
    (row,) = bench.blas()
    assert (row.results["torch.mm"].status, bench.meter.timed) == ("wrong", [])


def test_a_first_call_is_timed_before_anything_else_runs_and_counts_only_if_right(monkeypatch, calls):
    class Counting(FakeMeter):
        def wall_seconds(self, work):
            before = len(calls)
            assert len(work()) == 4
            return [100.0 * before + len(calls)]

    monkeypatch.setattr(fresh, "meter_of", lambda device: Counting())
    call = fresh.FirstCall("reference", *TINY_GRID.first_calls(), CPU)
    assert fresh.measure(call).value == 1
    assert fresh.measure(call._replace(backend="hopper")).status == "skipped"
    replace_attention(monkeypatch, lambda out: out * 1.05)
    result = fresh.measure(call)
    assert (result.status, result.value) == ("wrong", None)


def test_each_first_call_has_new_workers_and_an_empty_cache_and_a_lost_one_is_a_failure(monkeypatch):
    groups, caches = [], []

    class Here:
        def __init__(self, function, count, patience):
            self.function, self.busy = function, []
            groups.append(count)

        def submit(self, task):
            self.busy.append(task)

        def collect(self, seconds):
            task = self.busy.pop()
            return [(task, fresh.Lost("died") if task[0][:2] == ("hopper", cases[1]) else self.function(task))]

        def close(self):
            groups.append("closed")

    def measure(call):
        caches.append(cache := Path(os.environ["TRITON_CACHE_DIR"]))
        assert not any(cache.iterdir())
        (cache / "kernel").touch()
        return Result(True, value=call.case.dim)

    monkeypatch.setenv("TRITON_CACHE_DIR", "the user's")
    monkeypatch.setattr(fresh, "Workers", Here)
    monkeypatch.setattr(fresh, "measure", measure)
    grid = replace(TINY_GRID, dims=(16, 32))
    cases = grid.first_calls()
    rows = list(AttentionBench(FakeMeter(), ["hopper", "portable"], grid, jobs=3).section("first-call"))
    assert [row.values(ours=True) for row in rows] == [{"hopper": 16, "portable": 16}, {"portable": 32}]
    assert rows[1].results["hopper"] == Result(True, "failed", reason="died")
    assert groups == [3, "closed", 1, "closed"]
    assert len(set(caches)) == 3
    assert not any(cache.exists() for cache in caches)


@pytest.mark.slow
def test_a_first_call_runs_in_a_real_process_and_leaves_this_ones_cache_alone(bench):
    before = os.environ.get("TRITON_CACHE_DIR")
    (row,) = bench.first_call()
    assert row.results["reference"].value > 0
    assert os.environ.get("TRITON_CACHE_DIR") == before


def test_every_kind_of_kernel_that_is_timed_is_compiled_ahead_once():
    def kind(backend, case):
        return backend, case.dim, case.v_dim, case.kv_heads, case.causal, case.dtype

    bench = AttentionBench(FakeMeter(), ["hopper", "portable"], Grid())
    kinds = [kind(task.backend, task.case) for task in warm.tasks_of(bench, TARGET_SECTIONS)]
    timed = {
        kind("hopper", case) for name in TARGET_SECTIONS for trial in Grid().trials(name) for case in trial if case
    }
    timed |= {kind("portable", trial.case) for trial in Grid().trials("dense")}
    assert (set(kinds), len(kinds)) == (timed, len(timed))
    assert warm.tasks_of(bench, ["first-call", "compiles", "blas"]) == []


def test_compiling_ahead_runs_both_passes_on_the_named_backend(bench, calls, monkeypatch):
    gradients = []
    replace_attention(monkeypatch, lambda out: out.register_hook(gradients.append) and out)
    monkeypatch.setattr(warm, "run_ahead", lambda run, tasks, jobs: list(map(run, tasks)))
    bench.backends.append("hopper")  # Its refusal stops nothing.
    warm.warm(bench, ["dense", "packed"])
    assert sorted(call[0] for call in calls if call[-1] == "reference") == [(2, 256, 2, 16)] * 2 + [(512, 2, 16)] * 2
    assert len(gradients) == 4
