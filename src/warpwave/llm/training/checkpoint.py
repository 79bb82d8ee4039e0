"""An unfinished run on the disk: one safetensors file, so that a single rename replaces all of it.

The header's metadata has `version`, `run` (JSON) and `sha256`, a digest of the JSON and the tensors.
"""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from warpwave.runtime.files import write_atomically

VERSION = 1


@dataclass
class Progress:
    """What a run has measured so far. The number of losses is its place in the data and in the schedule."""

    loss_before: float
    losses: list[float] = field(default_factory=list)
    tokens: int = 0  # Of the steps that were timed.
    seconds: float = 0.0


@dataclass
class Checkpoint:
    identity: dict[str, Any]  # What a run must share to go on from here.
    save_every: int | None
    progress: Progress
    tensors: dict[str, torch.Tensor]


def write(path: Path, checkpoint: Checkpoint) -> None:
    progress = dataclasses.asdict(checkpoint.progress)
    run = json.dumps({"identity": checkpoint.identity, "save_every": checkpoint.save_every, "progress": progress})
    tensors = {name: tensor.contiguous() for name, tensor in checkpoint.tensors.items()}
    metadata = {"version": str(VERSION), "run": run, "sha256": _digest(run, tensors)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read(path: Path) -> Checkpoint:
    """Raises ValueError unless every byte that matters is as `write` left it."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get("version", ""))
            # Copied, since Windows cannot replace a file that is still mapped.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    except safetensors.SafetensorError as error:
        raise _damaged(path, str(error)) from None
    if metadata.get("sha256") != _digest(metadata.get("run", ""), tensors):
        raise _damaged(path, "its contents do not match their digest")
    run = json.loads(metadata["run"])
    return Checkpoint(run["identity"], run["save_every"], Progress(**run["progress"]), tensors)


def _check_version(path: Path, version: str) -> None:
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(f"{path} has format version {version}, and this warpwave reads {VERSION}; upgrade it")
    if version != str(VERSION):
        raise _damaged(path, "it has no format version")


def _damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is damaged, or is not a run's checkpoint ({reason}); move it away to start again")


def _digest(run: str, tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(run.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
