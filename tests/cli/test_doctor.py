import os
import platform
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import warpwave
from tests.bench.fakes import replace_attention
from warpwave.attn import tuned
from warpwave.bench import machine, runners
from warpwave.cli import doctor
from warpwave.cli.main import main
from warpwave.quant import execute
from warpwave.runtime import tuning
from warpwave.runtime.target import Target, target_of


def lines(text):
    """The text after each line's first word, by that word."""
    return dict(line.split(maxsplit=1) for line in text.splitlines() if line)


def test_it_shows_the_versions_and_checks_each_backend(capsys, backend):
    assert main(["doctor"]) == 0
    shown = lines(out := capsys.readouterr().out)
    assert shown[backend].startswith("ok, error")
    assert re.search(rf"^4-bit +{backend}: ok, error", out, re.M)
    versions = [warpwave.__version__, platform.python_version(), torch.__version__]
    assert [shown["warpwave"], shown["Python"], shown["torch"]] == versions


def test_a_wrong_backend_fails_it(monkeypatch, capsys):
    only_reference(monkeypatch)
    replace_attention(monkeypatch, lambda out: out * 1.05)
    assert main(["doctor"]) == 1
    assert re.match(r"FAILED: \w+ is off by 0\.05", lines(capsys.readouterr().out)["reference"])


def test_it_works_with_no_gpu_and_no_triton():
    code = "import sys; sys.modules['triton'] = None; from warpwave.cli.main import main; sys.exit(main(['doctor']))"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    shown = lines(done.stdout)
    assert shown["GPU"].startswith("none")
    assert shown["reference"].endswith("(the default)")
    assert shown["4-bit"].startswith("reference: ok")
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


def test_a_backend_that_is_wrong_only_in_bf16_fails_it(monkeypatch, capsys):
    only_reference(monkeypatch)
    replace_attention(monkeypatch, lambda out: out * 1.05 if out.dtype == torch.bfloat16 else out)
    assert main(["doctor"]) == 1
    shown = lines(capsys.readouterr().out)
    assert shown["reference"].startswith("ok")
    assert shown["bf16"].startswith("reference: FAILED")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda out, back: out * 1.05 if len(out) == 1 else out, r"out \(1 x 128, \w+\) is off by 0\.05"),
        (lambda out, back: out / 0 if out.dtype == torch.bfloat16 else out, r"bf16\) is not finite"),
        (lambda out, back: out.flip(1) if back else out, r"dx \(\w+\) is off"),
        (lambda out, back: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["one row", "bf16", "gradient", "raises"],
)
def test_a_wrong_4_bit_product_fails_it(monkeypatch, capsys, change, reason):
    only_reference(monkeypatch)
    real = execute.multiply
    monkeypatch.setattr(execute, "multiply", lambda *args: change(real(*args), args[-1]))
    assert main(["doctor"]) == 1
    shown = lines(capsys.readouterr().out)
    assert shown["reference"].startswith("ok")
    assert re.match(f"reference: FAILED: .*{reason}", shown["4-bit"])


def test_its_4_bit_check_runs_the_backend_that_it_names(device, launched):
    pytest.importorskip("triton")
    assert doctor._check_layer("portable", torch.empty(0, device=device).device).status == "ok"
    assert set(launched) >= {"quant_reorder", "quant_matrix", "quant_unpack"}
    assert not any(name.startswith("hopper") for name in launched)


def only_reference(monkeypatch):
    """Spares a test the interpreter's seconds."""

    def decline(case, inputs):
        raise NotImplementedError("left out")

    reference, other = runners.backend_runner("reference"), runners.Runner("other", True, decline)
    monkeypatch.setattr(runners, "backend_runner", lambda name: reference if name == "reference" else other)


def test_it_names_no_user_and_no_home(monkeypatch, capsys):
    def fail(out):
        raise RuntimeError("/home/ada/.triton/x.so and /tmp/torchinductor_ada/y.py do not load")

    only_reference(monkeypatch)
    replace_attention(monkeypatch, fail)
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/mnt/lovelace")
    monkeypatch.setenv("TRITON_SERVER_TOKEN", "lovelace")
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert "~/.triton/x.so and /tmp/torchinductor_USER/y.py" in out
    assert "TRITON_CACHE_DIR=(set)" in out
    assert "lovelace" not in out


def test_it_shows_tuned_tiles_and_a_corrupt_cache(monkeypatch, capsys, tmp_path, device):
    pytest.importorskip("triton")
    monkeypatch.setenv("WARPWAVE_CACHE", str(tmp_path))
    monkeypatch.setenv("WARPWAVE_BACKEND", "portable")
    monkeypatch.setattr(doctor, "_check", lambda device: 0)
    tiles = {"block_q": 32, "block_kv": 16, "warps": 4, "stages": 1}
    tuned.CACHE.store(target_of(torch.device(device)), {"portable float16 64 dq": {"tiles": tiles}})
    main(["doctor"])
    out = capsys.readouterr().out
    assert lines(out)["Tuning"] == "measured for portable float16 64 dq"
    (line,) = [line for line in out.splitlines() if tuned.SOURCE in line]
    assert "fp16, dim 64, portable dq: 32 queries x 16 keys" in line
    tuning.location().write_text("{")
    tuning.forget()
    main(["doctor"])
    assert lines(capsys.readouterr().out)["Tuning"].startswith("the cache is corrupt")


def test_it_describes_each_card_and_its_problems_before_it_runs_anything(monkeypatch, capsys):
    def crash(device):
        raise KeyboardInterrupt

    card = SimpleNamespace(total_memory=32 << 30, warp_size=64, is_integrated=0)
    target = Target("amd", "gfx906", "Instinct MI60", 64, triton=(3, 6))
    answers = {"is_available": True, "device_count": 2, "current_device": 0, "get_arch_list": ["gfx906"]}
    for name, answer in (answers | {"get_device_properties": card}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, answer=answer: answer)
    for module in ("warpwave.bench.survey", "warpwave.bench.machine", "warpwave.runtime.target"):
        monkeypatch.setattr(f"{module}.target_of", lambda device: target)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "9.0.6")
    monkeypatch.setattr(doctor, "_show_plans", crash)
    assert main(["doctor"]) == 130
    shown = lines(capsys.readouterr().out)
    assert shown["cuda:1"] == "Instinct MI60: gfx906, 64 units, 32.0 GiB, waves of 64, 64 KiB of shared memory"
    assert "HSA_OVERRIDE_GFX_VERSION=9.0.6" in shown["Variables"]
    assert "gfx906" in shown["Problem"]
