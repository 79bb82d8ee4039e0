"""Setting up a machine, and the package as a user installs it."""

import functools
import http.server
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from scripts import bootstrap

ROOT = bootstrap.ROOT


def run(*command, cwd=None):
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="describes Linux machines")
@pytest.mark.parametrize(
    ("nvidia_smi", "has_amd", "build"),
    [
        (None, False, "cpu"),
        (None, True, "rocm7.2"),
        ("echo 'Driver Version: 580.1  CUDA Version: 13.0'", True, "cu130"),
        ("echo 'Driver Version: 550.1  CUDA Version: 12.4'", False, "cu126"),
        ("echo 'No devices were found'; exit 6", False, "cpu"),
    ],
)
def test_the_torch_build_suits_the_machine(nvidia_smi, has_amd, build, tmp_path, monkeypatch):
    if nvidia_smi:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("TORCH_BUILD", raising=False)
    monkeypatch.setattr(bootstrap, "ROCM_DEVICE", tmp_path if has_amd else tmp_path / "absent")
    assert bootstrap.choose_build() == build


def test_pips_own_index_stands_in_for_one_out_of_reach_and_says_so(tmp_path, monkeypatch, capsys):
    (tmp_path / "rocm7.2" / "torch").mkdir(parents=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        indexes = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(bootstrap, "TORCH_INDEXES", indexes)
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert bootstrap.torch_arguments("rocm7.2") == [bootstrap.TORCH, "--index-url", f"{indexes}/rocm7.2"]
    assert bootstrap.torch_arguments("rocm7.2") == [bootstrap.TORCH]
    assert "AMD GPU will probably go unused" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is installed only on Linux")
@pytest.mark.parametrize("own_triton", [{}, {"triton-rocm": "3.7.0"}])
def test_an_installed_torch_and_its_triton_are_never_replaced(own_triton, tmp_path, monkeypatch):
    versions = {"torch": "2.12.0+rocm7.2", **own_triton}
    found = {"versions": {**versions, "numpy": "2.0"}, "modules": ["torch", "triton"] if own_triton else ["torch"]}
    installs = []

    def install(_python, _flag, constraints, *wanted):
        with open(constraints) as file:
            installs.append((file.read().split(), wanted[2:]))

    monkeypatch.setattr(bootstrap, "make_environment", lambda folder: folder)
    monkeypatch.setattr(bootstrap, "survey", lambda _: found)
    monkeypatch.setattr(bootstrap, "install", install)
    bootstrap.set_up(tmp_path, "dev")
    pinned = [f"{name}=={version}" for name, version in versions.items()]
    assert installs == [(pinned, () if own_triton else (bootstrap.TRITON,))]


def test_an_old_torch_is_refused_rather_than_upgraded():
    with pytest.raises(SystemExit, match=r"will not replace yours \(2\.9\.1\+cu128\)"):
        bootstrap.require_recent("2.9.1+cu128")


def installed(requirement, folder):
    """The command and the package's folder, in a new environment that borrows this one's torch."""
    python = bootstrap.make_environment(folder / "venv")
    bootstrap.install(python, requirement)
    code = "import torch, warpwave; print(torch.__file__); print(warpwave.__file__)"
    torch_file, our_file = run(python, "-c", code, cwd=folder).splitlines()
    assert torch_file == torch.__file__
    assert our_file.startswith(str(folder / "venv"))
    return python.with_name("warpwave"), Path(our_file).parent


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder).as_posix() for path in paths}


@pytest.mark.slow
def test_a_wheel_holds_the_whole_package_and_runs_the_demonstration(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    command, package = installed(f"{wheel}[models]", tmp_path)
    assert files_in(package) == files_in(ROOT / "src/warpwave")

    out = run(command, "finetune", "--steps", "4", "--length", "128", cwd=tmp_path)
    before, after = re.search(r"held-out loss +([\d.]+) before, ([\d.]+) after", out).groups()
    assert float(after) < float(before) < 5
    assert (tmp_path / "demo-adapter" / "adapter_model.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_an_install_from_git_holds_the_whole_package_and_its_command(tmp_path):
    # pip 23 rejects `name @ URL` when the URL has no host.
    command, package = installed(f"warpwave[models] @ git+file://localhost{ROOT.as_uri()[7:]}", tmp_path)
    assert files_in(package) == set(run("git", "ls-tree", "-r", "--name-only", "HEAD:src/warpwave", cwd=ROOT).split())
    assert "--learning-rate" in run(command, "finetune", "--help", cwd=tmp_path)
