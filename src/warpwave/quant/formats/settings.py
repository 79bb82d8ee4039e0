"""What a checkpoint's config files say of its quantisation. The tensors have the last word on all they can show."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from warpwave.quant.formats import awq, compressed_tensors, gptq
from warpwave.quant.formats.folder import Folder
from warpwave.quant.problem import BITS

OWN_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
METHODS = ("gptq", "awq", "compressed-tensors", "auto-round", "intel/auto-round")
_OTHER_LAYOUTS = ("marlin", "bitblas", "gptq_p", "gemv", "gemv_fast")
_WIDTHS = {"awq": (awq.BITS,), "compressed-tensors": compressed_tensors.BITS}


class UnknownMethod(ValueError, NotImplementedError):
    """The name may be a slip, or that of a method which we do not read."""


class Scheme(NamedTuple):
    """None is any."""

    bits: int | None
    group_size: int | None


class Settings(NamedTuple):
    method: str | None  # "gptq", "awq" or "compressed-tensors"; None leaves it to the tensors
    format: str | None  # GPTQ's, where a file gives it
    schemes: dict[str, list[Scheme]]  # for each file that has settings: the model's, then those of single layers
    symmetric: bool | None  # None if unsaid, or if layers may differ
    writers: list[str]  # such as "gptqmodel:7.7.0"
    base_name: str | None  # of the weights' file

    @property
    def every_scheme(self) -> list[Scheme]:
        return [scheme for schemes in self.schemes.values() for scheme in schemes]


def read(folder: Folder) -> Settings:
    """From all the files that have any. Raises NotImplementedError for a kind of checkpoint that we do not read."""
    said = {file: _parse(file, entries) for file, entries in _sections(folder)}
    for field in ("method", "format"):
        values = {file: value for file, one in said.items() if (value := getattr(one, field))}
        if len(set(values.values())) > 1:
            claims = " and ".join(f"{file} says {value}" for file, value in values.items())
            raise ValueError(f"the config files disagree on the {field}: {claims}; correct the wrong one")

    def first(field: str) -> Any:
        return next((value for one in said.values() if (value := getattr(one, field)) not in (None, [])), None)

    schemes = {file: one.schemes[file] for file, one in said.items()}
    writers = first("writers") or []
    return Settings(first("method"), first("format"), schemes, first("symmetric"), writers, first("base_name"))


def _sections(folder: Folder) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in OWN_FILES:
        if name in folder.names and (entries := folder.read_json(name)):
            yield folder.path(name), entries
    if "config.json" in folder.names:
        file, config = folder.path("config.json"), folder.read_json("config.json")
        text = _mapping(file, config, "text_config")
        places = ((config, "quantization_config"), (text, "quantization_config"), (config, "compression_config"))
        if found := [entries for parent, key in places if (entries := _mapping(file, parent, key))]:
            yield file, found[0]


def _parse(file: str, entries: dict[str, Any]) -> Settings:
    method = _word(entries, "quant_method") or _word(entries, "method")
    if method == "compressed_tensors" or (method is None and "config_groups" in entries):
        method = "compressed-tensors"
    if entries.get("load_in_4bit") or entries.get("load_in_8bit"):
        method = method or "bitsandbytes"
    if method not in (None, *METHODS):
        raise UnknownMethod(f"{file}: quant_method is {method!r}; warpwave reads {', '.join(METHODS[:4])}")
    if method == "compressed-tensors":
        return _parse_compressed_tensors(file, entries)
    method, format = _auto_round(file, entries) if method and "auto-round" in method else _layout(file, entries, method)
    _require(file, entries, "is_marlin_format", None, False)
    _require(file, entries, "pack_dtype", None, "int32", "torch.int32")
    _require(file, entries, "data_type", None, "int", "int_sym", "int_asym")
    _require(file, entries, "act_bits", None, 16, 32)
    _require(file, entries, "rotation", None)
    if method == "awq" and _word(entries, "backend") in ("llm-awq", "llm_awq"):
        _require(file, entries, "backend", "autoawq")
    usual = _scheme(file, entries, method, Scheme(None, None))
    overrides = [x for key in ("dynamic", "extra_config") for x in _mapping(file, entries, key).values()]
    overrides = [x for x in overrides if isinstance(x, dict) and x.get("bits") not in (16, 32)]  # Those stay floats.
    schemes = [usual, *(_scheme(file, override, method, usual) for override in overrides)]
    symmetric = None if any("sym" in override for override in overrides) else _flag(file, entries, "sym")
    writers = _mapping(file, entries, "meta").get("quantizer") or []
    writers = [str(writer) for writer in (writers if isinstance(writers, list) else [writers])]
    base_name = entries.get("model_file_base_name")
    return Settings(method, format, {file: schemes}, symmetric, writers, str(base_name) if base_name else None)


def _layout(file: str, entries: dict[str, Any], method: str | None) -> tuple[str | None, str | None]:
    """The method, and GPTQ's format."""
    named = {key: word for key in ("checkpoint_format", "format", "version") if (word := _word(entries, key))}
    if method != "awq" and named.get("version") not in (None, "gemm", *gptq.FORMATS, *_OTHER_LAYOUTS):
        del named["version"]  # The writer's own.
    served = {"gptq": gptq.FORMATS, "awq": ("gemm",), None: (*gptq.FORMATS, "gemm")}[method]
    for key in named:
        _require(file, entries, key, *served)
    if len(layouts := set(named.values())) > 1:
        raise ValueError(f"{file}: {' but '.join(f'{key} is {word}' for key, word in named.items())}; they must agree")
    if not layouts:
        return method, None
    return ("awq", None) if "gemm" in layouts else ("gptq", layouts.pop())


