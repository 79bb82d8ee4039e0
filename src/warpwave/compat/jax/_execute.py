"""Planning a call, and running it on the kernels or on the host."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from warpwave.attn.plan import Plan, make_plan
from warpwave.attn.problem import Problem
from warpwave.attn.tuned import tuned_tiles
from warpwave.compat.jax import _host, _target
from warpwave.compat.jax._call import Inputs, Posed, Setting, pose
from warpwave.runtime import backends


def forward(setting: Setting, inputs: Inputs) -> tuple[Array, Array]:
    posed, (batch, rows, heads, _) = pose(setting, inputs), inputs.q.shape
    out, lse = _run(setting, posed, lambda passes, plan: passes.forward(posed, plan))
    if posed.problem.packed:
        lse = lse.reshape(heads, batch, rows).swapaxes(0, 1)
    return out.reshape(batch, rows, heads, out.shape[-1]), lse


def backward(setting: Setting, inputs: Inputs, out: Array, lse: Array, dout: Array) -> tuple[Array, ...]:
    bias, posed = inputs.bias, pose(setting, inputs)
    if setting.deterministic and posed.problem.summed_gradients():  # Atomics would sum it in no fixed order.
        whole = inputs._replace(bias=jnp.broadcast_to(bias, tuple(posed.problem.largest_extent)))
        *grads, dbias = backward(setting, whole, out, lse, dout)
        return *grads, dbias.sum([axis for axis, size in enumerate(bias.shape) if size == 1], keepdims=True)
    problem = posed.problem
    out, dout = (x.reshape(problem.laid_out(problem.out)) for x in (out, dout))
    lse = lse.swapaxes(0, 1).reshape(problem.lse_shape) if problem.packed else lse
    grads = _run(setting, posed, lambda passes, plan: passes.backward(posed, plan, out, lse, dout))
    return tuple(grad.reshape(x.shape) for grad, x in zip(grads, inputs, strict=False))


def _run(setting: Setting, posed: Posed, run: Callable[[Any, Plan], Any]) -> Any:
    plan = _plan(setting, posed.problem)
    if plan.backend == "reference" or posed.problem.empty:
        return run(_host, plan)
    from warpwave.compat.jax import _passes, _xla  # These need Triton.

    if not setting.target.interpreted:
        _xla.check(setting.target)
    if setting.implementation is not None or setting.target.interpreted:
        return run(_passes, plan)
    # Beside a GPU, JAX may still place a computation on the CPU. Only the branch that is needed gets lowered.
    on_gpu = {"cuda" if setting.target.vendor == "nvidia" else "rocm": lambda: tuple(run(_passes, plan))}
    return jax.lax.platform_dependent(**on_gpu, default=lambda: tuple(run(_host, plan)))


def _plan(setting: Setting, problem: Problem) -> Plan:
    target, allowed, fused = setting.target, setting.best_allowed, setting.implementation == "cudnn"
    if target.vendor and not _target.launches_hopper():
        if setting.implementation == "hopper":
            raise NotImplementedError(
                "backend 'hopper' cannot run this call: it needs JAX 0.11.2 or later, and an H100"
            )
        allowed = "reference" if allowed == "reference" else "portable"
    plan = make_plan(problem, target, allowed, tuned_tiles(problem, target))
    if plan.backend == "reference" and fused:
        raise NotImplementedError(f"implementation='cudnn' asks for a fused kernel, but {plan.declined['portable']}")
    if plan.backend == "reference" and "reference" not in (setting.implementation, allowed):
        backends.warn_of_reference(target, plan.declined["portable"])
    return plan
