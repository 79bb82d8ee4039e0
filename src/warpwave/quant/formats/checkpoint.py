"""A model's weights on disk: checked as a whole from the headers, then read a layer at a time."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpwave.quant.formats import bitstream, checks, grouping, layout, settings, shards
from warpwave.quant.formats.folder import Folder
from warpwave.quant.linear import QuantLinear
from warpwave.quant.packed import Unpacked, pack
from warpwave.quant.problem import BLOCK, STRIP, cdiv

Device = torch.device | str | int
_SAMPLED = 64  # outputs


class Layer(NamedTuple):
    bits: int
    inputs: int
    outputs: int
    group_size: int  # -1 for one group
    has_bias: bool  # in the file, where it may be all zeros
    layout: str

    @property
    def nbytes(self) -> int:
        """The most that its codes and groups take, once packed."""
        padded = cdiv(self.inputs, BLOCK) * BLOCK
        groups = checks.group_count(padded, self.group_size)
        return cdiv(self.outputs, STRIP) * STRIP * (padded * self.bits // 8 + 4 * groups)


class Checkpoint:
    """A folder of safetensors, quantised or not, or one such file with its config beside it. Keeps no file open.

    `layers` has the quantised layers by module name, `plain` names every other tensor, and `entries` has the file,
    dtype and shape of all. Raises ValueError for a damaged checkpoint, and NotImplementedError for a foreign kind.
    """

    def __init__(self, source: Folder | str | os.PathLike[str], weights: str | None = None) -> None:
        if not isinstance(source, Folder):
            path = Path(source).expanduser()
            source, weights = (
                (Folder.local(path.parent), path.name) if path.is_file() else (Folder.local(path), weights)
            )
        self.folder, self.settings = source, _read_settings(source, weights)
        self.entries = shards.find(source, weights, self.settings.base_name)
        modules = defaultdict(list)
        for name in self.entries:
            modules[name.rpartition(".")[0]].append(name.rpartition(".")[2])
        marks = {part for parts in layout.PARTS.values() for part in parts} - {"scales", "zeros", "bias"}
        self._parts = {name: parts for name, parts in modules.items() if marks.intersection(parts)}
        if not shards.is_quantised(self.entries):
            self._refuse_other_kinds(modules)
        # Old files hold the rotary frequencies, which every model now works out for itself.
        self.plain = [
            name
            for name in self.entries
            if name.rpartition(".")[0] not in self._parts and not name.endswith("rotary_emb.inv_freq")
        ]
        self.layers = self._survey()
        self._warned = False

    def linear(
        self, name: str, device: Device = "cpu", dtype: torch.dtype | None = None, backend: str | None = None
    ) -> QuantLinear:
        """One of `layers`. `dtype` is for its bias."""
        source, bias = self.unpacked(name, device)
        return QuantLinear(pack(source), None if bias is None else bias.to(dtype or bias.dtype, copy=True), backend)

    def unpacked(self, name: str, device: Device = "cpu") -> tuple[Unpacked, Tensor | None]:
        """One of `layers`, and its bias unless that is all zeros: AutoGPTQ saves such a one for every layer."""
        layer, tensors = self.layers[name], self._load([f"{name}.{part}" for part in self._parts[name]])
        tensors = {key.rpartition(".")[2]: x.to(device) for key, x in tensors.items()}
        with self._naming(name):
            source = layout.read(layer.layout, tensors, layer.bits, layer.group_size, self.settings.format or "gptq")
        if layer.layout == "gptq" and not self._warned and (doubt := self._doubt(source, tensors["qzeros"])):
            self._warned = True
            warnings.warn(f"{self.where(f'{name}.qzeros')} {doubt}", stacklevel=2)
        bias = tensors.get("bias")
        return source, bias if bias is not None and bias.any() else None

    def tensor(self, name: str, device: Device = "cpu", dtype: torch.dtype | None = None) -> Tensor:
        """One of `plain`. Floats are cast to `dtype`: a file's may differ from its config's, and from each other."""
        if name not in self.entries:
            raise ValueError(f"{self.where(name)} is missing")
        with shards.opened(self.entries[name].file) as tensors:
            x = tensors.get_tensor(name)
        return x.to(device=device, dtype=dtype if x.is_floating_point() else None, copy=True)

    def where(self, name: str) -> str:
        """The file and the tensor, to open a message with. A missing tensor gets the file of its nearest relative."""
        stems = (name.rsplit(".", cuts)[0] for cuts in range(name.count(".") + 1))
        kin = (entry for stem in stems for key, entry in self.entries.items() if f"{key}.".startswith(f"{stem}."))
        return f"{next(kin, next(iter(self.entries.values()))).file}: {name}"

    def _refuse_other_kinds(self, modules: dict[str, list[str]]) -> None:
        for name, parts in modules.items():
            if {"B", "s"} <= set(parts):
                raise NotImplementedError(
                    f"{self.where(f'{name}.B')} is in Marlin's layout, which warpwave cannot read"
                )
            if {"weight", "weight_scale"} <= set(parts):
                raise NotImplementedError(
                    f"{self.where(f'{name}.weight')} is quantised but not packed into int32 words"
                )
        if self.settings.schemes and not self._parts:
            raise ValueError(
                f"{next(iter(self.settings.schemes))} says that the model is quantised, but "
                f"{next(iter(self.entries.values())).file} has no qweight or weight_packed tensor"
            )

    def _survey(self) -> dict[str, Layer]:
        schemes, indexes = self.settings.every_scheme, self._indexes()
        found: dict[str, tuple[str, dict[str, Tensor], layout.Sizes]] = {}
        for name, parts in self._parts.items():
            tensors = {part: indexes.get(f"{name}.{part}", self._outline(f"{name}.{part}")) for part in parts}
            with self._naming(name):
                kind = layout.recognise(tensors, self.settings.method)
                found[name] = kind, tensors, layout.measure(kind, tensors, [x.bits for x in schemes if x.bits])
        self._hold_against_config({name: (kind, sizes) for name, (kind, _, sizes) in found.items()})
        evident, layers = grouping.evident(sizes for _, _, sizes in found.values()), {}
        shuffled = any(x.g_idx is not None and (x.g_idx.long().diff() < 0).any() for _, _, x in found.values())
        for name, (kind, tensors, sizes) in found.items():
            declared = [x.group_size for x in schemes if x.group_size and grouping.agrees(sizes, x)]
            with self._naming(name):
                if (size := grouping.size_of(sizes, declared + evident)) is None:
                    raise ValueError(
                        f"{layout.scales_of(kind)} has {sizes.groups} groups for {sizes.inputs} inputs, which does not "
                        "tell their size; give group_size in quantize_config.json"
                    )
                layout.check(kind, tensors, sizes.bits, size)
                if kind == "gptq" and shuffled and sizes.groups > 1 and "g_idx" not in tensors:
                    raise ValueError("g_idx is missing, though other layers were quantised out of order")
                needs_zeros = kind == "compressed-tensors" and self.settings.symmetric is False
                if needs_zeros and "weight_zero_point" not in tensors:
                    raise ValueError("weight_zero_point is missing, though the config says that it is not symmetric")
            layers[name] = Layer(sizes.bits, sizes.inputs, sizes.outputs, size, "bias" in tensors, kind)
        return layers

    def _hold_against_config(self, found: dict[str, tuple[str, layout.Sizes]]) -> None:
        """Some layer must bear out each config. One may differ from them all only where its own tensors agree twice.

        GPTQModel gives the head settings of its own, and Transformers drops those of single layers when it saves.
        """
        body = {name: x for name, x in found.items() if name.rpartition(".")[2] != "lm_head"}
        for file, schemes in self.settings.schemes.items():
            borne_out = any(grouping.agrees(sizes, scheme) for _, sizes in body.values() for scheme in schemes)
            for name, (kind, sizes) in body.items():
                if any(grouping.agrees(sizes, scheme) for scheme in self.settings.every_scheme) and borne_out:
                    continue
                counted = sizes.g_idx is not None and int(sizes.g_idx.max()) == sizes.groups - 1
                grouped = any(grouping.agrees(sizes, scheme._replace(bits=None)) for scheme in schemes)
                if not (borne_out and kind == "gptq" and (counted or grouped or sizes.groups == 1)):
                    said = " and ".join(f"{key}={x}" for key, x in schemes[0]._asdict().items() if x is not None)
                    codes, scales = f"{name}.{layout.PARTS[kind][0]}", f"{name}.{layout.scales_of(kind)}"
                    raise ValueError(
                        f"{self.where(codes)} has {sizes.inputs} inputs at {sizes.bits} bits and {scales} "
                        f"{self.entries[scales].shape} has {sizes.groups} groups, but {file} says {said}"
                    )

    def _doubt(self, source: Unpacked, qzeros: Tensor) -> str | None:
        """Zero points that can be read, but are probably not the ones that were meant."""
        format, middle = self.settings.format or "gptq", 2 ** (source.bits - 1)
        other, mislabelled = ("gptq_v2", middle + 1) if format == "gptq" else ("gptq", middle - 1)
        if self.settings.symmetric is not False and source.zeros.numel() > 1 and (source.zeros == mislabelled).all():
            return (
                f"is read as {format}, which puts every zero point at {mislabelled} rather than {middle}; "
                f'if the model talks nonsense, set "checkpoint_format" to "{other}" in its config'
            )
        if not self.settings.schemes and _is_one_step_low(source):
            return (
                "is read as gptq, since no config gives the version, which leaves the weights a step too low; if the "
                'model talks nonsense, put {"checkpoint_format": "gptq_v2"} in quantize_config.json'
            )
        if format == "gptq_v2" or any(writer.lower().startswith("gptqmodel") for writer in self.settings.writers):
            return None
        if (bitstream.read(qzeros, source.bits, len(source.zeros)) == 2**source.bits - 1).any():
            return (
                "has a zero point of 0, which AutoGPTQ and GPTQ-for-LLaMa save wrongly along with its neighbours; "
                "the weights in those groups may be off"
            )
        return None

    def _outline(self, name: str) -> Tensor:
        return torch.empty(self.entries[name].shape, dtype=self.entries[name].dtype, device="meta")

    def _indexes(self) -> dict[str, Tensor]:
        names = [f"{name}.{part}" for name, parts in self._parts.items() for part in parts if part in layout.INDEXES]
        return self._load(names)

    def _load(self, names: list[str]) -> dict[str, Tensor]:
        """Views of the mapped files, whose pages are given back when the last of them goes."""
        loaded: dict[str, Tensor] = {}
        for file in {self.entries[name].file for name in names}:
            with shards.opened(file) as tensors:
                loaded |= {name: tensors.get_tensor(name) for name in names if self.entries[name].file == file}
        return loaded

    @contextmanager
    def _naming(self, layer: str) -> Iterator[None]:
        """Put the file and the layer before a message that opens with the name of one of its tensors."""
        try:
            yield
        except (ValueError, NotImplementedError) as error:
            part, _, rest = str(error).partition(" ")
            raise type(error)(f"{self.where(f'{layer}.{part}')} {rest}") from None


def _is_one_step_low(source: Unpacked) -> bool:
    """An output's trained weights average about 0. Version 2 read as version 1 moves nearly all of them to -1 step."""
    if len(source.zeros) < _SAMPLED:
        return False
    steps = source.codes(0, _SAMPLED).float() - source.zeros[:_SAMPLED, source.g_idx.to(source.zeros.device).long()]
    return bool(((steps.mean(1) + 1).abs() < 0.5).float().mean() > 0.8)


def _read_settings(folder: Folder, weights: str | None) -> settings.Settings:
    """The error for an unknown method also names a tensor that needs it, if that takes no download."""
    try:
        return settings.read(folder)
    except settings.UnknownMethod as error:
        entries = {}
        with suppress(ValueError, NotImplementedError, OSError):
            entries = shards.find(folder, weights) if os.path.isdir(folder.place) else {}
        if (name := shards.first_packed(entries)) is None:
            raise
        raise settings.UnknownMethod(f"{entries[name].file}: {name} is packed by an unknown method. {error}") from None
