"""Questions that the parts ask of a module, as it is patched or at each call."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from warpwave.compat.transformers._patching.swap import stock_class
from warpwave.layers import eager
from warpwave.layers.operands import FLOATS


def is_plain(x: Any, *others: Tensor | None) -> bool:
    """Whether the kernels may have x. Whatever traces, transforms or distributes a call gets the model's own code."""
    return eager.unobserved(x, x, x, *others) and x is not None and x.dtype in FLOATS and x.dim() > 0


def is_hooked(module: nn.Module) -> bool:
    """Whether anything waits for this module to be called: a hook, or sharding, which gathers its weights then."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or type(module).__module__.startswith("torch.distributed")
    )


def is_bare(module: nn.Module, kind: type) -> bool:
    """Whether calling the module would run the forward of `kind`, and nothing else."""
    return stock_class(module) is kind and "forward" not in vars(module) and not is_hooked(module)


def trained(module: nn.Module) -> list[Tensor]:
    """What needs gradients in the module. The first FSDP holds weights that are not parameters."""
    found = {
        id(x): x
        for part in module.modules()
        for x in (*part._parameters.values(), vars(part).get("weight"), vars(part).get("bias"))
        if isinstance(x, Tensor) and x.requires_grad
    }
    return list(found.values())


def in_present_mode(module: nn.Module, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For a backward that calls it again: `train()` or `eval()` before then must not change its dropout."""
    modes = [(part, part.training) for part in module.modules()]

    def call(x: Tensor) -> Tensor:
        switched = [(part, mode) for part, mode in modes if part.training != mode]
        for part, mode in switched:
            part.training = mode
        try:
            return function(x)
        finally:
            for part, mode in switched:
                part.training = not mode

    return call


def takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(stock_class(module).forward).parameters) == 2


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(stock_class(module).forward), "__code__", None)
    return () if code is None else code.co_names


def noise(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def attempt(probe: Callable[..., Any], *args: Any) -> Any:
    """What a model's own code gives on made-up input, or None if it raises. The random generator is left as it was."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        try:
            return probe(*args)
        except Exception:
            return None


def agree(got: Any, want: Tensor) -> bool:
    """To float32's rounding. Names and configs are no guide to what a layer computes, so each is tried."""
    return isinstance(got, Tensor) and got.shape == want.shape and torch.allclose(got.float(), want, 2e-5, 2e-5)
