"""Choosing a backend and its tiles: a pure function of the problem and the target."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from warpwave.attn import tuning
from warpwave.attn.hopper import tuning as hopper
from warpwave.attn.mods.band import as_window
from warpwave.attn.problem import MAX_ROWS, Problem
from warpwave.runtime import backends
from warpwave.runtime.target import Target

FEW_QUERIES = 16


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call would run. `backend` is public; print the rest."""

    backend: str
    target: Target
    tiles: dict[str, tuning.Tiles]  # by pass
    declined: dict[str, str]  # the faster backends, each with its reason

    def __str__(self) -> str:
        lines = [f"backend {self.backend} on {self.target.name}"]
        lines += [f"  {name}: {tiles} ({tiles.source})" for name, tiles in self.tiles.items()]
        lines += [f"  {name} declined: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)


class Decode(NamedTuple):
    """Whether a call is for the decode kernel, and what its cache is like."""

    wanted: bool
    float8: bool = False
    paged: bool = False


def make_plan(
    problem: Problem,
    target: Target,
    best_allowed: str | None,
    overrides: Mapping[str, tuning.Tiles] | None = None,
    decode: Decode | None = None,
) -> Plan:
    """The requested backend, or else the fastest that serves, from `best_allowed` down.

    `overrides` replace the shipped tiles of the portable backend, by pass. `decode` is for a call on a cache.
    """
    decode = decode or Decode(_has_few_queries(problem))
    backend, declined = backends.choose(
        problem.options.backend,
        best_allowed,
        target,
        functools.partial(_cannot_serve, problem),
        functools.partial(_only_if_asked, decode),
    )
    if backend == "reference":
        return Plan(backend, target, {}, declined)
    dim = max(problem.q.dim, problem.v.dim)
    if backend == "portable" and decode.wanted:
        shipped = tuning.decode_tiles(
            target, problem.dtype, dim, problem.decoded_rows, _decode_kind(problem, target, decode)
        )
        chosen = (overrides or {}).get("decode", shipped)
        stages = 1 if problem.program.loads_by_score() else chosen.stages
        return Plan(backend, target, {"decode": chosen._replace(stages=stages)}, declined)
    table = tuning.portable_table(target, problem.dtype)
    tiles = hopper.tiles(problem.q.dim, problem.v.dim) if backend == "hopper" else table.tiles(dim)
    if backend == "hopper" and (
        problem.options.deterministic or problem.program.partials or dim > hopper.WIDEST_WITH_DQ
    ):
        # Its own backward adds to dq in no fixed order, and has no registers for the gradients of a mod's tensors.
        tiles["dq"] = table.tiles(dim)["dq"]
    if backend == "portable":
        tiles = {name: (overrides or {}).get(name, shipped) for name, shipped in tiles.items()}
    if problem.program.loads_tiles():  # In Triton's kernels those take registers, and room in every stage.
        most = 1 if problem.program.loads_by_score() else 2  # Triton fails to fetch ahead what a product decides.
        for name in tiles.keys() - (hopper.PASSES if backend == "hopper" else ()):
            tiles[name] = tiles[name]._replace(stages=min(tiles[name].stages, most), registers=0)
    return Plan(backend, target, tiles, declined)


def _has_few_queries(problem: Problem) -> bool:
    """The host does not know a packed sequence's length, only that there is at most one query for each."""
    variant, spans = problem.variant, problem.indices.first
    if not problem.options.inference or variant.gradients or variant.dropout:
        return False
    if as_window(problem).program.mask is not None:  # Only the forward skips the blocks that a mask hides.
        return False
    if problem.packed:
        return problem.q.row <= problem.sequences and (spans is None or spans.shape[1] <= FEW_QUERIES)
    return problem.q.row <= FEW_QUERIES


def _decode_kind(problem: Problem, target: Target, decode: Decode) -> str:
    """A deterministic call gets the same tiles, and so the same bits, with pages as without."""
    mods = not (problem.program.score is problem.program.mask is problem.indices.valid is None)
    many = problem.sequences * problem.k.head > 4 * target.units  # A program then often waits to start a request.
    busy = decode.paged or mods or many or problem.options.deterministic
    return "float8" if decode.float8 else "busy" if busy else "plain"


def _cannot_serve(problem: Problem, backend: str) -> str | None:
    if max(problem.q.row, problem.k.row) > MAX_ROWS:
        return f"it takes at most {MAX_ROWS} rows"
    if backend != "hopper":
        return None
    if problem.dtype == "float32":
        return "it takes float16 and bfloat16, not float32"
    for dim in (problem.q.dim, problem.v.dim):
        if dim % 8 or dim > hopper.WIDEST:
            return f"it takes head dims that are multiples of 8 up to {hopper.WIDEST}, not {dim}"
    return None


def _only_if_asked(decode: Decode, backend: str) -> str | None:
    if backend == "hopper" and decode.wanted:
        return "there are few queries, and portable has the kernel that shares out the keys"
    return None
