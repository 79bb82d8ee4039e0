"""The softmax of a block against the maximum that its rows already have, however much higher the block scores.

Any number serves as the maximum while the weights stay in range. So there is no search for a new one, and the output
needs no rescaling. The rows' sums tell whether a weight has outgrown the range, and then the block is done again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warpwave.attn.tiles.softmax import Softmax
from warpwave.runtime.pipeline import GROUP_ROWS

_FIRST_BARRIER = 8  # Triton numbers its own from 0, one for each role.


@gluon.constexpr_function
def serves(SPEC: gl.constexpr) -> bool:
    """A score function may make every block outgrow the last, and dropout leaves no registers."""
    return SPEC.score.value is None and not SPEC.dropout.value


@gluon.jit
def weights(state: Softmax, s: gl.tensor, scale_log2: gl.tensor) -> gl.tensor:
    return gl.exp2(s * scale_log2 - state.row_max[:, None])


@gluon.jit
def shares(p: gl.tensor) -> gl.tensor:
    """Each row's sum in four shares, one for each thread that holds some of the row."""
    return gl.sum(gl.sum(p.reshape([GROUP_ROWS, p.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def settled(state: Softmax, shares: gl.tensor) -> Softmax:
    """With the shares added to its sums."""
    total = gl.convert_layout(gl.sum(shares, 1), state.row_sum.type.layout, assert_trivial=True)
    return Softmax(state.row_max, state.row_sum + total)


@gluon.jit
def outgrown(shares: gl.tensor, DTYPE: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    """Whether any of a block's shares is too large, by one vote of the warpgroup.

    Gluon makes a scalar of a tensor only through shared memory. So one statement opens a scope and votes, and the next
    reads the result and closes the scope.
    """
    gl.inline_asm_elementwise(_vote(DTYPE, GROUP), "=r,=r,r,r", [shares], gl.int32, is_pure=False, pack=2)
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, over; }", "=r", [], gl.int32, is_pure=False, pack=1) != 0


@gluon.constexpr_function
def _vote(dtype: gl.dtype, group: int) -> str:
    """float16 ends at 2**16. bfloat16 has the range of the output's sums, most of which is left for the values."""
    most = f"0f{(127 + (30 if dtype.is_bf16() else 15)) << 23:08X}"
    return (
        f"{{ .reg .pred over, too; setp.gt.f32 over, $2, {most}; setp.gt.f32 too, $3, {most}; "
        f"or.pred over, over, too; bar.red.or.pred over, {_FIRST_BARRIER + group}, 128, over;"
    )
