import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import warpwave as ww
from tests.bench.fakes import FakeMeter
from warpwave.attn import overrides, tuned
from warpwave.cli import tune
from warpwave.cli.main import main
from warpwave.runtime import tuning
from warpwave.runtime.target import target_of


def test_with_no_gpu_it_says_so_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["tune"]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "needs a GPU" in err


def test_it_offers_every_pass():
    assert tune.PASSES == tuned.PASSES


@pytest.mark.slow
def test_the_whole_command_with_real_workers_and_a_made_up_clock(tmp_path, monkeypatch, capsys):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("for the interpreter")
    from warpwave.bench.tune import session, trials

    class Meter(FakeMeter):
        def device_seconds(self, work):
            return [1 / overrides._pinned["forward"].block_q]

    small = trials.Shape(1, 37, 2, 1)
    monkeypatch.setenv("WARPWAVE_CACHE", str(tmp_path))
    monkeypatch.setattr(tune, "_meter", Meter)
    monkeypatch.setattr(session, "timed_shape", lambda length, target: small)
    real = session.tune
    monkeypatch.setattr(session, "tune", lambda x, *rest, **how: real(replace(x, checked=small), *rest, **how))
    flags = "--dims 16 --dtypes fp16 --passes forward --seconds 2 --jobs 1"
    assert main(["tune", *flags.split()]) == 0, capsys.readouterr()
    (tiles,) = tuned.CACHE.read(target_of(torch.device("cpu"))).entries.values()
    assert tiles.block_q >= 128
    assert "as fast as" in capsys.readouterr().out


@pytest.mark.slow
def test_a_tile_that_fits_only_with_fewer_stages_is_too_large():
    pytest.importorskip("triton")
    code = """
import torch
from warpwave.attn.tuning import Tiles
from warpwave.bench.tune.trials import Shape, Trial, Workload, judge
from warpwave.runtime.offline import compiling_for

small = Shape(1, 37, 2, 1)
with compiling_for("sm86"):
    workload = Workload(torch.device("cpu"), "float16", 128, small, small)
    print([judge(Trial(workload, "forward", Tiles(64, 128, 4, stages))).status for stages in (1, 3)])
"""
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout == "['wrong', 'too large']\n", done.stderr  # Kernels that are only compiled write nothing.


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_gpu_it_beats_poor_tiles_and_saves_the_winner(tmp_path, monkeypatch, capsys):
    from warpwave.attn.tuning import Tiles
    from warpwave.bench.tune.trials import Workload

    shipped = Workload.shipped
    monkeypatch.setattr(Workload, "shipped", lambda self: shipped(self) | {"forward": Tiles(16, 16, 4, 1)})
    monkeypatch.setenv("WARPWAVE_CACHE", str(tmp_path))
    flags = "--dims 64 --dtypes fp16 --passes forward --length 2048 --seconds 10"
    assert main(["tune", *flags.split()]) == 0, capsys.readouterr()
    x = torch.randn(2, 300, 4, 64, dtype=torch.float16, device="cuda")
    assert tuned.CACHE.read(target_of(x.device)).entries.keys() == {"portable float16 64 forward"}
    assert ww.explain(x, x, x, causal=True, backend="portable").tiles["forward"].source == tuned.SOURCE
    ours, exact = (ww.attention(x, x, x, causal=True, backend=name) for name in ("portable", "reference"))
    torch.testing.assert_close(ours, exact, atol=4e-3, rtol=4e-3)
    tuning.forget()