def _auto_round(file: str, entries: dict[str, Any]) -> tuple[str, str | None]:
    packing = _word(entries, "packing_format") or _word(entries, "backend") or ""
    if "awq" in packing:
        return "awq", None
    if "gptq" in packing and "gptqmodel" not in packing:
        return "gptq", "gptq"
    if "gptqmodel" in packing or packing == "auto_round":
        return "gptq", "gptq_v2"
    raise NotImplementedError(f"{file}: packing_format is {packing!r}; warpwave reads auto-round's GPTQ and AWQ ones")


def _parse_compressed_tensors(file: str, entries: dict[str, Any]) -> Settings:
    _require(file, entries, "format", "pack-quantized")
    for key in ("transform_config", "sparsity_config", "kv_cache_scheme"):
        _require(file, entries, key, None)
    groups, schemes, symmetries = _mapping(file, entries, "config_groups"), [], set()
    for name in groups:
        group = _mapping(file, groups, name)
        weights = _mapping(file, group, "weights")
        _require(file, group, "format", None, "pack-quantized")
        _require(file, group, "input_activations", None)
        _require(file, group, "output_activations", None)
        _require(file, weights, "type", None, "int")
        _require(file, weights, "strategy", None, "group", "channel")
        scheme = _scheme(file, weights, "compressed-tensors", Scheme(None, None))
        schemes.append(scheme._replace(group_size=-1) if _word(weights, "strategy") == "channel" else scheme)
        symmetries.add(_flag(file, weights, "symmetric"))
    symmetric = symmetries.pop() if len(symmetries) == 1 else None
    return Settings("compressed-tensors", None, {file: schemes or [Scheme(None, None)]}, symmetric, [], None)


def _scheme(file: str, entries: Mapping[str, Any], method: str | None, usual: Scheme) -> Scheme:
    bits = _integer(file, entries, "bits", "w_bit", "wbits", "num_bits")
    size = _integer(file, entries, "group_size", "q_group_size", "groupsize")
    widths = _WIDTHS.get(method or "gptq", BITS)
    if bits is not None and bits not in widths:
        error = NotImplementedError if 1 <= bits <= 16 else ValueError
        served = ", ".join(map(str, widths))
        raise error(f"{file}: the weights have {bits} bits; warpwave reads {method or 'gptq'} at {served} bits")
    if size is not None and size < 1 and size != -1:
        raise ValueError(f"{file}: group_size is {size}; it must be positive, or -1 for one group")
    return Scheme(bits or usual.bits, size or usual.group_size)


def _require(file: str, entries: Mapping[str, Any], key: str, *served: object) -> None:
    value = entries.get(key)
    if (_word(entries, key) if isinstance(value, str) else None if value in ({}, []) else value) not in served:
        options = " or ".join(json.dumps(option) for option in served if option is not None)
        instead = f"it reads {options}" if options else "it must be empty"
        raise NotImplementedError(f"{file}: {key} is {json.dumps(value)[:80]}, which warpwave cannot read; {instead}")


def _word(entries: Mapping[str, Any], key: str) -> str | None:
    return None if entries.get(key) is None else str(entries[key]).strip().lower() or None


def _integer(file: str, entries: Mapping[str, Any], *aliases: str) -> int | None:
    for key in aliases:
        if (value := entries.get(key)) not in (None, ""):
            if type(value) not in (int, float) or value % 1 != 0:
                raise ValueError(f"{file}: {key} is {json.dumps(value)[:40]}; it must be an integer")
            return int(value)
    return None


def _flag(file: str, entries: Mapping[str, Any], key: str) -> bool | None:
    if (value := entries.get(key)) not in (None, "", True, False):
        raise ValueError(f"{file}: {key} is {json.dumps(value)[:40]}; it must be true or false")
    return None if value in (None, "") else bool(value)


def _mapping(file: str, entries: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := entries.get(key) or {}, dict):
        raise ValueError(f"{file}: {key} is {json.dumps(value)[:40]}; it must be a JSON object")
    return value
