"""Checkpoints as each tool writes them, made without the code under test."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.quant.layers import stream

FORMATS = ["gptq", "gptq_v2", "awq", "compressed-tensors"]
FIXTURES = Path(os.environ.get("WARPWAVE_FIXTURES") or Path(__file__).resolve().parents[4] / "shared/fixtures")
FIXTURE_NAMES = [
    "gptq-v1-sym-g32",
    "gptq-v1-asym-actorder-g32",
    "gptq-v2-asym-g64",
    "autoround-gptq-sym-g64",
    "awq-gemm-g64",
    "ct-w4a16-sym-g128",
]


def fixture(name):
    if not (FIXTURES / name).is_dir():
        stop = pytest.fail if os.environ.get("WARPWAVE_FIXTURES") else pytest.skip
        stop(f"needs the checkpoints that the quantisers wrote, in {FIXTURES}; WARPWAVE_FIXTURES names another folder")
    return FIXTURES / name


class Matrix(NamedTuple):
    bits: int
    codes: torch.Tensor  # (inputs, outputs)
    zeros: torch.Tensor  # (groups, outputs)
    scales: torch.Tensor
    g_idx: torch.Tensor

    @property
    def weights(self):
        """float32 (outputs, inputs)"""
        return ((self.codes - self.zeros[self.g_idx]) * self.scales.float()[self.g_idx]).T.contiguous()


def matrix(inputs, outputs, bits=4, group_size=32, *, order="plain", sym=False, lowest=1, dtype=torch.float16):
    """`lowest` is the least zero point. Half of the scales are negative."""
    size = max(inputs, 1) if group_size == -1 else group_size
    groups = 1 if group_size == -1 else -(-inputs // size)
    g_idx = torch.randint(groups, (inputs,)) if order == "uneven" else torch.arange(inputs) // size
    if order == "uneven":
        g_idx[0] = groups - 1
    zeros = torch.randint(*((2 ** (bits - 1), 2 ** (bits - 1) + 1) if sym else (lowest, 2**bits)), (groups, outputs))
    scales = (torch.rand(groups, outputs) + 0.5) * torch.randn(groups, outputs).sign() / 2 ** (bits + 2)
    g_idx = g_idx[torch.randperm(inputs)] if order == "shuffled" else g_idx
    return Matrix(bits, torch.randint(2**bits, (inputs, outputs)), zeros, scales.to(dtype), g_idx)


def tensors_of(made, format):
    bits, codes, zeros, scales, g_idx = made
    if format == "awq":
        columns = (torch.arange(0, codes.shape[1], 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
        return {"qweight": stream(codes[:, columns], 4), "qzeros": stream(zeros[:, columns], 4), "scales": scales}
    if format == "compressed-tensors":
        tensors = {
            "weight_packed": stream(codes.T, bits),
            "weight_scale": scales.T.contiguous(),
            "weight_shape": torch.tensor(codes.T.shape),
        }
        if (zeros != 2 ** (bits - 1)).any():
            tensors["weight_zero_point"] = stream(zeros, bits).T.contiguous()
        return tensors | ({"weight_g_idx": g_idx.int()} if (g_idx.diff() < 0).any() else {})
    qzeros = stream((zeros - 1) % 8 if (format, bits) == ("gptq", 3) else zeros, bits)
    if format == "gptq" and bits != 3:
        ones = np.uint32(sum(1 << bit for bit in range(0, 32, bits)))
        qzeros = torch.from_numpy((qzeros.numpy().view(np.uint32) - ones).view(np.int32))
    return {"qweight": stream(codes.T, bits).T.contiguous(), "qzeros": qzeros, "scales": scales, "g_idx": g_idx.int()}


def settings_of(format, bits=4, group_size=32, sym=False):
    if format == "awq":
        return {"quant_method": "awq", "bits": bits, "group_size": group_size, "version": "gemm", "zero_point": True}
    if format == "compressed-tensors":
        weights = {"num_bits": bits, "symmetric": sym, "type": "int", "strategy": "group", "group_size": group_size}
        if group_size == -1:
            weights |= {"strategy": "channel", "group_size": None}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
        return {"quant_method": format, "format": "pack-quantized", "config_groups": groups, "sparsity_config": {}}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": False}
    return settings | ({"checkpoint_format": format} if format == "gptq_v2" else {})


def save(folder, layers, format="gptq", settings=None, plain=None, config=None):
    """`layers` maps module names to matrices. `settings` of {} leaves the quantisation out of the config."""
    tensors = {f"{name}.{part}": x for name, made in layers.items() for part, x in tensors_of(made, format).items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | (plain or {}), folder / "model.safetensors", {"format": "pt"})
    settings = settings_of(format) if settings is None else settings
    write_json(folder / "config.json", (config or {}) | ({"quantization_config": settings} if settings else {}))
    return folder


def write_json(path, content):
    path.write_text(json.dumps(content, indent=2))


def edit(folder, changes, file="model.safetensors"):
    """Each change is a new tensor, a function of the old one, or None to remove it."""
    tensors = {name: x.clone() for name, x in load_file(folder / file).items()}
    for name, change in changes.items():
        tensors[name] = change(tensors[name]).contiguous() if callable(change) else change
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / file, {"format": "pt"})


def shard(folder, names=("model-00001-of-00002", "model-00002-of-00002"), index="model"):
    """Deal the tensors out in turn, so that every layer straddles the files."""
    tensors, homes = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}, {}
    (folder / "model.safetensors").unlink()
    for first, name in enumerate(names):
        some = {key: tensors[key] for key in sorted(tensors)[first :: len(names)]}
        save_file(some, folder / f"{name}.safetensors", {"format": "pt"})
        homes |= dict.fromkeys(some, f"{name}.safetensors")
    if index:
        write_json(folder / f"{index}.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def _strings(value, spell):
    if isinstance(value, dict):
        return {key: _strings(item, spell) for key, item in value.items()}
    if isinstance(value, list):
        return [_strings(item, spell) for item in value]
    return spell(value) if isinstance(value, bool | int | float) else value


SAVINGS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "JSON's strings": lambda text: json.dumps(_strings(json.loads(text), json.dumps)).encode(),
    "Python's strings": lambda text: json.dumps(_strings(json.loads(text), str)).encode(),
}


def resave(folder, how):
    for path in folder.glob("*.json"):
        path.write_bytes(SAVINGS[how](path.read_text()))
