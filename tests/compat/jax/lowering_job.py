"""Lower a forward and backward for a GPU that is not there, without importing torch. Prints what would be launched."""

import json
import re
import sys

import jax
import jax.numpy as jnp

from warpwave.compat.jax import _entry, _target, _xla, dot_product_attention
from warpwave.runtime import versions
from warpwave.runtime.target import Target

arch, launches = sys.argv[1], []
amd = arch.startswith("gfx")
_target.current = lambda: Target("amd" if amd else "nvidia", arch, arch, 128, triton=versions.installed())
_xla.check = lambda target: None
kernel, describe = _xla._kernel, _xla._jaxlib.TritonKernelCall


def recording_kernel(compiled, target):
    kinds = [kind for _, kind in _entry.leaves(tuple(compiled.src.signature.values())) if kind != "constexpr"]
    taken = (
        len(kinds) + 2 if amd else len(re.findall(r"\.param ", compiled.asm["ptx"].split(".entry")[1].split(")")[0]))
    )
    widths = [x["block_size"][-1] for x in getattr(compiled.metadata, "tensordesc_meta", None) or ()]
    launches.append({"name": compiled.name, "takes": taken, "widths": widths})
    return kernel(compiled, target)


def recording_call(*args):
    launches[-1]["given"] = len(args[-1]) + 2  # jaxlib adds Triton's two scratch buffers.
    return describe(*args)


_xla._kernel, _xla._jaxlib.TritonKernelCall = recording_kernel, recording_call


def step(dout, q, k, v, bias, mask, lengths):
    def attend(q, k, v, bias):
        return dot_product_attention(q, k, v, bias, mask, is_causal=True, query_seq_lengths=lengths)

    return jax.vjp(attend, q, k, v, bias)[1](dout)


texts = []
for call in json.loads(sys.argv[2]):
    x = jax.ShapeDtypeStruct((2, 300, 4, call["dim"]), jnp.bfloat16)
    varied = [jax.ShapeDtypeStruct(*kind) for kind in (((300, 300), "float32"), ((300, 300), "bool"), ((2,), "int32"))]
    traced = jax.jit(step).trace(x, x, x, x, *(varied if call.get("varied") else [None] * 3))
    texts.append(traced.lower(lowering_platforms=("rocm" if amd else "cuda",)).as_text())
operations = [sorted({*re.findall(r"stablehlo\.(?:custom_call )?(@?\w+)", text)}) for text in texts]
assert "torch" not in sys.modules
print(json.dumps({"launches": launches, "operations": operations}))
