from collections import Counter
from itertools import pairwise

import pytest
import torch

from tests.bench.fakes import FakeMeter
from warpwave.bench import meter
from warpwave.bench.meter import Meter, take_turns
from warpwave.runtime.target import Target


@pytest.mark.parametrize("names", ["a", "ab", "abc", "abcde"])
def test_everyone_goes_first_equally_often(names):
    order = []
    take_turns({name: lambda name=name: order.append(name) or [1.0] for name in names}, rounds=4)
    firsts = Counter(order[:: len(names)])
    assert set(firsts) == set(names)
    assert len(set(firsts.values())) == 1
    assert firsts.total() >= 4


@pytest.mark.parametrize("names", ["abc", "abcd", "abcde", "abcdef"])
def test_no_one_always_follows_the_same_contender(names):
    order = []
    take_turns({name: lambda name=name: order.append(name) or [1.0] for name in names}, rounds=1)
    rounds = [order[start : start + len(names)] for start in range(0, len(order), len(names))]
    assert all(sorted(one) == list(names) for one in rounds)
    followed = Counter(pair for one in rounds for pair in pairwise(one))
    assert max(followed.values()) == 1 + len(names) % 2


def test_one_slow_sample_does_not_move_the_result():
    samples = iter([[900.0, 2.0], [2.0, 2.0]])
    assert take_turns({"a": lambda: next(samples)}, rounds=2) == {"a": 2.0}
    assert take_turns({}) == {}


@pytest.mark.parametrize(("slow_turns", "arch", "tick"), [(0, "sm90", 1), (1, "gfx942", 1), (1, "gfx1100", 20)])
def test_the_device_clock_times_the_work_but_not_the_flush_or_the_host(monkeypatch, slow_turns, arch, tick):
    log = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            log.append("event")

        def query(self):
            return log.count("wait") < slow_turns and log.count("work") == 3

        def elapsed_time(self, end):
            assert log[-1] == "wait"
            return 3.0

    monkeypatch.setattr(meter, "FLUSH_BYTES", 16)
    monkeypatch.setattr(meter, "target_of", lambda device: Target("", arch, arch))
    monkeypatch.setattr(torch.Tensor, "zero_", lambda self: log.append("flush"))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: log.append(cycles))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: log.append("wait"))
    assert Meter.device_seconds(FakeMeter(), lambda: log.append("work")) == [0.003] * meter.CALLS_A_TURN
    turn = [*["flush", "event", "work", "event"] * meter.CALLS_A_TURN, "wait"]
    assert log == [step for cycles in meter.HEAD_START_CYCLES[: slow_turns + 1] for step in (cycles // tick, *turn)]


@pytest.mark.parametrize(("clock", "seconds"), [(Meter.host_seconds, 1), (Meter.wall_seconds, 1001)])
def test_only_the_wall_clock_waits_for_the_gpu(monkeypatch, clock, seconds):
    spent = []
    monkeypatch.setattr(meter.time, "perf_counter", lambda: sum(spent))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: spent.append(1000))
    assert clock(FakeMeter(), lambda: spent.append(1)) == [seconds]


def test_a_compile_is_counted_even_from_the_disk_cache(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = tmp_path / "empty.ttir"
    source.write_text("module {\n  tt.func public @empty() {\n    tt.return\n  }\n}\n")

    def work():
        for _ in range(2):
            triton.compile(str(source), target=GPUTarget("cuda", 80, 32))

    assert FakeMeter().compiles(work) == 2
    assert triton.knobs.compilation.listener is None


@pytest.mark.gpu
def test_the_memory_gauge_sees_a_passing_allocation():
    before, peak = Meter().memory_bytes(lambda: torch.empty(1 << 26, dtype=torch.int8, device="cuda"))
    assert 1 << 26 <= peak - before < 1 << 27
