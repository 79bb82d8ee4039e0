"""For an op's vmap rule, where the mapped axis cannot join another."""

from collections.abc import Iterator, Sequence
from typing import Any


def one_at_a_time(args: Sequence[Any], in_dims: Sequence[Any], size: int) -> Iterator[list[Any]]:
    """The arguments of each of the `size` calls. A list of tensors among them has a list of dims."""
    return (_picked(args, in_dims, index) for index in range(size))


def _picked(x: Any, dim: Any, index: int) -> Any:
    if isinstance(dim, list | tuple):
        return [_picked(item, its_dim, index) for item, its_dim in zip(x, dim, strict=True)]
    return x if dim is None else x.select(dim, index)
