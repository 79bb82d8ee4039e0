"""The `torch.library` ops of `cached_attention`: one that only reads the cache, and one that appends to it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import ops
from warpwave.attn.cache import execute
from warpwave.attn.cache.problem import Setting, Tensors
from warpwave.attn.problem import NO_INDICES, Options
from warpwave.layers.mapping import one_at_a_time

_COUNT, _OWN = len(Tensors._fields), len(Tensors._fields) + len(Setting._fields)
_REST = ", ".join(f"Tensor? {name}" for name in Tensors._fields[4:])
_REST += f", float k_factor, float v_factor, bool interleaved, SymInt? splits, {ops.VARIED}) -> (Tensor, Tensor)"


def call(x: Tensors, setting: Setting, options: Options, extras: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    settings = ops.pack((), [y.detach() for y in extras], options)
    # The caches are not detached, so that a tracer sees them written.
    tensors = [y if y is None or (i in (1, 2) and not y.requires_grad) else y.detach() for i, y in enumerate(x)]
    return (_reading if x.k is None else _appending)(*tensors, *setting, *settings)


def _unpack(args: Sequence[Any]) -> tuple[Tensors, Setting, Options, tuple[Tensor, ...]]:
    _, options, extras = ops.unpack((*NO_INDICES, *args[_OWN:]))
    return Tensors(*args[:_COUNT]), Setting(*args[_COUNT:_OWN]), options, extras


def _run(*args: Any) -> tuple[Tensor, Tensor]:
    return execute.run(*_unpack(args), True)


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    x = Tensors(*args[:_COUNT])
    if x.k is not None:
        _refuse_shared_inputs(x.k_cache, x.v_cache)
        _fix_offset(x.k_cache)
        _fix_offset(x.v_cache)
    problem = execute.describe(*_unpack(args)).attention
    return args[0].new_empty(problem.out), args[0].new_empty(problem.lse_shape, dtype=torch.float32)


def _refuse_shared_inputs(k_cache: Any, v_cache: Any) -> None:
    """Inductor copies the second of two written inputs that share a storage, and in torch 2.11 from the wrong place."""
    shape_env = getattr(getattr(k_cache, "fake_mode", None), "shape_env", None)
    if torch.__version__ >= "2.13" or shape_env is None:
        return
    inputs = [tracked.fake for tracked in shape_env.tracked_fakes or ()]
    given = all(any(cache is x for x in inputs) for cache in (k_cache, v_cache))
    if given and k_cache.untyped_storage()._cdata == v_cache.untyped_storage()._cdata:
        raise NotImplementedError(
            "before torch 2.13, torch.compile cannot append to a k_cache and a v_cache that are given as views of one "
            "tensor; allocate them apart, or pass the whole tensor and index it inside the compiled function"
        )


def _fix_offset(cache: Tensor) -> None:
    """Inductor takes a symbolic offset of a view that an op writes for 0, and would have us write the wrong memory.

    So the graph is specialised on every size that the offset depends on.
    """
    offset = cache.storage_offset()
    if isinstance(offset, torch.SymInt):
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)


def _mapped(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    appends = Tensors(*args[:_COUNT]).k is not None
    if info.batch_size == 0:
        raise ValueError("vmap cannot map cached_attention over an axis of size 0")
    if appends and None in in_dims[1:3]:
        raise ValueError(
            "vmap cannot append to a cache that it does not map over: every entry would write the same slots"
        )
    op = _appending if appends else _reading
    results = [op(*one) for one in one_at_a_time(args, in_dims, info.batch_size)]
    return tuple(torch.stack(x) for x in zip(*results, strict=True)), (0, 0)


def _define(name: str, caches: str, mutated: tuple[str, ...]) -> Any:
    op = torch.library.custom_op(
        name, _run, mutates_args=mutated, schema=f"(Tensor q, {caches}, Tensor lengths, {_REST}"
    )
    op.register_fake(_fake)
    op.register_vmap(_mapped)
    return op


_reading = _define("warpwave::cached_attention", "Tensor k_cache, Tensor v_cache", ())
_appending = _define("warpwave::append_and_attend", "Tensor(a!) k_cache, Tensor(b!) v_cache", ("k_cache", "v_cache"))
