"""Inside `shard_map`, each value's type names the mesh axes along which it varies. JAX does not infer them for us."""

from typing import Any

import jax


def varying_alike(tree: Any, *others: Any) -> Any:
    """The arrays of `tree`, marked as varying along every axis that any of them, or of `others`, varies along."""
    axes = frozenset().union(*map(_varying, jax.tree.leaves((tree, others))))

    def marked(x: jax.Array) -> jax.Array:
        missing = axes - _varying(x)
        return jax.lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(marked, tree)


def _varying(x: jax.Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying
