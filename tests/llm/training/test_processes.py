"""Runs under torchrun. Starting processes is slow, so one set of them does everything in `worker.py`."""

import json
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.compat.quantised.tiny import quantise
from tests.llm.tiny import save_model, sentences
from tests.llm.training.runs import assert_same_gradients, finished, gradients, python, results, train
from warpwave.cli.main import main
from warpwave.llm.settings import PARALLELS
from warpwave.llm.training import checkpoint
from warpwave.llm.training.output import CHECKPOINT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs gloo on the loopback, and POSIX signals")


class Job(NamedTuple):
    device: str
    size: int
    folder: Path
    ended: tuple[int, str, str]

    def seen(self, mode):
        return [json.loads((self.folder / mode / f"{rank}.json").read_text()) for rank in range(self.size)]


@pytest.mark.parametrize(
    ("device", "size"),
    [pytest.param("cpu", 2, id="two-on-gloo"), pytest.param("cuda", 1, id="one-on-nccl", marks=pytest.mark.gpu)],
)
def test_processes_train_as_one_does(device, size, tmp_path, monkeypatch):
    """One test, so that pytest-xdist does not start the processes again for each promise."""
    if device == "cpu":
        monkeypatch.setenv("WARPWAVE_BACKEND", "reference")
    # With one head of keys, a packed layer would have a single strip, and FSDP would pad it to two.
    llama, packed = save_model(tmp_path / "llama"), save_model(tmp_path / "packed", num_key_value_heads=2)
    quantise(AutoModelForCausalLM.from_pretrained(packed), packed, "gptq")
    save_model(tmp_path / "gpt2", "gpt2")
    (tmp_path / "data.txt").write_text("\n".join(sentences()), encoding="utf-8")
    with python(Path(__file__).with_name("worker.py"), tmp_path, device, device=device, processes=size) as torchrun:
        alone = [gradients(model, tmp_path / f"{model.name} alone", device, batch=4) for model in (llama, packed)]
        out, err = torchrun.communicate(timeout=480)
    job = Job(device, size, tmp_path, (torchrun.returncode, out, err))
    assert all((tmp_path / "fsdp" / f"{rank}.json").exists() for rank in range(size)), err
    assert "holds all its logits" not in err

    for mode in PARALLELS:
        assert_the_gradients_and_losses_are_those_of_one(job, mode, *alone)
        assert_a_signal_to_one_process_stops_all_and_they_resume_to_the_same_bits(job, mode)
        first, *others = job.seen(mode)
        assert f"processes      {size}, with {mode.upper()} over {'gloo' if others else 'nccl'}" in first["lines"]
        assert any(line.startswith("patched") and "loss" in line for line in first["lines"])
        assert all(seen["lines"] == [] for seen in others)
        assert all("do not agree on the data" in seen["other data"] for seen in others)
    assert_fsdp_loads_on_the_host_and_keeps_only_its_part(job)
    assert_the_command_speaks_once_and_one_failure_ends_all(job)


def assert_the_gradients_and_losses_are_those_of_one(job, mode, floats, packed):
    exact = job.device == "cpu"
    for rank, seen in enumerate(job.seen(mode)):
        got = load_file(job.folder / mode / f"{rank}.safetensors")
        if exact:
            assert_same_gradients(got.pop("bf16"), packed[1], exact=False)
        assert got.keys() >= {"plain", "accumulated", "packed, recomputed"}
        for name, ours in got.items():
            report, wanted = packed if name.startswith("packed") else floats
            assert_same_gradients(ours, wanted, exact)
            losses = [report.loss_before, *report.losses, report.loss_after]
            assert seen[name]["losses"] == pytest.approx(losses, abs=1e-5 if exact else 5e-2)
    for name, (report, _) in (("plain", floats), ("packed, recomputed", packed)):
        ours, theirs = (folder / "adapter_model.safetensors" for folder in (job.folder / mode / name, report.output))
        torch.testing.assert_close(load_file(ours), load_file(theirs), rtol=0, atol=1e-4 if exact else 5e-3)
        assert results(ours.parent)["adapter_config.json"] == results(theirs.parent)["adapter_config.json"]


def assert_a_signal_to_one_process_stops_all_and_they_resume_to_the_same_bits(job, mode):
    assert [seen["stopped"] for seen in job.seen(mode)] == ["143"] * job.size
    assert job.seen(mode)[0]["resumed steps"] == [3]
    assert results(job.folder / mode / "resumed") == results(job.folder / mode / "unbroken")


def assert_fsdp_loads_on_the_host_and_keeps_only_its_part(job):
    for whole, part in zip(job.seen("ddp"), job.seen("fsdp"), strict=True):
        for name in ("plain", "packed, recomputed"):
            assert (whole[name]["loaded"], whole[name]["device"]) == (job.device, job.device)
            assert (part[name]["loaded"], part[name]["device"]) == ("cpu", job.device)
            assert part[name]["bytes"] * job.size == whole[name]["bytes"]


def assert_the_command_speaks_once_and_one_failure_ends_all(job):
    status, out, err = job.ended
    assert (out.count("\nstep 3/3"), out.count("\nheld-out loss"), out.count("\ndata ")) == (1, 1, 2), out
    assert status != 0
    (line,) = [line for line in err.splitlines() if line.startswith("warpwave")]
    assert line.startswith("warpwave finetune: error: out of GPU memory; lower --length (64)")
    assert "]: Traceback" not in err  # As torch marks a process's own.
    assert len(checkpoint.read(job.folder / "failed" / CHECKPOINT).progress.losses) == 1


@pytest.mark.slow
def test_torchrun_itself_is_stopped_and_the_command_resumes_to_the_same_bits(tmp_path):
    """Three processes, since the order of a sum matters only from three on."""
    model, data = save_model(tmp_path / "model", "gpt2"), tmp_path / "data.txt"
    data.write_text("\n".join(sentences()), encoding="utf-8")
    command = ["finetune", str(model), str(data), "--length", "16", "--steps", "20", "--output"]
    with python("-m", "warpwave", *command, tmp_path / "broken", device="cpu", processes=3) as torchrun:
        assert any(line.startswith("step 1/20") for line in torchrun.stdout), torchrun.stderr.read()
        torchrun.send_signal(signal.SIGTERM)
        assert torchrun.communicate(timeout=100)[0].count("add --resume to go on") == 1
    with pytest.raises(ValueError, match="the number of processes was 3, not 1"):
        train(model, tmp_path / "broken", "cpu", resume=True)

    runs = [[*command, str(tmp_path / "broken"), "--resume"], [*command, str(tmp_path / "unbroken")]]
    (tmp_path / "both.py").write_text(f"from warpwave.cli.main import main\nraise SystemExit(max(map(main, {runs})))")
    status, _, err = finished(tmp_path / "both.py", device="cpu", processes=3)
    assert status == 0, err
    assert results(tmp_path / "broken") == results(tmp_path / "unbroken")


def test_more_processes_than_gpus_are_refused_in_one_line(monkeypatch, capsys):
    launch = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    for rank in "01":
        for name, value in (launch | {"RANK": rank, "LOCAL_RANK": rank}).items():
            monkeypatch.setenv(name, value)
        assert main(["finetune"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("each process needs a GPU of its own; lower --nproc-per-node (2) to 1")
