"""`patch`, and its account of what it did."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from warpwave.compat.transformers._models import NAME
from warpwave.compat.transformers._patching import inspection, mlps, norms, swap
from warpwave.compat.transformers._patching import lora as loras
from warpwave.compat.transformers._patching import loss as losses
from warpwave.compat.transformers._patching import offload as offloads
from warpwave.compat.transformers._patching import rotary as rotaries
from warpwave.compat.transformers._registry import register
from warpwave.runtime import backends

_SERVED = {
    "norm": "an RMSNorm that scales by its weight, or by one plus its weight",
    "rotary": "a rotation of the halves of each head",
    "mlp": "a gated MLP with SiLU or GELU's tanh form",
    "lora": "plain LoRA on a torch or a warpwave linear layer",
    "loss": "Transformers' causal loss on a linear head",
    "offload": "a layer that Transformers can checkpoint",
}


@dataclass(frozen=True)
class Patched:
    """For each part that was asked for: how many modules now run it, and why any others do not."""

    patched: dict[str, int] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        counts = ", ".join(f"{part} ({count})" for part, count in self.patched.items())
        return "\n".join([f"patched: {counts or 'nothing'}", *(f"left: {x}: {why}" for x, why in self.left.items())])


def patch(
    model: nn.Module,
    *,
    attention: bool = True,
    norm: bool = True,
    rotary: bool = True,
    mlp: bool = True,
    lora: bool = True,
    loss: bool = True,
    mlp_tile: mlps.Tile = "auto",
    offload: bool = False,
    eval_logits: bool = True,
    backend: str | None = None,
) -> Patched:
    """Put warpwave's training kernels into a Transformers model, or a PEFT model of one, in place.

    Call it before DDP or FSDP. A module that computes something else is left as it is, and named in the result.
    Calling it again replaces the earlier choices, except that `attention=False` leaves the attention as it is.

    `mlp_tile` is the most tokens that an MLP takes at once: None is all, and "auto" as many as give 64 MiB inside it.
    `offload` keeps the checkpoints of gradient checkpointing in host memory. Given labels, the model returns no logits
    while it trains, nor in `eval()` if `eval_logits` is False. `backend` is that of the norm, rotary, MLP and loss: run
    there, or raise.
    """
    _check(model, mlp_tile, backend)
    done, modules = Patched(), list(model.modules())
    if attention:
        _switch_attention(next(x for x in modules if isinstance(x, PreTrainedModel)), done)
    for module in modules:
        for role in (swap.FORWARD, swap.CALL, swap.ADOPT):
            swap.install(module, role, None)
    parts: list[tuple[str, bool, Callable[[nn.Module], bool], Callable[[nn.Module], Any]]] = [
        ("norm", norm, norms.is_candidate, partial(norms.recognise, backend=backend)),
        ("rotary", rotary, rotaries.is_candidate, partial(rotaries.recognise, backend=backend)),
        ("mlp", mlp, mlps.is_candidate, partial(mlps.recognise, tile=mlp_tile, backend=backend)),
        ("lora", lora, loras.is_candidate, loras.recognise),
        ("loss", loss, losses.is_candidate, partial(losses.recognise, eval_logits=eval_logits, backend=backend)),
        ("offload", offload, offloads.is_candidate, lambda layer: offloads.offloading),
    ]
    for part, wanted, is_candidate, recognise in parts:
        if wanted:
            _patch_part(part, list(filter(is_candidate, modules)), recognise, done)
    if lora:
        _await_adapters(modules, done)
    return done


def _check(model: object, mlp_tile: object, backend: str | None) -> None:
    if not isinstance(model, nn.Module) or not any(isinstance(x, PreTrainedModel) for x in model.modules()):
        raise TypeError(f"patch takes a Transformers model or a PEFT model of one, not {type(model).__name__}")
    if mlp_tile not in (None, "auto") and (type(mlp_tile) is not int or mlp_tile < 1):
        raise ValueError(f"mlp_tile is {mlp_tile!r}; it must be a positive number of tokens, 'auto', or None")
    backends.check_name(backend)
    if any(type(x).__module__.startswith("torch.distributed.fsdp") for x in model.modules()):
        raise ValueError("the model is already sharded by FSDP; patch it first")


def _switch_attention(model: PreTrainedModel, done: Patched) -> None:
    register()
    with contextlib.suppress(NotImplementedError):  # The refusal is reported below.
        model.set_attn_implementation(NAME)
    if model.config._attn_implementation == NAME:
        layers = [x for x in model.modules() if "ALL_ATTENTION_FUNCTIONS" in inspection.names_in_forward(x)]
        if layers:
            done.patched["attention"] = len(layers)
            return
    done.left["attention"] = f"no layer of {type(model).__name__} calls Transformers' attention interface"


def _patch_part(part: str, candidates: list[nn.Module], recognise: Callable[[nn.Module], Any], done: Patched) -> None:
    others: Counter[str] = Counter()
    for module in candidates:
        own = recognise(module)
        if own is None or (swap.is_rewritten(module) and part != "offload"):
            others[type(module).__name__ + ("" if own is None else " with a replaced forward")] += 1
        else:
            swap.install(module, swap.CALL if part == "offload" else swap.FORWARD, own)
            done.patched[part] = done.patched.get(part, 0) + 1
    if others:
        done.left[part] = f"{', '.join(f'{name} ({count})' for name, count in others.items())}: not {_SERVED[part]}"
    elif not candidates:
        done.left[part] = "the model has none"


def _await_adapters(modules: list[nn.Module], done: Patched) -> None:
    for module in modules:
        theirs = not type(module).__module__.startswith(("torch.", "peft."))
        if theirs and any(isinstance(x, nn.Linear) or loras.is_candidate(x) for x in module.children()):
            swap.install(module, swap.ADOPT, loras.adopt)
    if not any(map(loras.is_candidate, modules)):
        done.left["lora"] = "the model has none yet; layers that PEFT adds are patched as they come"
