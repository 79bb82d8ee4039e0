"""The launches ahead of a kernel whose tiles depend on values on the device, and the buffers that they leave it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpwave.attn import operands
from warpwave.attn.problem import Axes, Indices, Problem
from warpwave.attn.tiles.lists import lists_launch
from warpwave.attn.tiles.sequence import TABLE_WIDTH
from warpwave.attn.tiles.table import table_launch
from warpwave.attn.tiles.variation import Extras
from warpwave.attn.tuning import Tiles
from warpwave.runtime import queues
from warpwave.runtime.launch import Queue

_NO_TABLE = (None,) * 4
_NOTHING = (*_NO_TABLE, None)


def scheduler(
    problem: Problem, device: torch.device, queue: Queue, tiles: Tiles, results: tuple[Axes, ...], *, of_keys: bool
) -> Callable[..., tuple[Any, ...]]:
    """A function that returns a kernel's last buffers: the table, the three of `KeySpans`, and the `Extras`.

    It takes a stream, the indices, the extras and their gradients, and then two results and the LSE, any of them None,
    whose padding it clears.
    """
    list_tiles = _table(problem, device, queue, tiles, results, of_keys) if operands.has_table(problem) else None
    bundle = _extras(problem, device, queue, tiles, of_keys) if operands.has_extras(problem) else None
    if list_tiles is None and bundle is None:
        return lambda stream, indices, extras, gradients, result, second, lse: _NOTHING

    def schedule(stream: int, indices: Indices, extras: Any, gradients: Any, *to_clear: Any) -> tuple[Any, ...]:
        listed = _NO_TABLE if list_tiles is None else list_tiles(stream, indices, to_clear)
        return *listed, None if bundle is None else bundle(stream, listed[0], extras, gradients)

    return schedule


def _table(
    problem: Problem, device: torch.device, queue: Queue, tiles: Tiles, results: tuple[Axes, ...], of_keys: bool
) -> Callable[..., tuple[Any, ...]]:
    launch = table_launch(problem, tiles.block_kv if of_keys else tiles.block_q, results, of_keys=of_keys)
    run = queue.bind(launch)
    new_table = queues.allocator(device, (launch.grid, TABLE_WIDTH.value), torch.int32)

    def list_tiles(stream: int, indices: Indices, to_clear: Sequence[Tensor | None]) -> tuple[Any, ...]:
        table, spans = new_table(), indices[6:]
        run(stream, table, *[x if x is None else x.contiguous() for x in indices[:6]], *spans, *to_clear)
        return table, *spans

    return list_tiles


def bundler(problem: Problem) -> Callable[[Sequence[Tensor], Tensor | None, Any], Extras]:
    """A function of the extras, the lists of blocks and the extras' gradients."""
    program = problem.program
    sinks, seed = map(problem.variant.slot, ("sinks", "seed"))
    read = {program.graph[load].value for load in program.loads()}
    slots = range(max(read, default=-1) + 1)

    def bundle(extras: Sequence[Tensor], lists: Tensor | None, gradients: Any) -> Extras:
        tensors = tuple([extras[slot] if slot in read else None for slot in slots]) or None
        whole = [None if slot is None else extras[slot].contiguous() for slot in (sinks, seed)]
        return Extras(whole[0], whole[1], lists, tensors, gradients if program.partials else None)

    return bundle


def _extras(problem: Problem, device: torch.device, queue: Queue, tiles: Tiles, of_keys: bool) -> Callable[..., Extras]:
    bundle, cells = bundler(problem), problem.variant.slot("cells")
    if problem.program.mask is None:
        return lambda stream, table, extras, gradients: bundle(extras, None, gradients)
    launch = lists_launch(problem, tiles, of_keys=of_keys)
    run = queue.bind(launch)
    entries = operands.listing_of(problem, tiles.block_q, tiles.block_kv, of_keys).entries
    new_lists = queues.allocator(device, (launch.grid, entries + 2), torch.int32)

    def with_lists(stream: int, table: Tensor, extras: Sequence[Tensor], gradients: Any) -> Extras:
        made = bundle(extras, new_lists(), gradients)
        run(stream, made.lists, table, *((None, made.tensors) if cells is None else (extras[cells], None)))
        return made

    return with_lists
