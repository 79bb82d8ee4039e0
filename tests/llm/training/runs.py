"""Short runs, what they leave behind, and running them in other processes."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import torch

from tests.llm.tiny import sentences
from warpwave.llm.finetune import finetune
from warpwave.llm.settings import Settings
from warpwave.llm.training import curve, parallel
from warpwave.llm.training.trainer import Trainer

ROOT = Path(__file__).parents[3]
QUICK = Settings(steps=5, length=64, batch=2, learning_rate=1e-2, rank=4, schedule="cosine")
RESULTS = ("adapter_model.safetensors", "adapter_config.json", "adapter_losses.csv")
_FORKING = """
import os, signal, torch.distributed.fsdp, torch.distributed.run, warpwave.llm.finetune

os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))  # In place of torchrun's.
torch.distributed.run.main()
"""


def train(model, output, device, documents=None, say=lambda line: None, on_step=lambda *step: None, **changes):
    settings = dataclasses.replace(QUICK, **changes)
    with unplotted():
        return finetune(model, documents or sentences(), output, settings, device=device, say=say, on_step=on_step)


def unplotted():
    """The plot takes a third of a short run's time."""
    return mock.patch.object(curve, "plot", return_value=b"")


def results(folder):
    return {name: (folder / name).read_bytes() for name in RESULTS}


def signal_at(when, number=signal.SIGINT):
    """An `on_step` that sends this process a real signal after that step, so that the next is the last."""
    return lambda step, steps, loss: step == when and signal.raise_signal(number)


def uneven_answers():
    """Five rows of 64 tokens, whose numbers of targets differ widely: steps of four rows have 4, 1, 4..."""
    cut = {True: 5, False: -5}
    texts = [" ".join(["The cat sees the sea."] * 4 + [text]) for text in sentences(40) if text.count(".") == 3][:6]
    return [
        {"prompt": text[: cut[index % 2 == 0]], "completion": text[cut[index % 2 == 0] :]}
        for index, text in enumerate(texts)
    ]


def gradients(model, output, device, **changes):
    """A run's report, and each step's whole gradient as one vector, before clipping or Adam can hide its scale."""
    seen, rows, update, backward = [], [], Trainer.update, Trainer.backward

    def recording(trainer, rate):
        weights = (weight for weight in trainer.adapted.parameters() if weight.requires_grad)
        seen.append(torch.cat([parallel.whole(weight.grad).flatten() for weight in weights]))
        update(trainer, rate)

    def counting(trainer, batch):
        rows.append(len(batch.labels))
        return backward(trainer, batch)

    with mock.patch.multiple(Trainer, update=recording, backward=counting):
        report = train(model, output, device, uneven_answers(), steps=3, learning_rate=1e-3, **changes)
    assert rows == [4, 1, 4]
    return report, torch.stack(seen)


def assert_same_gradients(ours, theirs, exact):
    """Unless `exact`, the model is in bf16, and a product's rounding depends on its number of rows."""
    assert ((ours - theirs).norm(dim=1) <= (1e-4 if exact else 5e-2) * theirs.norm(dim=1)).all()
    assert theirs.norm(dim=1).min() > 0


@contextlib.contextmanager
def python(*arguments, device, processes=None):
    """A new interpreter, under torchrun on the loopback if `processes` is given. Nothing of it outlives the block.

    On a CPU, torchrun forks a script given as a `Path`, so that the libraries are imported once for all processes.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", ROOT, *sys.path]))}
    environment |= {"OMP_NUM_THREADS": "1" if processes else str(torch.get_num_threads())}
    if device == "cpu":
        environment |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
    launcher = []
    if processes:
        forks = device == "cpu" and sys.platform == "linux" and isinstance(arguments[0], Path)
        launcher = ["-c", _FORKING, "--start-method=fork", "--run-path"] if forks else ["-m", "torch.distributed.run"]
        launcher += [f"--nproc-per-node={processes}", "--local-addr=127.0.0.1"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    command = [sys.executable, *launcher, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                for started in [*psutil.Process(child.pid).children(recursive=True), child]:
                    started.kill()


def finished(*arguments, **options):
    """The exit status, stdout and stderr."""
    with python(*arguments, **options) as child:
        out, err = child.communicate(timeout=480)
    return child.returncode, out, err
