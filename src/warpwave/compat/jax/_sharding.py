"""What a value's type says of a mesh, which JAX does not carry through a custom call."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from warpwave.compat.jax._call import Inputs


def shard_by_shard(attend: Callable[[Inputs], Any], inputs: Inputs) -> Any:
    """Under explicit sharding, each device takes the batch rows and heads that q has there. Other axes are gathered."""
    shardings = [jax.typeof(x).sharding for x in inputs if x is not None]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return attend(inputs)
    batch, heads = shardings[0].spec[0], shardings[0].spec[2]
    heads = heads if heads == shardings[1].spec[2] else None

    def spec(name: str, x: jax.Array) -> PartitionSpec:
        if name in ("bias", "mask"):
            return PartitionSpec(
                *(axis if size > 1 else None for axis, size in zip((batch, heads), x.shape, strict=False))
            )
        return PartitionSpec(batch, None, heads) if x.ndim == 4 else PartitionSpec(batch)

    specs = Inputs(*(x if x is None else spec(name, x) for name, x in zip(Inputs._fields, inputs, strict=True)))
    inputs = jax.tree.map(lambda x, own: jax.reshard(x, jax.NamedSharding(mesh, own)), inputs, specs)
    results = specs.q, PartitionSpec(batch, heads)
    return jax.shard_map(attend, mesh=mesh, in_specs=(specs,), out_specs=results, axis_names={*mesh.explicit_axes})(
        inputs
    )


def varying_alike(tree: Any, *others: Any) -> Any:
    """In `shard_map`: the arrays of `tree`, marked as varying along every axis that any here varies along."""
    axes = frozenset().union(*map(_varying, jax.tree.leaves((tree, others))))

    def marked(x: jax.Array) -> jax.Array:
        missing = axes - _varying(x)
        return jax.lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(marked, tree)


def _varying(x: jax.Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying
