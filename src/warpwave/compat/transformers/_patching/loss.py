"""Causal language models: given labels, the head and the loss are run together, a piece at a time.

The model's own forward runs, on a twin whose head puts its work off and whose loss function is ours. So whatever
else that forward does, such as a softcap or a router's loss, still happens.
"""

import inspect
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from warpwave.compat.transformers._patching import inspection, swap
from warpwave.compat.transformers._patching.deferred import Deferred, Recipe, warn_of_logits
from warpwave.layers.cross_entropy.ops import Head, cross_entropy
from warpwave.layers.cross_entropy.problem import Squash


@dataclass(frozen=True)
class Loss:
    head: str  # the child's name
    labels_at: int  # among the positional arguments
    eval_logits: bool
    backend: str | None

    def __call__(self, model: Any, stock: swap.Stock, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        if labels is None or (self.eval_logits and not model.training):
            return stock(model, *args, **kwargs)
        head = model._modules[self.head]
        if reason := _obstacle(model, head):
            warn_of_logits(type(model).__name__, reason)
            return stock(model, *args, **kwargs)
        modules = model._modules | {self.head: _Deferring(head, type(model).__name__)}
        twin = swap.twin(model, _modules=modules, _loss_function=partial(_loss, head, self.backend))
        before = dict(vars(twin))
        output = stock(twin, *args, **kwargs)
        vars(model).update({name: x for name, x in vars(twin).items() if name not in before or before[name] is not x})
        return _without_logits(output)


def is_candidate(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and _head_name(module) is not None


def recognise(model: Any, eval_logits: bool, backend: str | None) -> Loss | None:
    name, arguments = _head_name(model), [*inspect.signature(swap.stock_class(model).forward).parameters][1:]
    if name is None or "labels" not in arguments or "loss_function" not in inspection.names_in_forward(model):
        return None
    if model.loss_function is not ForCausalLMLoss or not hasattr(model._modules[name], "out_features"):
        return None
    return Loss(name, arguments.index("labels"), eval_logits, backend)


def _head_name(model: Any) -> str | None:
    head = inspection.attempt(model.get_output_embeddings)
    return next((name for name, child in model._modules.items() if child is head and head is not None), None)


def _obstacle(model: Any, head: nn.Module) -> str | None:
    if torch.compiler.is_compiling():
        return "it is compiled whole; compile its layers instead"
    if model.loss_function is not ForCausalLMLoss:
        return "it was given a loss function of its own"
    if any(inspection.is_hooked(part) for part in head.modules() if part is not head or not _is_sharded(head)):
        return "its output head has hooks, which expect them"
    return None


def _is_sharded(module: nn.Module) -> bool:
    """By FSDP2, which gathers the weights when the module is called."""
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


class _Deferring:
    def __init__(self, head: Any, model: str) -> None:
        self._head, self._model = head, model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs or not inspection.is_plain(args[0]):
            warn_of_logits(self._model, "its head's input is no plain float tensor, or is being traced")
            return self._head(*args, **kwargs)
        recipe = Recipe(args[0], Squash(), partial(self._head, args[0]))
        return Deferred.of(recipe, self._head.out_features, self._model)


def _loss(
    head: Any,
    backend: str | None,
    logits: Tensor,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Tensor:
    """After the first two, the arguments of Transformers' loss."""
    if not isinstance(logits, Deferred) or logits.made is not None or logits.shape[-1] != vocab_size:
        real = logits.computed() if isinstance(logits, Deferred) else logits
        return ForCausalLMLoss(real, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    project = inspection.in_present_mode(head, head.forward)
    fused = Head(project, partial(inspection.trained, head), vocab_size, logits.recipe.squash)
    score = partial(
        cross_entropy, head=fused, labels=shift_labels, count=num_items_in_batch, ignored=ignore_index, backend=backend
    )
    if not _is_sharded(head):
        return score(logits.recipe.hidden)
    own = vars(head).get("forward")
    vars(head)["forward"] = score  # One call of the head, and so one gathering, then serves every piece.
    try:
        return head(logits.recipe.hidden)
    finally:
        del vars(head)["forward"]
        if own is not None:
            vars(head)["forward"] = own


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(x, Deferred) else x for x in output)
    if not is_dataclass(output) or isinstance(output, type):
        return output
    values = {field.name: getattr(output, field.name) for field in fields(output)}
    return type(output)(**{name: None if isinstance(x, Deferred) else x for name, x in values.items()})
