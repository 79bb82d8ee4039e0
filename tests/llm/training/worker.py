"""What each process of `test_processes` does: `worker.py FOLDER DEVICE MODES`, where FOLDER holds the models.

It saves what it saw, and ends with the command, which fails in the last process alone.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from tests.llm.tiny import sentences
from tests.llm.training.runs import gradients, train
from warpwave.cli.main import main
from warpwave.llm.training import pretrained
from warpwave.llm.training.trainer import Trainer

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@contextlib.contextmanager
def in_the_last_process(step, action):
    """Calls `action` as that step begins."""
    steps, backward = iter(range(1, 100)), Trainer.backward

    def acting(trainer, batch):
        if next(steps) == step and RANK == SIZE - 1:
            action()
        return backward(trainer, batch)

    with mock.patch.object(Trainer, "backward", acting):
        yield


def outcome(*arguments, **changes):
    try:
        train(*arguments, **changes)
    except (ValueError, NotImplementedError, SystemExit) as error:
        return str(error)
    return "finished"


def held(model, output, device, **changes):
    """The part of the model's numbers that this process holds between steps, and where they were loaded."""
    seen, update = {}, Trainer.update

    def measuring(trainer, rate):
        weights = list(trainer.adapted.parameters())
        own = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in weights]
        seen["part"] = sum(x.numel() for x in own) / sum(x.numel() for x in weights)
        seen["device"] = "+".join({x.device.type for x in own})
        update(trainer, rate)

    spy = mock.patch.object(pretrained, "load_weights", wraps=pretrained.load_weights)
    with mock.patch.object(Trainer, "update", measuring), spy as load:
        train(model, output, device, steps=1, **changes)
    return seen | {"loaded": load.call_args.args[3].type}


def exercise(folder, device, mode):
    out, llama, gpt2 = folder / mode, folder / "llama", folder / "gpt2"
    seen, tensors, lines = {}, {}, []
    variants = {
        "plain": {"batch": 4 // SIZE, "say": lines.append},
        "accumulated": {"batch": 1, "accumulate": 4 // SIZE, "checkpointing": True},
        "offloaded": {"batch": 4 // SIZE, "offload": True},
    }
    for name, changes in variants.items():
        report, tensors[name] = gradients(llama, out / name, device, parallel=mode, **changes)
        seen[name] = [report.loss_before, *report.losses, report.loss_after]
    with mock.patch.object(pretrained, "dtype_on", lambda device: torch.bfloat16):  # As on a GPU: beside fp32 adapters.
        tensors["bf16"] = gradients(llama, out / "bf16", device, parallel=mode, batch=4 // SIZE)[1]
    seen |= {"lines": lines, "held": held(llama, out / "held", device, parallel=mode)}
    seen["packed"] = outcome(folder / "packed", out / "packed", device, parallel=mode, steps=2)
    seen["other data"] = outcome(llama, out / "other", device, sentences(60 + RANK), parallel=mode, steps=1)

    options = {"parallel": mode, "save_every": 2, "rank": 1}  # One row of weights leaves a process an empty shard.
    train(gpt2, out / "unbroken", device, **options)
    with in_the_last_process(3, lambda: signal.raise_signal(signal.SIGTERM)):
        seen["stopped"] = outcome(gpt2, out / "resumed", device, **options)
    seen["resumed steps"] = steps = []
    train(gpt2, out / "resumed", device, resume=True, on_step=lambda step, *_: steps.append(step), **options)
    save_file(tensors, out / f"{RANK}.safetensors")
    (out / f"{RANK}.json").write_text(json.dumps(seen))


def overflow():
    raise torch.OutOfMemoryError


if __name__ == "__main__":
    folder, device, modes = Path(sys.argv[1]), sys.argv[2], sys.argv[3].split(",")
    sharing = device == "cuda:0"
    if sharing:  # NCCL takes one process a GPU.
        dist.init_process_group("gloo")
    for mode in modes:
        exercise(folder, device, mode)
    if sharing:
        dist.destroy_process_group()
        sys.exit(0)
    command = ["finetune", str(folder / "llama"), str(folder / "data.txt"), "--length", "32", "--steps", "3"]
    assert main([*command, "--output", str(folder / "command")]) == 0
    with in_the_last_process(2, overflow):
        sys.exit(main([*command, "--output", str(folder / "failed"), "--save-every", "1", "--parallel", modes[-1]]))
