"""What makes two runs the same one: a flat JSON object, whose keys are the names that a refusal gives."""

import dataclasses
import hashlib
import json
from typing import Any

import torch
from transformers import PreTrainedConfig

from warpwave.llm.settings import Settings
from warpwave.llm.training.checkpoint import Checkpoint
from warpwave.llm.training.team import Team

_FREE = ("save_every", "resume")
# A run that ran out of memory can go on with these changed: they decide how a step is computed, but not what it is.
_MEANS = ("--batch", "--accumulate", "--checkpointing", "--offload", "--no-patch", "--attention")
_INCIDENTAL = ("_commit_hash", "_name_or_path", "transformers_version")
_DIGESTS = _DATA, _CONFIG, _WEIGHTS = "the data or the tokenizer", "the model's config", "the model's weights"
_CHUNK = 2**26  # bytes


class Identity:
    """Each part is held against the checkpoint's and the other processes' as soon as it is known."""

    def __init__(self, team: Team, saved: Checkpoint | None) -> None:
        self.parts: dict[str, Any] = {}
        self._team, self._saved = team, saved
        self._check_shared({"the checkpoint": saved and saved.progress.losses})

    def add_settings(self, settings: Settings, dtype: torch.dtype) -> None:
        """Those that are still None can be added when they have been worked out."""
        given = {name: value for name, value in dataclasses.asdict(settings).items() if name not in _FREE}
        given["no_patch"] = not given.pop("patch")
        self._check_shared({"the options": dataclasses.asdict(settings)})
        options = {f"--{name.replace('_', '-')}": value for name, value in given.items() if value is not None}
        precision = f"{str(dtype).removeprefix('torch.')} on {self._team.device.type}"
        options["--batch times --accumulate"] = settings.batch * settings.accumulate
        self._add(options | {"the number of processes": self._team.size, "the precision": precision})

    def add_config(self, source: str) -> None:
        """From the file, since the defaults that Transformers adds change with its version."""
        config, _ = PreTrainedConfig.get_config_dict(source)
        self._add({_CONFIG: _digest({key: value for key, value in config.items() if key not in _INCIDENTAL})})

    def add_data(self, fingerprint: str) -> None:
        self._add({_DATA: fingerprint})

    def add_weights(self, network: torch.nn.Module) -> None:
        """From sums of the tensors' bits, which are taken where the tensors lie, at the speed of that memory."""
        tensors = (x for x in network.state_dict().values() if isinstance(x, torch.Tensor) and x.numel())
        chunks = (chunk for x in tensors for chunk in x.reshape(-1).view(torch.uint8).split(_CHUNK))
        self._add({_WEIGHTS: _digest([_sum_of_words(chunk) for chunk in chunks])})

    def allowed_changes(self) -> str:
        """How this run differs from the one that it resumes. Empty if it does not."""
        return self._changes(self.parts)

    def _add(self, parts: dict[str, Any]) -> None:
        self._check_shared(parts)
        if changes := self._changes({name: now for name, now in parts.items() if name not in _MEANS}):
            raise ValueError(f"cannot resume a different run: {changes}")
        self.parts |= parts

    def _changes(self, parts: dict[str, Any]) -> str:
        was = self._saved.identity if self._saved else parts
        return "; ".join(_change(name, was.get(name), now) for name, now in parts.items() if was.get(name) != now)

    def _check_shared(self, parts: dict[str, Any]) -> None:
        """On several machines, one path can name different files."""
        digests = torch.tensor([int(_digest(value)[:15], 16) for value in parts.values()])
        for name, column in zip(parts, torch.stack(self._team.gather(digests)).T, strict=True):
            if column.ne(column[0]).any():
                raise ValueError(f"the processes do not agree on {name}; all need the same options and files")


def _change(name: str, was: object, now: object) -> str:
    if name in _DIGESTS:
        return f"{name} changed"
    if isinstance(now, bool):
        return f"{name} was {'given' if was else 'not given'}"
    return f"{name} was {was}, not {now}"


def _sum_of_words(chunk: torch.Tensor) -> int:
    if len(chunk) % 8 or chunk.storage_offset() % 8 or chunk.data_ptr() % 8:
        chunk = torch.cat([chunk, chunk.new_zeros(-len(chunk) % 8)])
    return int(chunk.view(torch.int64).sum())


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
