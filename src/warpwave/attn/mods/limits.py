"""How far a mod's arguments may go before they leave the tensors that they index."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warpwave.attn.mods.program import Program
from warpwave.attn.variant import Array, Extent, Variant


class Limit(NamedTuple):
    argument: str
    size: int
    what: str  # the tensor's name
    shape: Sequence[int]

    def exceeded(self, needed: int) -> ValueError:
        count = {"b": "sequences", "h": "query heads", "q_idx": "queries", "kv_idx": "keys"}[self.argument]
        return ValueError(
            f"{self.what} has shape {tuple(self.shape)}, which lets {self.argument} take {self.size} values, "
            f"but there are {needed} {count}"
        )


def limits_of(program: Program, variant: Variant, extras: Sequence[Array]) -> Iterator[Limit]:
    """Only bare arguments have one. Computed indices are clamped."""
    names = variant.names.split()
    for slot, axis, argument in program.indexed_axes():
        shape = extras[slot].shape
        if names[slot] in ("score_mod", "mask_fn") or argument.endswith("idx"):  # Else `validate_extras` has seen it.
            yield Limit(argument, shape[axis], variant.spoken(slot), shape)
    if variant.mask_shape and program.mask is not None:
        read = program.graph.reads(program.mask) | {"q_idx", "kv_idx"}
        for argument, size in zip(Extent._fields, variant.mask_shape, strict=True):
            if argument in read:
                yield Limit(argument, size, "the block mask", variant.mask_shape)


def validate_limits(program: Program, variant: Variant, extras: Sequence[Array], extent: Extent) -> None:
    for limit in limits_of(program, variant, extras):
        needed = getattr(extent, limit.argument)
        if needed is not None and needed > limit.size:
            raise limit.exceeded(needed)
    for load in program.loads():
        slot = program.graph[load].value
        if 0 in extras[slot].shape:
            raise ValueError(f"{variant.spoken(slot)} has shape {tuple(extras[slot].shape)}, so nothing to index")
