"""Liger Kernel on one model, with nothing of it left where another model could meet it."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from functools import partial
from importlib import metadata
from typing import Any

from transformers.models.llama import modeling_llama

from warpwave.bench.finetune.job import Contender


def contender(model: Any) -> Contender:
    """Patch a PEFT model with Liger's defaults: rotary, RMSNorm, SwiGLU and the loss fused with the head.

    Given a model, Liger binds all but rotary to it. It also rebinds names in Transformers' module, which every Llama
    reads. So those are taken back at once, and lent again for this model's steps.
    """
    apply = importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama
    names = vars(modeling_llama)
    before = dict(names)
    try:
        apply(model=model.get_base_model())
    finally:
        theirs = {name: names[name] for name, value in before.items() if names[name] is not value}
        names.update(before)
    return Contender(model, context=partial(_rebound, theirs))


def version() -> str | None:
    try:
        return metadata.version("liger-kernel")
    except metadata.PackageNotFoundError:
        return None


@contextlib.contextmanager
def _rebound(theirs: Mapping[str, object]) -> Iterator[None]:
    names = vars(modeling_llama)
    before = {name: names[name] for name in theirs}
    names.update(theirs)
    try:
        yield
    finally:
        names.update(before)
