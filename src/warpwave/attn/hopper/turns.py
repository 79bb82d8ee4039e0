"""Keeping two warpgroups out of step, so that one's exponentials run beside the other's products.

Left alone they fall into step, and queue for the same unit. Each must take one turn for every block that is loaded.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_FIRST_BARRIER = 12  # Past Triton's own, and those of `steady`.


@gluon.jit
def begin(GROUP: gl.constexpr) -> None:
    if GROUP == 1:
        hand_on(GROUP)


@gluon.jit
def take(GROUP: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_meet("sync", GROUP), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def hand_on(GROUP: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_meet("arrive", 1 - GROUP), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def end(GROUP: gl.constexpr) -> None:
    if GROUP == 0:
        take(GROUP)


@gluon.constexpr_function
def _meet(how: str, group: int) -> str:
    return f"bar.{how} {_FIRST_BARRIER + group}, 256;"
