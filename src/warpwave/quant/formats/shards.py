"""Finding a checkpoint's safetensors files, whatever they are called, and listing their tensors."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from warpwave.quant.formats.folder import Folder

CODES = (".qweight", ".weight_packed")
"""A tensor whose name ends so marks a quantised layer."""
PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_SINGLE, _INDEX = ".safetensors", ".safetensors.index.json"
_NUMBERED = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip
_PACKED = {_DTYPES[name] for name in ("I32", "I16", "I8", "U32", "U16", "U8", "F8_E4M3", "F8_E5M2")}


class Entry(NamedTuple):
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]


def find(folder: Folder, chosen: str | None = None, base_name: str | None = None) -> dict[str, Entry]:
    """Every tensor of the model, from the headers. `chosen` names the weights' file or index; `base_name` may.

    Quantisers often write into the folder of the original, so quantised weights are preferred to any others.
    """
    if chosen is not None:
        if chosen.endswith(PICKLES):
            raise _pickled(folder.path(chosen))
        if chosen not in folder.names:
            raise ValueError(f"{folder.path(chosen)} is missing")
        return _listed(folder, chosen)
    stems = dict.fromkeys(["model", (base_name or "model").removesuffix(_SINGLE)])
    named = [stem + end for stem in stems for end in (_SINGLE, _INDEX) if stem + end in folder.names]
    indexes = sorted(name for name in folder.names if name.endswith(_INDEX) and name not in named)
    plain: dict[str, Entry] = {}
    for name in named + (indexes if len(indexes) == 1 else []):
        if is_quantised(entries := _listed(folder, name)):
            return entries
        plain = plain or entries
    if entries := _unlisted(folder, plain):
        return entries
    if pickles := sorted(name for name in folder.names if name.endswith(PICKLES) and name != "training_args.bin"):
        raise _pickled(folder.path(pickles[0]))
    raise ValueError(f"{folder.place} has no weights: no .safetensors file there holds a model")


def is_quantised(names: Iterable[str]) -> bool:
    return any(name.endswith(CODES) for name in names)


def first_packed(entries: Mapping[str, Entry]) -> str | None:
    """A tensor that holds quantised weights, in whoever's layout. Masks and position ids have other ranks or types."""
    matrices = (name for name, x in entries.items() if len(x.shape) in (2, 3) and x.dtype in _PACKED)
    return next((name for name in entries if name.endswith(CODES)), None) or next(matrices, None)


@contextmanager
def opened(file: Path | str) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as tensors:
            yield tensors
    except SafetensorError as error:
        raise ValueError(f"{file} {_damage(Path(file)) or f'is not a whole safetensors file ({error})'}") from None


def _damage(file: Path) -> str | None:
    """Where the file ends too soon, which the library does not say."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(9)
        if start.startswith(b"version h"):
            return "is a Git LFS pointer, not the weights; run `git lfs pull`"
        if start[8:] not in (b"{", b""):
            return None
        if size < 8 + (length := int.from_bytes(start[:8], "little")):
            return f"is truncated: its {size} bytes end before its list of tensors does; download it again"
        try:
            listing = json.loads(start[8:] + stream.read(max(length - 1, 0)))
            ends = sorted((8 + length + x["data_offsets"][1], n) for n, x in listing.items() if n != "__metadata__")
        except (ValueError, KeyError, TypeError, IndexError):
            return None
    cut = next((name for end, name in ends if end > size), None)
    return cut and f"is truncated: it has {size} of {ends[-1][0]} bytes, and ends within {cut}; download it again"


def header(file: Path) -> dict[str, Entry]:
    entries = {}
    with opened(file) as tensors:
        for name in tensors.offset_keys():
            part = tensors.get_slice(name)
            if part.get_dtype() not in _DTYPES:
                raise NotImplementedError(f"{file}: {name} has dtype {part.get_dtype()}, which warpwave cannot read")
            entries[name] = Entry(file, _DTYPES[part.get_dtype()], tuple(part.get_shape()))
    if not entries:
        raise ValueError(f"{file} holds no tensors")
    return entries


def _listed(folder: Folder, name: str) -> dict[str, Entry]:
    """The tensors of one file, or of the files that one index names."""
    if not name.endswith(".json"):
        return header(folder.fetch(name))
    homes = folder.read_json(name).get("weight_map")
    if not homes or not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise ValueError(f"{folder.path(name)} must have a weight_map, from each tensor's name to its file's")
    homes = {tensor: home.strip().removeprefix("./") for tensor, home in homes.items()}
    for tensor, home in homes.items():
        if home.endswith(PICKLES):
            raise _pickled(folder.path(home))
        if home not in folder.names:
            raise ValueError(f"{folder.path(home)} is missing; by {name} it holds {tensor}")
    entries = _joined(header(folder.fetch(home)) for home in sorted(set(homes.values())))
    for tensor, home in homes.items():
        if tensor not in entries:
            raise ValueError(f"{folder.path(home)} lacks {tensor}, which {name} says it holds")
    return entries


def _unlisted(folder: Folder, plain: dict[str, Entry]) -> dict[str, Entry]:
    """With no usual name to go by: the files of quantised layers and those that complete them, or else `plain`."""
    seen = {entry.file.name for entry in plain.values()}
    headers = {name: header(folder.fetch(name)) for name in sorted(folder.names - seen) if name.endswith(_SINGLE)}
    # Adapters, test data and the like may lie beside the model.
    headers = {name: x for name, x in headers.items() if all("." in key and "lora_" not in key for key in x)}
    taken = [name for name in headers if is_quantised(headers[name])]
    if not taken and plain:
        return plain
    if series := {(match[1], match[3]) for name in taken if (match := _NUMBERED.fullmatch(name))}:
        taken += [n for n in headers if n not in taken and (m := _NUMBERED.fullmatch(n)) and (m[1], m[3]) in series]
    else:
        held = {key for name in taken for key in headers[name]}
        taken += [name for name in headers if name not in taken and held.isdisjoint(headers[name])]
    for match in filter(None, map(_NUMBERED.fullmatch, taken)):
        numbers = range(0 if f"{match[1]}{0:0{len(match[2])}}{match[3]}" in taken else 1, int(match[4]) + 1)
        for number in numbers[: int(match[4])]:
            if (sibling := f"{match[1]}{number:0{len(match[2])}}{match[3]}") not in folder.names:
                raise ValueError(f"{folder.path(sibling)} is missing, one of the model's {int(match[4])} shards")
    return _joined(headers[name] for name in taken)


def _joined(headers: Iterable[dict[str, Entry]]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for more in headers:
        if twice := min(entries.keys() & more.keys(), default=None):
            raise ValueError(
                f"{entries[twice].file} and {more[twice].file.name} both hold {twice}; if they are two models, "
                "move one away, or name the other as model_file_base_name in quantize_config.json"
            )
        entries |= more
    return entries


def _pickled(file: str) -> NotImplementedError:
    return NotImplementedError(
        f"{file} is a pickle, which warpwave never opens, since that can run code; get the model as .safetensors, or "
        "if you trust the file, convert it with safetensors.torch.save_file(torch.load(old, weights_only=True), new)"
    )
