"""A layer's entries in a `state_dict`: the tensors of the packed form, and a header that gives its version."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from warpwave.quant.packed import Packed
from warpwave.quant.problem import BITS, BLOCK, Packing, cdiv

VERSION = 1
NAMES = ("qweight", "pairs", "order", "groups")
_HEADER = "_extra_state"


def header(packing: Packing) -> Tensor:
    """A tensor, so that safetensors can hold it."""
    return torch.tensor([VERSION, *packing], dtype=torch.int64, device="cpu")


def read(state: Mapping[str, Any], prefix: str, own: Packing) -> Packed | None:
    """The weights stored under `prefix` for a layer of the sizes of `own`, or None if there are none.

    Kernels trust every shape and index, so all are checked here.
    """
    found = {name: state.get(prefix + name) for name in (*NAMES, _HEADER)}
    if all(x is None for x in found.values()):
        return None
    packing = _packing(found[_HEADER], prefix + _HEADER, own)
    shapes = {
        "qweight": packing.words_shape,
        "pairs": packing.pairs_shape,
        "order": None if found["order"] is None else (packing.inputs,),
        "groups": None if packing.group_size else (packing.inputs,),
    }
    for name, shape in shapes.items():
        given, wanted = _described(found[name]), "absent" if shape is None else f"torch.int32 {shape}"
        if given != wanted:
            raise ValueError(f"{prefix}{name} is {given}, but by {prefix}{_HEADER} it must be {wanted}")
    words, pairs, order, groups = (state.get(prefix + name) for name in NAMES)
    assert words is not None and pairs is not None
    if order is not None and not order.is_meta and not _is_permutation(order):
        raise ValueError(f"{prefix}order must hold each of 0 to {packing.inputs - 1} once")
    if groups is not None and not groups.is_meta and ((groups < 0) | (groups >= packing.groups)).any():
        raise ValueError(f"{prefix}groups must lie between 0 and {packing.groups - 1}")
    return Packed(words, pairs, order, groups, packing)


def _is_permutation(x: Tensor) -> bool:
    return torch.equal(x.sort().values, torch.arange(len(x), dtype=x.dtype, device=x.device))


def _described(x: object) -> str:
    if x is None:
        return "absent"
    return f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"


def _packing(stored: object, name: str, own: Packing) -> Packing:
    if stored is None:
        raise ValueError(f"{name} is missing, so these are not a QuantLinear's tensors; for GPTQ's, use from_gptq")
    if not isinstance(stored, Tensor) or stored.dtype != torch.int64 or stored.dim() != 1 or not len(stored):
        raise ValueError(f"{name} is {_described(stored)}, which is not a QuantLinear's header")
    version, *sizes = stored.tolist()
    if version != VERSION:
        raise ValueError(f"{name} gives format version {version}, and this warpwave reads {VERSION}; upgrade it")
    if len(sizes) != len(Packing._fields) or not _possible(packing := Packing(*sizes)):
        raise ValueError(f"{name} is damaged: {sizes} are not the sizes of a packed matrix")
    if (packing.inputs, packing.outputs) != (own.inputs, own.outputs):
        raise ValueError(
            f"{name} is for {packing.inputs} inputs and {packing.outputs} outputs, "
            f"but the layer has {own.inputs} and {own.outputs}"
        )
    return packing


def _possible(packing: Packing) -> bool:
    if packing.bits not in BITS or min(packing) < 0:
        return False
    return not packing.group_size or packing.groups == cdiv(packing.blocks * BLOCK, packing.group_size)
