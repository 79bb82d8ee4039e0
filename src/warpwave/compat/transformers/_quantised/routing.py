"""Steer `from_pretrained` to our quantizer for the checkpoints that we read, and leave every other as it was.

Transformers picks a quantizer from config.json alone, before it knows of any other file. But the settings may be
elsewhere or nowhere, and only the files tell whether we can serve them. So a load starts as usual, and is watched up
to the point where its weights are found. If those are quantised, it starts again: with our quantizer, or else with
whatever Transformers would have used. An ordinary model costs one more look at its headers, and no more requests.
"""

import functools
import inspect
import warnings
import zipfile
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from warpwave.compat.transformers._quantised.configs import accept_resaved_configs
from warpwave.compat.transformers._quantised.hub import folder_of
from warpwave.compat.transformers._quantised.placing import CannotPlace
from warpwave.compat.transformers._quantised.quantizer import Quantizer
from warpwave.compat.transformers._wrapping import in_place_of, is_wrapped
from warpwave.quant.formats import settings, shards
from warpwave.quant.formats.checkpoint import Checkpoint
from warpwave.quant.formats.folder import Folder

_PARALLEL = ("tp_plan", "tp_size", "distributed_config")


@dataclass(eq=False)
class _Scout(Exception):
    """What a watched load has learnt. It is raised to end that load."""

    method: str | None = None  # as config.json or the caller's config names it
    config: Any = None
    request: Mapping[str, Any] | None = None  # the arguments by which Transformers would find the weights
    failure: Exception | None = None  # why it could not


class _Unserved(NotImplementedError, ImportError):
    """Neither we nor an installed package can load it. Without us that is an ImportError, which callers may catch."""


_load: ContextVar[_Scout | Quantizer | None] = ContextVar("warpwave_load", default=None)


def route_quantised_checkpoints() -> None:
    """Once."""
    accept_resaved_configs()
    internals: Any = modeling_utils
    stock = inspect.getattr_static(PreTrainedModel, "from_pretrained").__func__
    if is_wrapped(stock):
        return
    if not all(hasattr(internals, name) for name in ("get_hf_quantizer", "_get_resolved_checkpoint_files")):
        warnings.warn("warpwave cannot load quantised checkpoints in this version of Transformers", stacklevel=3)
        return

    @in_place_of(PreTrainedModel, "from_pretrained")
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        def run(state: _Scout | Quantizer | None) -> Any:
            token = _load.set(state)
            try:
                return stock(cls, *args, **kwargs)
            finally:
                _load.reset(token)

        if kwargs.get("gguf_file") or kwargs.get("state_dict") is not None:
            return run(None)
        try:
            return run(_Scout())
        except _Scout as raised:
            scout = raised.with_traceback(None)
        return _second_attempt(run, scout, kwargs)

    internals.get_hf_quantizer = _choosing(internals.get_hf_quantizer)
    internals._get_resolved_checkpoint_files = _finding(internals._get_resolved_checkpoint_files)


