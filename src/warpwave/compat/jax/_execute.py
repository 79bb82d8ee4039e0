"""Planning a call, and running it on its backend."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from warpwave.attn.plan import Plan, make_plan
from warpwave.attn.problem import Problem
from warpwave.attn.tuned import tuned_tiles
from warpwave.compat.jax import _reference, _target
from warpwave.compat.jax._call import Inputs, Posed, Setting, pose
from warpwave.runtime import backends


def forward(setting: Setting, inputs: Inputs) -> tuple[Array, Array]:
    posed, (batch, rows, heads, _) = pose(setting, inputs), inputs.q.shape

    def launch(passes: Any, plan: Plan) -> tuple[Array, Array]:
        out, lse = passes.forward(posed, plan)
        lse = lse.reshape(heads, batch, rows).swapaxes(0, 1) if posed.problem.packed else lse
        return out.reshape(batch, rows, heads, -1), lse

    return _run(setting, posed, launch, lambda: _reference.forward(setting, inputs))


def backward(setting: Setting, inputs: Inputs, out: Array, lse: Array, dout: Array) -> tuple[Array, ...]:
    bias, posed = inputs.bias, pose(setting, inputs)
    problem = posed.problem
    if setting.deterministic and problem.summed_gradients():  # Atomics would sum it in no fixed order.
        whole = inputs._replace(bias=jnp.broadcast_to(bias, tuple(problem.largest_extent)))
        *grads, dbias = backward(setting, whole, out, lse, dout)
        return *grads, dbias.sum([axis for axis, size in enumerate(bias.shape) if size == 1], keepdims=True)

    def launch(passes: Any, plan: Plan) -> tuple[Array, ...]:
        shape, rows = problem.laid_out(problem.out), lse.swapaxes(0, 1) if problem.packed else lse
        grads = passes.backward(posed, plan, out.reshape(shape), rows.reshape(problem.lse_shape), dout.reshape(shape))
        return tuple(grad.reshape(x.shape) for grad, x in zip(grads, inputs, strict=False))

    return _run(setting, posed, launch, lambda: _reference.backward(setting, inputs, out, lse, dout))


def _run(setting: Setting, posed: Posed, launch: Callable[[Any, Plan], Any], reference: Callable[[], Any]) -> Any:
    plan, target = _plan(setting, posed.problem), setting.target
    if plan.backend == "reference" or posed.problem.empty:
        return reference()
    from warpwave.compat.jax import _passes, _xla  # These need Triton.

    if not target.interpreted:
        _xla.check(target)
    if setting.implementation is not None or target.interpreted:
        return launch(_passes, plan)
    # Beside a GPU, JAX may still place a computation on the CPU. Only the branch that is needed gets lowered.
    on_gpu = {"cuda" if target.vendor == "nvidia" else "rocm": lambda: launch(_passes, plan)}
    return jax.lax.platform_dependent(**on_gpu, default=reference)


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
    backends.warn_if_fallen_back(plan.backend, target, plan.declined, setting.implementation, allowed)
    return plan
