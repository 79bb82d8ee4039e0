import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import warpwave
from tests.bench.fakes import replace_attention
from warpwave.bench import machine
from warpwave.cli.main import main


def lines(text):
    """The text after each line's first word, by that word."""
    return dict(line.split(maxsplit=1) for line in text.splitlines() if line)


def test_it_shows_the_versions_and_checks_each_backend(capsys, backend):
    assert main(["doctor"]) == 0
    shown = lines(capsys.readouterr().out)
    assert shown[backend].startswith("ok, error")
    versions = [warpwave.__version__, platform.python_version(), torch.__version__]
    assert [shown["warpwave"], shown["Python"], shown["torch"]] == versions


def test_a_wrong_backend_fails_it(monkeypatch, capsys):
    replace_attention(monkeypatch, lambda out: out * 1.05)
    assert main(["doctor"]) == 1
    assert lines(capsys.readouterr().out)["reference"].startswith("FAILED")


def test_it_works_with_no_gpu_and_no_triton():
    code = "import sys; sys.modules['triton'] = None; from warpwave.cli.main import main; sys.exit(main(['doctor']))"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    shown = lines(done.stdout)
    assert shown["GPU"].startswith("none")
    assert shown["reference"].endswith("(the default)")
    assert shown["portable"].startswith("cannot run: ")
    assert shown["hopper"].startswith("cannot run: ")


@pytest.mark.parametrize(
    ("installed", "found"),
    [({}, None), ({"tritonclient": "tritonclient", "pytorch-triton-rocm": "triton"}, "pytorch-triton-rocm")],
)
def test_triton_is_found_under_any_distribution_name(monkeypatch, installed, found):
    distributions = [
        SimpleNamespace(name=name, version="3.6.0", files=[machine.Path(package, "__init__.py")])
        for name, package in installed.items()
    ]
    monkeypatch.setattr(machine.metadata, "distributions", lambda: distributions)
    assert machine.describe_machine(torch.device("cpu"))["triton_distribution"] == found
