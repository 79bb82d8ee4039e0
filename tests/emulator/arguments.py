"""A kernel's arguments as Triton's launcher passes them, to either vendor."""

import struct

import torch

from tests.emulator.faults import Fault, Unknown

_PACKING = {"i1": "?", "u1": "?", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "u8": "B", "u16": "H", "u32": "I"}
_PACKING |= {"u64": "Q", "fp32": "f", "fp64": "d"}


def _leaves(name, path, kind, value):
    if isinstance(kind, tuple):
        for n, (inner_kind, inner) in enumerate(zip(kind, value, strict=True)):
            field = value._fields[n] if hasattr(value, "_fields") else n
            yield from _leaves(f"{name}.{field}", (*path, n), inner_kind, inner)
    elif kind != "constexpr":
        yield name, path, kind, value


def passed(compiled, arguments):
    """(name, path, Triton's type, value) of each argument that is passed at run time. Tuples are passed flat."""
    declared = enumerate(zip(compiled.src.signature.items(), arguments, strict=True))
    return [leaf for n, ((name, kind), value) in declared for leaf in _leaves(name, (n,), kind, value)]


def packed(compiled, name, path, kind, value, memory):
    """The bytes of one. A tensor is added to `memory`."""
    packing = "Q" if kind.startswith("*") else _PACKING.get(kind)
    if packing is None:
        raise Unknown(f"no model of an argument of type {kind}")
    value = memory.add(name, value) if kind.startswith("*") else value
    if dict(compiled.src.attrs.get(path, ())).get("tt.divisibility") and value % 16:
        raise Fault(f"{compiled.name} was compiled for a {name} that is a multiple of 16, and this one is not")
    if kind == "fp32":
        value = torch.tensor(value, dtype=torch.float64).float().item()  # `struct` refuses what overflows.
    return struct.pack(packing, value)