def _choosing(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def get_hf_quantizer(config: Any, quantization_config: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        state = _load.get()
        if isinstance(state, Quantizer):
            config.quantization_config = state.quantization_config
            return state, config, device_map
        if state is not None:
            state.config, state.method = config, _method(_section(config))
            if state.method in settings.METHODS:
                return None, config, device_map  # The next step ends this load.
        chosen = stock(config, quantization_config, device_map, *args, **kwargs)
        if state is not None and state.method is not None and chosen[0] is not None and chosen[0].pre_quantized:
            _load.set(None)  # The checkpoint is another package's.
        return chosen

    return get_hf_quantizer


def _finding(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def find_files(*args: Any, **kwargs: Any) -> Any:
        state = _load.get()
        _load.set(None)  # The model's constructor may load others.
        if state is None:
            return stock(*args, **kwargs)
        if isinstance(state, Quantizer):
            return state.files()
        state.request = inspect.signature(stock).bind(*args, **kwargs).arguments
        if state.method in settings.METHODS:
            raise state
        try:
            found = stock(*args, **kwargs)
            if not any(_holds_codes(file, anyones=state.method is not None) for file in found[0] or ()):
                return found
        except (OSError, ValueError, KeyError) as error:
            state.failure = error
        raise state

    return find_files


def _second_attempt(run: Callable[[Quantizer | None], Any], scout: _Scout, kwargs: Mapping[str, Any]) -> Any:
    section, asked = _section(scout.config), kwargs.get("quantization_config")
    # Without such a name Transformers would take the model for one in floats, and make up its weights.
    has_other_route = isinstance(section, dict) and section.get("quant_method") in AUTO_QUANTIZER_MAPPING
    if has_other_route and asked is not None and _is_installed(section):
        return run(None)  # The options are that package's.

    def hand_over(error: Exception) -> Any:
        if not has_other_route:
            raise error
        try:
            return run(None)
        except ImportError as missing:
            raise _Unserved(f"{error}. Transformers needs another package for it: {missing}") from None

    try:
        if (checkpoint := _open(scout)) is not None:
            _check_options(kwargs)
    except NotImplementedError as error:
        return hand_over(error)
    except ValueError as error:
        if not (has_other_route and _is_installed(section)):
            raise
        warnings.warn(f"warpwave leaves this checkpoint to the installed package: {error}", stacklevel=3)
        checkpoint = None
    if checkpoint is None:
        return run(None)
    try:
        return run(Quantizer(checkpoint, kwargs.get("key_mapping"), bool(kwargs.get("ignore_mismatched_sizes"))))
    except CannotPlace as error:
        return hand_over(error)


def _open(scout: _Scout) -> Checkpoint | None:
    """None if it turns out not to be quantised."""
    assert scout.request is not None
    model, variant = scout.request["pretrained_model_name_or_path"], scout.request.get("variant")
    if model is None:
        return None
    try:
        folder = folder_of(model, scout.request.get("download_kwargs") or {})
    except (OSError, ValueError):
        if scout.failure is None:
            raise
        return None
    if scout.failure is not None and not any(_may_be_ours(name) for name in folder.names):
        return None
    try:
        checkpoint = Checkpoint(
            folder, scout.request.get("transformers_explicit_filename") or _variant(folder, variant)
        )
    except (ValueError, NotImplementedError) as error:
        if isinstance(scout.failure, OSError) and scout.method is None and folder.names.isdisjoint(settings.OWN_FILES):
            # It may be any model: keep the error's type.
            raise OSError(f"{error}. Transformers says: {scout.failure}") from None
        raise
    if not checkpoint.layers and scout.failure is None and scout.method is None:
        raise NotImplementedError(f"{folder.place} has quantised weights only in a pickle, which warpwave never opens")
    return checkpoint if checkpoint.layers else None


def _may_be_ours(name: str) -> bool:
    return name.endswith((".safetensors", ".pt")) or name in settings.OWN_FILES


def _variant(folder: Folder, variant: str | None) -> str | None:
    if variant is None:
        return None
    index = f"model.safetensors.index.{variant}.json"
    return index if index in folder.names else f"model.{variant}.safetensors"


def _check_options(kwargs: Mapping[str, Any]) -> None:
    if given := [key for key in _PARALLEL if kwargs.get(key) is not None]:
        raise NotImplementedError(f"warpwave cannot split a quantised layer over GPUs; use device_map, not {given[0]}")
    if (asked := _entries(kwargs.get("quantization_config"))) is None:
        return
    if _method(asked) not in settings.METHODS:
        raise ValueError(f"the checkpoint is already quantised, so a {_method(asked)} quantization_config cannot apply")
    if asked.get("dequantize") or asked.get("run_compressed") is False:
        raise NotImplementedError("quantization_config asks for dequantised weights, and warpwave keeps them packed")


def _holds_codes(file: str, anyones: bool) -> bool:
    """`anyones` counts other layouts too: under a method that it does not know, Transformers makes up the weights."""
    if str(file).endswith(".safetensors"):
        if anyones:
            return shards.first_packed(shards.header(Path(file))) is not None
        with shards.opened(file) as tensors:
            return shards.is_quantised(tensors.keys())
    # The names lie in a pickle as plain bytes. In torch's older format, it comes before the tensors.
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            listing = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    else:
        with open(file, "rb") as stream:
            listing = stream.read(2**20)
    return any(ending.encode() in listing for ending in shards.CODES)


def _is_installed(section: Any) -> bool:
    """Whether Transformers has what it needs to load such a checkpoint without us."""
    try:
        AutoHfQuantizer.from_config(dict(section), pre_quantized=True).validate_environment(device_map=None)
    except Exception:  # A missing package, or a config or a machine that it rejects.
        return False
    return True


def _section(config: Any) -> dict[str, Any] | None:
    places = (config, config.get_text_config(decoder=True))
    return next(filter(None, (_entries(getattr(place, "quantization_config", None)) for place in places)), None)


def _entries(section: Any) -> dict[str, Any] | None:
    section = section.to_dict() if hasattr(section, "to_dict") else section
    return section if isinstance(section, dict) else None


def _method(section: Mapping[str, Any] | None) -> str | None:
    if section is None:
        return None
    if section.get("load_in_4bit") is True or section.get("load_in_8bit") is True:
        return "bitsandbytes"
    name = section.get("quant_method") or "gptq"  # The oldest name none, and Transformers refuses them.
    return str(getattr(name, "value", name)).strip().lower()
