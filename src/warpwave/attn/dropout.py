"""Which weights dropout keeps: a function of the seed and the position alone. Here in plain PyTorch.

Each block of 16 queries by 16 keys has eight words of 32 bits, one bit a weight, laid out so that a thread of a matrix
instruction needs few of them, whether its rows are queries or keys. With q0 to q3 and k0 to k3 the low bits of the
positions, a weight's word is picked by (q2, q1, k2) and its bit by (k0, q0, ~k1, ~k3, ~q3).

A word takes two calls of Philox4x32-7, with key 0 and the counter
(word column, 2 * word row + call, seed[0] + head, seed[1] + sequence). Bit i of their eight results gives weight i
eight binary digits of a uniform number, which is compared with the rate for all 32 weights at once. The 24 digits
below those, which settle one comparison in 256, are shared by the word.
"""

import torch
from torch import Tensor

from warpwave.attn.chance import KEY_STEPS, MULTIPLIERS, ROUNDS, WORD, Rate


def new_seed(device: torch.device) -> Tensor:
    """Drawn on the device, so that a graph's replay draws again and a recomputation draws the same."""
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device)


def philox(c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor, rounds: int = ROUNDS) -> tuple[Tensor, ...]:
    """With key 0, on 32-bit words held in int64."""
    for step in range(rounds):
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c2 = (second >> 32) ^ c1 ^ (step * KEY_STEPS[0]), (first >> 32) ^ c3 ^ (step * KEY_STEPS[1])
        c0, c1, c2, c3 = c0 & WORD, second & WORD, c2 & WORD, first & WORD
    return c0, c1, c2, c3


def kept(seed: Tensor, rate: Rate, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, kv_len: int) -> Tensor:
    """The indices have the same number of axes. Only `kv_idx` varies along the last, and is under `kv_len`."""
    columns = torch.arange(2 * -(-kv_len // 16), device=seed.device)
    rows = (q_idx >> 4 << 2) | (q_idx >> 1 & 3)
    streams = ((seed[:1] + h) & WORD, (seed[1:] + b) & WORD)
    words = [word for call in range(2) for word in philox(columns, 2 * rows + call, *streams)]
    dropped = -(((words[0] * KEY_STEPS[0] & WORD) >> 8) < rate.rest).long()
    for digit, word in zip(rate.digits, words, strict=True):
        dropped = dropped | word if digit else dropped & word
    column = (kv_idx >> 4 << 1) | (kv_idx >> 2 & 1)
    bit = ((q_idx & 1) << 3 | (~q_idx & 8) >> 3) | ((kv_idx & 1) << 4 | (~kv_idx & 2) << 1 | (~kv_idx & 8) >> 2)
    return (dropped.gather(-1, column.expand(*dropped.shape[:-1], -1)) >> bit & 1) == 0
