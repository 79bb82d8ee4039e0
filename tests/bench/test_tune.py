"""The search, with made-up times; the check, in the interpreter; and the workers, as real processes."""

import contextlib
import os
import random
import signal
import time

import pytest
import torch

import warpwave as ww
from tests.bench.fakes import FakeMeter
from warpwave.attn import overrides, tuned
from warpwave.attn.tuning import AMD_TARGETS, NVIDIA_TARGETS, Tiles, portable_table
from warpwave.bench.tune import progress, search, session, trials
from warpwave.bench.tune.frontier import Frontier, bare
from warpwave.bench.tune.trials import Shape, Trial, Verdict, Workload
from warpwave.bench.tune.workers import Lost, Workers
from warpwave.runtime import queues, tuning
from warpwave.runtime.target import Target

pytest.importorskip("triton")
SMALL = Shape(1, 37, 2, 1)
FAST, SECOND = Tiles(128, 32, 4, 1), Tiles(64, 32, 4, 2)  # Each is one step from SHIPPED.
SHIPPED = Tiles(64, 32, 4, 1, source="shipped")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPWAVE_CACHE", str(tmp_path))
    yield
    tuning.forget()


@pytest.fixture
def workload(device):
    return Workload(torch.empty(0, device=device).device, "float16", 16, SMALL, SMALL)


class InProcess:
    """Stands in for `Workers`."""

    def __init__(self, judge):
        self.judge, self.tasks = judge, []

    free = property(lambda self: 3 - len(self.tasks))
    busy = property(lambda self: len(self.tasks))

    def submit(self, task):
        self.tasks.append(task)

    def collect(self, seconds):
        task = self.tasks.pop(0)
        return [(task, self.judge(task))]

    def abandon(self):
        self.tasks.clear()


@pytest.fixture
def tune(workload, monkeypatch):
    """Tunes with made-up times and verdicts, and returns the cache's tiles by pass."""
    monkeypatch.setattr(Workload, "shipped", lambda self: dict.fromkeys(tuned.PASSES, SHIPPED))

    def tune(seconds_of, judge=lambda trial: Verdict("right"), passes=("forward",), seconds=60):
        monkeypatch.setattr(session, "Clock", lambda meter, workload: lambda trial: [seconds_of(trial)])
        session.tune(workload, passes, seconds, InProcess(judge), None)
        return cached(workload)

    return tune


def cached(workload):
    return {key.split()[-1]: bare(tiles) for key, tiles in tuned.CACHE.read(workload.target).entries.items()}


def planted(trial):
    return {FAST: 0.5, SECOND: 0.8}.get(trial.tiles, 1.0)


def test_it_walks_to_the_fastest_tiles_and_calls_then_take_them(tune, workload, capsys):
    best = Tiles(256, 16, 8, 3)

    def distance(trial):
        return 1 + sum(abs(a - b) / (a + b) for a, b in zip(trial.tiles[:4], best[:4], strict=True))

    assert tune(distance, passes=tuned.PASSES) == dict.fromkeys(tuned.PASSES, best)
    x = workload.inputs(SMALL).q
    assert ww.explain(x, x, x, backend="portable").tiles["dq"] == best._replace(source=tuned.SOURCE)
    assert "256 queries x 16 keys" in capsys.readouterr().out


def test_the_fastest_candidate_loses_if_its_results_are_wrong(tune, monkeypatch, capsys):
    def attention(*args, real=ww.attention, **options):
        out = real(*args, **options)
        if overrides._pinned.get("forward") == FAST:
            out = out.index_fill(-3, torch.tensor([36], device=out.device), 0)  # As if the ragged row were not stored.
        return out

    def judge(trial):
        for_real = trial.tiles in (FAST, SECOND) and trial.form == trials.CAUSAL and not trial.full_size
        return trials.judge(trial) if for_real else Verdict("right")

    monkeypatch.setattr(ww, "attention", attention)
    assert tune(planted, judge) == {"forward": SECOND}
    assert ", 1 wrong" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("answer", "counted"), [(Lost("its process died"), "1 failed"), (Verdict("too large", "..."), "1 too large")]
)
def test_a_candidate_that_cannot_run_is_counted_and_never_timed(tune, capsys, answer, counted):
    timed = set()
    found = tune(lambda x: timed.add(x.tiles) or planted(x), lambda x: answer if x.tiles == FAST else Verdict("right"))
    assert found == {"forward": SECOND}
    assert FAST not in timed
    assert counted in capsys.readouterr().out


@pytest.mark.parametrize("where", [*((form, False) for form in tuned.FORMS[1:]), (trials.CAUSAL, True)], ids=str)
def test_a_leader_must_be_right_in_every_form_and_at_full_size(tune, where):
    def judge(trial):
        return Verdict("wrong" if trial.tiles == FAST and (trial.form, trial.full_size) == where else "right")

    assert tune(planted, judge) == {"forward": SECOND}


