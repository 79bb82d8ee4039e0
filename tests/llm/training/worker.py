"""What each process of `test_processes` does: `worker.py FOLDER DEVICE`, where FOLDER holds the models.

It saves what it saw, and ends with the command, which fails in the last process alone.
"""

import contextlib
import functools
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from tests.llm.tiny import sentences
from tests.llm.training.runs import QUICK, gradients, train, unplotted
from warpwave.cli.main import main
from warpwave.llm.settings import PARALLELS
from warpwave.llm.training import preparing, pretrained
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


def measured(model, output, device, **changes):
    """As `gradients`, and the bytes of the decoder layers that this process holds after each step."""
    held, update = set(), Trainer.update

    def measuring(trainer, rate):
        update(trainer, rate)
        layers = trainer.adapted.get_base_model().model.layers
        own = [getattr(x.data, "to_local", x.detach)() for x in (*layers.parameters(), *layers.buffers())]
        held.add((sum(x.untyped_storage().nbytes() for x in own), "+".join({x.device.type for x in own})))

    spy = mock.patch.object(pretrained, "load_weights", wraps=pretrained.load_weights)
    with mock.patch.object(Trainer, "update", measuring), spy as load:
        report, tensor = gradients(model, output, device, **changes)
    ((size, where),) = held
    losses = [report.loss_before, *report.losses, report.loss_after]
    return {"losses": losses, "bytes": size, "device": where, "loaded": load.call_args.args[3].type}, tensor


def exercise(folder, device, mode):
    out, llama, packed, gpt2 = (folder / name for name in (mode, "llama", "packed", "gpt2"))
    tensors, lines = {}, []
    seen = {"lines": lines}
    whole, by_rows = {"batch": 4 // SIZE}, {"batch": 1, "accumulate": 4 // SIZE}
    variants = {
        "plain": (llama, whole | {"say": lines.append}),
        "accumulated": (llama, by_rows | {"offload": True}),
        "packed, recomputed": (packed, by_rows | {"checkpointing": True}),
    }
    if mode == "fsdp":  # Only FSDP takes the weights away between the forward and the backward.
        variants["packed"] = packed, whole
        with mock.patch.object(preparing, "patch", functools.partial(preparing.patch, mlp_tile=48)):
            seen["packed, tiled"], tensors["packed, tiled"] = measured(
                packed, out / "tiled", device, parallel=mode, **whole
            )
    for name, (model, changes) in variants.items():
        seen[name], tensors[name] = measured(model, out / name, device, parallel=mode, **changes)
    if device == "cpu":
        with mock.patch.object(pretrained, "dtype_on", lambda _: torch.bfloat16):  # As on a GPU: beside fp32 adapters.
            tensors["bf16"] = gradients(packed, out / "bf16", device, parallel=mode, **whole)[1]
    if SIZE > 1:
        seen["other data"] = outcome(llama, out / "other", device, sentences(60 + RANK), parallel=mode, steps=1)

    # At rank 1, a second process has an empty shard. On a GPU, each new rank or model would compile more kernels.
    model, rank = (gpt2, 1) if device == "cpu" else (llama, QUICK.rank)
    options = {"parallel": mode, "steps": 3, "save_every": 3, "rank": rank}
    train(model, out / "unbroken", device, **options)
    with in_the_last_process(2, lambda: signal.raise_signal(signal.SIGTERM)):
        seen["stopped"] = outcome(model, out / "resumed", device, **options)
    seen["resumed steps"] = steps = []
    train(model, out / "resumed", device, resume=True, on_step=lambda step, *_: steps.append(step), **options)
    save_file(tensors, out / f"{RANK}.safetensors")
    (out / f"{RANK}.json").write_text(json.dumps(seen))


def overflow():
    raise torch.OutOfMemoryError


if __name__ == "__main__":
    folder, device = Path(sys.argv[1]), sys.argv[2]
    for mode in PARALLELS:
        exercise(folder, device, mode)
    command = ["finetune", str(folder / "llama"), str(folder / "data.txt"), "--length", "64", "--steps", "3"]
    with unplotted():
        assert main([*command, "--output", str(folder / "command")]) == 0
    with in_the_last_process(2, overflow):
        sys.exit(main([*command, "--output", str(folder / "failed"), "--save-every", "1", "--parallel", "fsdp"]))
