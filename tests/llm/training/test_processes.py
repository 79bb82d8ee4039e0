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
from warpwave.llm.training import checkpoint
from warpwave.llm.training.output import CHECKPOINT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs gloo on the loopback, and POSIX signals")


class Job(NamedTuple):
    device: str
    size: int
    modes: tuple[str, ...]
    folder: Path | None = None
    ended: tuple[int, str, str] | None = None

    def seen(self, mode):
        return [json.loads((self.folder / mode / f"{rank}.json").read_text()) for rank in range(self.size)]


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(Job("cpu", 2, ("ddp", "fsdp")), id="two-on-gloo"),
        pytest.param(Job("cuda", 1, ("ddp", "fsdp")), id="one-on-nccl", marks=pytest.mark.gpu),
        pytest.param(Job("cuda:0", 2, ("ddp",)), id="two-on-one-gpu", marks=pytest.mark.gpu),
    ],
)
def test_processes_train_as_one_does(job, tmp_path):
    """One test, so that pytest-xdist does not start the processes again for each promise."""
    folder = tmp_path
    save_model(folder / "gpt2", "gpt2")
    quantise(AutoModelForCausalLM.from_pretrained(save_model(folder / "llama")), save_model(folder / "packed"), "gptq")
    (folder / "data.txt").write_text("\n".join(sentences()), encoding="utf-8")
    arguments = ("-m", "tests.llm.training.worker", folder, job.device, ",".join(job.modes))
    job = job._replace(folder=folder, ended=finished(*arguments, device=job.device, processes=job.size))
    assert all((folder / job.modes[-1] / f"{rank}.json").exists() for rank in range(job.size)), job.ended[2]

    alone = gradients(folder / "llama", folder / "alone", job.device, batch=4)
    for mode in job.modes:
        assert_the_gradients_and_losses_are_those_of_one(job, mode, *alone)
        assert_a_signal_to_one_process_stops_all_and_they_resume_to_the_same_bits(job, mode)
        assert_only_fsdp_shards_and_not_a_packed_model(job, mode)
        first, *others = job.seen(mode)
        assert f"processes      {job.size}, with {mode.upper()} over " in "\n".join(first["lines"])
        assert all(seen["lines"] == [] for seen in others)
        assert all("do not agree on the data" in seen["other data"] for seen in others)
    if job.device == "cuda:0":
        assert job.ended[0] == 0, job.ended[2]
    else:
        assert_the_command_speaks_once_and_one_failure_ends_all(job)


def assert_the_gradients_and_losses_are_those_of_one(job, mode, report, wanted):
    exact = job.device == "cpu"
    for rank, seen in enumerate(job.seen(mode)):
        got = load_file(job.folder / mode / f"{rank}.safetensors")
        assert_same_gradients(got["bf16"], wanted, exact=False)
        for name in ("plain", "accumulated", "offloaded"):
            assert_same_gradients(got[name], wanted, exact)
            losses = [report.loss_before, *report.losses, report.loss_after]
            assert seen[name] == pytest.approx(losses, abs=1e-5 if exact else 5e-2)
    ours, theirs = (folder / "adapter_model.safetensors" for folder in (job.folder / mode / "plain", report.output))
    torch.testing.assert_close(load_file(ours), load_file(theirs), rtol=0, atol=1e-4 if exact else 5e-3)
    assert results(ours.parent)["adapter_config.json"] == results(theirs.parent)["adapter_config.json"]


def assert_a_signal_to_one_process_stops_all_and_they_resume_to_the_same_bits(job, mode):
    assert [seen["stopped"] for seen in job.seen(mode)] == ["143"] * job.size
    assert job.seen(mode)[0]["resumed steps"] == [4, 5]
    assert results(job.folder / mode / "resumed") == results(job.folder / mode / "unbroken")


def assert_only_fsdp_shards_and_not_a_packed_model(job, mode):
    kind = torch.device(job.device).type
    for seen in job.seen(mode):
        if mode == "fsdp":
            assert seen["held"] == {"part": 1 / job.size, "device": kind, "loaded": "cpu"}
            assert "cannot shard a quantised model" in seen["packed"]
        else:
            assert seen["held"] == {"part": 1, "device": kind, "loaded": kind}
            assert seen["packed"] == "finished"


def assert_the_command_speaks_once_and_one_failure_ends_all(job):
    status, out, err = job.ended
    assert (out.count("\nstep 3/3"), out.count("\nheld-out loss"), out.count("\ndata ")) == (1, 1, 2), out
    assert status != 0
    (line,) = [line for line in err.splitlines() if line.startswith("warpwave")]
    assert line.startswith("warpwave finetune: error: out of GPU memory; lower --length (32)")
    assert "]: Traceback" not in err  # As torch marks a process's own.
    assert len(checkpoint.read(job.folder / "failed" / CHECKPOINT).progress.losses) == 1


@pytest.mark.slow
def test_torchrun_itself_is_stopped_and_the_command_resumes_to_the_same_bits(tmp_path):
    """Three processes, since the order of a sum matters only from three on."""
    model, data = save_model(tmp_path / "model", "gpt2"), tmp_path / "data.txt"
    data.write_text("\n".join(sentences()), encoding="utf-8")
    command = ["finetune", str(model), str(data), "--length", "16", "--steps", "100", "--output"]
    with python("-m", "warpwave", *command, tmp_path / "broken", device="cpu", processes=3) as torchrun:
        assert any(line.startswith("step 1/100") for line in torchrun.stdout), torchrun.stderr.read()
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