def test_noise_alone_never_displaces_the_shipped_tiles(tune, capsys):
    rng = random.Random(0)
    for _ in range(10):
        assert tune(lambda trial: rng.gauss(1, 0.02)) == {}
    assert "the shipped tiles stay" in capsys.readouterr().out


def test_a_gain_must_be_steady_and_cost_no_form():
    assert search.confirmed([[1.1, 1.1]] * 6) == pytest.approx(1.1)
    assert search.confirmed([[1.01, 1.01]] * 6) is None
    assert search.confirmed([[1.1, 1.1]] * 5 + [[0.99, 0.99]]) is None
    assert search.confirmed([[1.5, 0.95]] * 6) is None


def test_a_short_run_keeps_an_earlier_winner_while_it_still_wins(tune):
    assert tune(planted) == {"forward": FAST}
    assert tune(planted, seconds=0) == {"forward": FAST}
    assert tune(lambda trial: 1.0, seconds=0) == {}


def test_it_stops_exploring_when_time_is_up(tune, monkeypatch):
    judged = []
    monkeypatch.setattr(search, "time", type("Clock", (), {"monotonic": staticmethod(lambda: 4.0 * len(judged))}))
    tune(lambda trial: 1.0, lambda trial: judged.append(trial) or Verdict("right"), seconds=8)
    assert 2 <= len([trial for trial in judged if trial.tiles != SHIPPED]) <= 4


def test_ctrl_c_keeps_the_passes_that_are_finished(tune, workload):
    def seconds_of(trial):
        if trial.name == "dq" and trial.form != trials.CAUSAL:
            raise KeyboardInterrupt
        return planted(trial)

    with pytest.raises(KeyboardInterrupt):
        tune(seconds_of, passes=tuned.PASSES)
    assert cached(workload) == {"forward": FAST}


def test_nothing_is_saved_if_the_shipped_tiles_are_wrong(tune):
    with pytest.raises(NotImplementedError, match=r"shipped tiles do not work here.*dq is off"):
        tune(planted, lambda trial: Verdict("wrong", "dq is off"))
    assert not tuning.location().exists()


@pytest.mark.parametrize("arch", ["sm90", *NVIDIA_TARGETS, *AMD_TARGETS])
def test_every_shipped_tile_has_neighbours_that_suit_its_gpu(arch):
    target = Target("amd" if arch.startswith("gfx") else "nvidia", arch, arch)
    for dim in (32, 64, 80, 128, 256, 512):
        for name, shipped in portable_table(target, "float16").tiles(dim).items():
            offered = list(iter(Frontier(name, shipped, dim, target).take, None))
            assert len(set(offered)) == len(offered) >= 3, (dim, name)
            assert any(x.waves_per_eu for x in offered) == (target.vendor == "amd")
            assert any(x.mfma for x in offered) == arch.startswith("gfx9")
            assert any(x.twice for x in offered) == (name != "forward")
            assert any(x.chunk for x in offered)


@pytest.mark.parametrize("form", tuned.FORMS[4:], ids=str)
def test_the_check_and_the_clock_run_the_tiles_that_they_are_given(workload, form, monkeypatch):
    from warpwave.attn.portable import launches

    seen, dkdv = [], launches.dkdv
    monkeypatch.setattr(launches, "dkdv", lambda problem, plan, *rest: seen.append(plan) or dkdv(problem, plan, *rest))
    monkeypatch.setattr(queues, "compile_ahead", lambda *args: None)  # On a GPU that makes the launch once more.
    trial, meter = Trial(workload, "dkdv", Tiles(64, 32, 4, 1), form), FakeMeter()
    assert trials.judge(trial) == Verdict("right")
    trials.Clock(meter, workload)(trial)
    assert [plan.tiles["dkdv"] for plan in seen] == [trial.tiles] * 2
    assert len(meter.timed[0]) == 3  # The gradients.


def test_a_worker_that_dies_raises_or_hangs_costs_only_its_task():
    def answer(task):
        workers.submit(task)
        while not (ended := workers.collect(0.05)):
            pass
        return ended[0][1]

    with contextlib.closing(Workers(eval, 1, patience=60)) as workers:
        pid = answer("__import__('os').getpid()")
        os.kill(pid, signal.SIGINT)  # Ctrl-C is the parent's to handle.
        assert answer("__import__('os').getpid()") == pid
        assert answer("__import__('os')._exit(9)") == Lost("its process died with status 9")
        assert answer("1 / 0") == Lost("ZeroDivisionError: division by zero")
        pid = answer("__import__('os').getpid()")
        workers._patience, start = 0.2, time.monotonic()
        assert answer("__import__('time').sleep(99)") == Lost("no answer in 0.2 s")
        assert time.monotonic() - start < 30
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_suits_a_terminal_and_a_log(terminal, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    line = progress.Progress()
    line.show("first")
    line.show("2nd")
    line.clear()
    assert capsys.readouterr().err == ("\rfirst\r2nd  \r   \r" if terminal else "first\n")
