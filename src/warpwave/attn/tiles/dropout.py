"""Dropout's words in the kernels. `warpwave.attn.dropout` defines them."""

import triton
import triton.language as tl

from warpwave.attn import chance
from warpwave.attn.chance import Rate
from warpwave.attn.tiles.sequence import Tile
from warpwave.attn.tiles.variation import Variation

_ROUNDS = tl.constexpr(chance.ROUNDS)
_M0, _M1 = map(tl.constexpr, chance.MULTIPLIERS)
_K0, _K1 = map(tl.constexpr, chance.KEY_STEPS)


@triton.jit
def streams_of(tile: Tile, head: tl.tensor, variation: Variation) -> tuple[tl.tensor, tl.tensor]:
    """The half of the counter that one head of one sequence shares."""
    seed = variation.extras.seed
    return (tl.load(seed) + head).to(tl.uint32), (tl.load(seed + 1) + tile.sequence).to(tl.uint32)


@triton.jit
def _multiply(x: tl.tensor, BY: tl.constexpr, PTX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and high words of a product. LLVM takes two or three instructions where NVIDIA needs one."""
    if PTX:
        WIDE: tl.constexpr = "{ .reg .b64 t; mul.wide.u32 t, $2, $3; mov.b64 {$0, $1}, t; }"
        return tl.inline_asm_elementwise(WIDE, "=r,=r,r,r", [x, BY], (tl.uint32, tl.uint32), True, 1)
    else:
        return x * BY, tl.umulhi(x, BY)


@triton.jit
def _philox(c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, c3: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    for step in tl.static_range(_ROUNDS):
        first, second = _multiply(c0, _M0, PTX), _multiply(c2, _M1, PTX)
        c0, c2 = second[1] ^ c1 ^ (step * _K0 & 0xFFFFFFFF), first[1] ^ c3 ^ (step * _K1 & 0xFFFFFFFF)
        c1, c3 = second[0], first[0]
    return c0, c1, c2, c3


@triton.jit
def dropped(row: tl.tensor, column: tl.tensor, streams: tl.tuple, rate: Rate, PTX: tl.constexpr) -> tl.tensor:
    """The word at this row and column of words, with a bit set for each weight that is dropped."""
    for call in tl.static_range(2):
        words = _philox(column.to(tl.uint32), (2 * row + call).to(tl.uint32), streams[0], streams[1], PTX)
        if call == 0:
            bits = tl.where(((words[0] * _K0) >> 8).to(tl.int32) < rate.rest, -1, 0)
        for i in tl.static_range(4):
            word, digit = words[i].to(tl.int32), rate.digits[4 * call + i]
            bits = (bits & word) | (digit & (bits | word))
    return bits


@triton.jit
def kept(
    q_first: tl.tensor,
    kv_first: tl.tensor,
    streams: tl.tuple,
    rate: Rate,
    SPEC: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """For a tile of scores, in plain Triton."""
    Q: tl.constexpr = SPEC.block_q
    KV: tl.constexpr = SPEC.block_kv
    rows, columns = q_first // 4 + tl.arange(0, Q // 4), kv_first // 8 + tl.arange(0, KV // 8)
    q, kv = tl.arange(0, Q), tl.arange(0, KV)
    q_bit, kv_bit = ((q & 1) << 3) | ((~q & 8) >> 3), ((kv & 1) << 4) | ((~kv & 2) << 1) | ((~kv & 8) >> 2)
    if TRANSPOSED:
        words = dropped(rows[None, :], columns[:, None], streams, rate, SPEC.ptx).reshape(
            KV // 16, 1, 2, 1, Q // 16, 1, 4, 1
        )
        words = words.broadcast_to(KV // 16, 2, 2, 4, Q // 16, 2, 4, 2).reshape(KV, Q)
        return ((words >> kv_bit[:, None]) & (1 << q_bit[None, :])) == 0
    else:
        words = dropped(rows[:, None], columns[None, :], streams, rate, SPEC.ptx).reshape(
            Q // 16, 1, 4, 1, KV // 16, 1, 2, 1
        )
        words = words.broadcast_to(Q // 16, 2, 4, 2, KV // 16, 2, 2, 4).reshape(Q, KV)
        return ((words >> q_bit[:, None]) & (1 << kv_bit[None, :])) == 0
