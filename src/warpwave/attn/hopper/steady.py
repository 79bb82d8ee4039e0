"""The softmax of a block against the maximum that its rows already have, even if the block scores higher.

Any number near the maximum serves as well. So there is no search for a new one, and the output needs no rescaling. The
rows' sums tell when that will not do. Only the rows at fault then change, so no row's bits depend on another's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warpwave.attn.tiles import softmax
from warpwave.attn.tiles.softmax import Softmax
from warpwave.runtime.pipeline import GROUP_ROWS

OUTGROWN = gl.constexpr(8)
"""Past 2 to this power a weight is `lowered`. One that takes nearly all of its row must be 1, which is not rounded:
the output is then exactly its value, and the terms of dq and dk cancel."""
OVERFLOWN = gl.constexpr(100)
"""Past this one, the block's scores are made again."""
_FIRST_BARRIER = 8  # Triton numbers its own from 0, one for each role.


@gluon.constexpr_function
def serves(SPEC: gl.constexpr) -> bool:
    """A score function may make every block outgrow the last, and dropout leaves no registers."""
    return SPEC.score.value is None and not SPEC.dropout.value


@gluon.jit
def first_max(s: gl.tensor, scale_log2: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Scaled, and in log2 units, as in `Softmax`."""
    return gl.maximum(gl.max(s, 1) * scale_log2, softmax.floor(SPEC))


@gluon.jit
def weights(row_max: gl.tensor, s: gl.tensor, scale_log2: gl.tensor) -> gl.tensor:
    return gl.exp2(s * scale_log2 - row_max[:, None])


@gluon.jit
def shares(p: gl.tensor) -> gl.tensor:
    """Each row's sum in four shares, one for each thread that holds some of the row."""
    return gl.sum(gl.sum(p.reshape([GROUP_ROWS, p.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def anew(row_max: gl.tensor, s: gl.tensor, added: gl.tensor, scale_log2: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The maximum and the weights again, after the `added` shares of some rows have overflown."""
    row_max = gl.where(_past(added, OVERFLOWN, row_max), gl.max(s, 1) * scale_log2, row_max)
    return row_max, weights(row_max, s, scale_log2)


@gluon.jit
def lowered(row_max: gl.tensor, p: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The maximum and the weights, with the largest of each outgrown row brought down to 1."""
    higher = gl.where(_past(shares(p), OUTGROWN, row_max), row_max + gl.log2(gl.max(p, 1)), row_max)
    return higher, p * gl.exp2(row_max - higher)[:, None]


@gluon.jit
def settled(row_max: gl.tensor, shares: gl.tensor) -> Softmax:
    return Softmax(row_max, gl.convert_layout(gl.sum(shares, 1), row_max.type.layout, assert_trivial=True))


@gluon.jit
def _past(shares: gl.tensor, POWER: gl.constexpr, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.max(shares, 1), like.type.layout, assert_trivial=True) > 2.0**POWER


@gluon.jit
def any_past(shares: gl.tensor, POWER: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    """Whether any of a block's shares is past 2**POWER, by one vote of the warpgroup.

    Gluon makes a scalar of a tensor only through shared memory. So one statement opens a scope and votes, and the next
    reads the result and closes the scope.
    """
    gl.inline_asm_elementwise(_vote(POWER, GROUP), "=r,=r,r,r", [shares], gl.int32, is_pure=False, pack=2)
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, over; }", "=r", [], gl.int32, is_pure=False, pack=1) != 0


@gluon.constexpr_function
def _vote(power: int, group: int) -> str:
    most = f"0f{(127 + power) << 23:08X}"
    return (
        f"{{ .reg .pred over, too; setp.gt.f32 over, $2, {most}; setp.gt.f32 too, $3, {most}; "
        f"or.pred over, over, too; bar.red.or.pred over, {_FIRST_BARRIER + group}, 128, over;"
    )
