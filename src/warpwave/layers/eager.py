"""When a call may skip PyTorch's dispatcher and its cost."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))


def transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work. Both must meet an autograd.Function."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def unobserved(a: Tensor, b: Tensor, c: Tensor, *others: Tensor | None) -> bool:
    """Whether nothing traces or transforms a call on these tensors."""
    return (
        not is_compiling()
        and type(a) in _PLAIN
        and type(b) in _PLAIN
        and type(c) in _PLAIN
        and (not others or _PLAIN.issuperset(map(type, others)))
        and not (a.is_meta or _len_torch_dispatch_stack() or _is_tracing() or _are_functorch_transforms_active())
        and forward_ad._current_level < 0
    )


def holds_its_values(grad: Tensor) -> bool:
    """Autograd also hands over tensors that look plain but are batched, or zero or negated by a flag alone."""
    if is_compiling() or type(grad) is not Tensor:
        return False
    return torch._C._has_storage(grad) and not (grad._is_zerotensor() or grad.is_neg())
