"""Moving values between the lanes of a wave."""

import re

import numpy as np

from tests.emulator.faults import Unknown
from tests.emulator.isa.registry import decodes
from tests.emulator.waves import reader, writer

# For each pattern of DPP, the lane that a lane reads, or -1 for none. A row is 16 lanes.
_DPP = {
    "quad_perm": lambda lane, n: lane & ~3 | np.array(n)[lane & 3],
    "dpp8": lambda lane, n: lane & ~7 | np.array(n)[lane & 7],
    "row_xmask": lambda lane, n: lane ^ n,
    "row_mirror": lambda lane, n: lane ^ 15,
    "row_half_mirror": lambda lane, n: lane ^ 7,
    "row_share": lambda lane, n: lane & ~15 | n,
    "row_newbcast": lambda lane, n: lane & ~15 | n,
    "row_ror": lambda lane, n: lane & ~15 | lane - n & 15,
    "row_shr": lambda lane, n: np.where(lane & 15 >= n, lane - n, -1),
    "row_shl": lambda lane, n: np.where((lane & 15) + n < 16, lane + n, -1),
    "wave_shr": lambda lane, n: lane - 1,
    "wave_shl": lambda lane, n: np.where(lane < 63, lane + 1, -1),
    "wave_ror": lambda lane, n: lane - 1 & 63,
    "wave_rol": lambda lane, n: lane + 1 & 63,
    "row_bcast": lambda lane, n: (lane & ~15) - 1 if n == 15 else np.where(lane > 31, 31, -1),
}


def _from_lanes(w, values, lanes):
    """`lanes` is (lanes,), or has a row for each wave."""
    values = np.broadcast_to(values, w.shape)
    return values[:, lanes] if lanes.ndim == 1 else np.take_along_axis(values, lanes, 1)


def _fetch(w, values, lanes, valid=True, from_any=False, zeros=True):
    """The values, and the lanes to write: one with no source, or whose source is off, gets 0 or is left alone."""
    valid = valid if from_any else valid & _from_lanes(w, w.on, lanes)
    return np.where(valid, _from_lanes(w, values, lanes), 0), w.on & (valid | zeros)


def data_parallel(i):
    """If the instruction has DPP, a function from (waves, first source) to (that source moved, lanes to write)."""
    pattern = next((name for name in i.modifiers if name in _DPP), None)
    if pattern is None:
        return None
    lane = np.arange(i.chip.lanes)
    source = _DPP[pattern](lane, i.take(pattern))
    enabled = i.take("row_mask", 15) >> lane // 16 & i.take("bank_mask", 15) >> lane // 4 % 4 & 1 != 0
    zeros, from_any = i.take("bound_ctrl") is not None or pattern == "dpp8", bool(i.take("fi"))

    def move(w, values):
        values, where = _fetch(w, values, source, source >= 0, from_any, zeros)
        return values, where & enabled

    return move


def _shuffle(i, data, lanes, **rules):
    read, write = reader(data), writer(i.operands[0], "b32", i.chip)
    return lambda w: write(w, *_fetch(w, read(w), lanes(w), **rules))


@decodes(r"v_permlane(x?)16_b32")
def permute_rows(i, across):
    low, high = map(reader, i.operands[2:])
    from_any, zeros = map(bool, i.take("op_sel", [0, 0])[:2])

    def lanes(w):
        return (w.lane & ~15 ^ 16 * bool(across)) + (np.where(w.lane & 8, high(w), low(w)) >> w.lane % 8 * 4 & 15)

    return _shuffle(i, i.operands[1], lanes, from_any=from_any, zeros=zeros)


@decodes(r"ds_bpermute_b32")
def pull(i):
    address, offset = reader(i.operands[1]), i.take("offset", 0)
    return _shuffle(i, i.operands[2], lambda w: (address(w) + offset) // 4 % len(w.lane))


@decodes(r"ds_permute_b32")
def push(i):
    """A lane that none writes to gets 0, and of several writers the last wins."""
    target, address, data = i.operands[0], *map(reader, i.operands[1:])
    offset = i.take("offset", 0)

    def step(w):
        received, lanes = np.zeros(w.shape, np.uint32), (address(w) + offset) // 4 % len(w.lane)
        received[w.on.nonzero()[0], lanes[w.on]] = data(w)[w.on]
        w.set_words(target, received)

    return step


@decodes(r"ds_swizzle_b32")
def swizzle(i):
    lane = np.arange(i.chip.lanes)
    mode, *settings = re.findall(r"\w+", str(i.take("offset")).removeprefix("swizzle"))
    if mode == "BITMASK_PERM":  # For each bit of a lane's number, from the fifth down: 0, 1, preserve or invert.
        kept, flipped = (sum(16 >> n for n, x in enumerate(settings[0]) if x in marks) for marks in ("pi", "1i"))
        source = lane & (32 | kept) ^ flipped
    elif mode == "QUAD_PERM":
        source = _DPP["quad_perm"](lane, list(map(int, settings)))
    elif mode == "BROADCAST":
        source = lane & -int(settings[0]) | int(settings[1])
    elif mode in ("SWAP", "REVERSE"):
        source = lane ^ int(settings[0]) - (mode == "REVERSE")
    else:
        raise Unknown(f"no model of the swizzle {mode}")
    return _shuffle(i, i.operands[1], lambda w: source)


@decodes(r"v_permlane(16|32)_swap_b32")
def swap_rows(i, size):
    """The odd runs of `size` lanes in the first register change places with the even runs in the second."""
    first, second = i.operands
    lane = np.arange(i.chip.lanes)
    odd, partner = lane & int(size) != 0, lane ^ int(size)

    def step(w):
        a, b = w.v[first.at].copy(), w.v[second.at].copy()
        w.set_words(first, np.where(odd, b[:, partner], a))
        w.set_words(second, np.where(odd, b, a[:, partner]))

    return step


@decodes(r"v_swap_(b16|b32)")
def swap(i, kind):
    (read_a, write_a), (read_b, write_b) = ((reader(x, kind), writer(x, kind, i.chip)) for x in i.operands)

    def step(w):
        a = read_a(w).copy()
        write_a(w, read_b(w))
        write_b(w, a)

    return step


@decodes(r"v_read(first)?lane_b32")
def read_lane(i, first):
    read, write = reader(i.operands[1]), writer(i.operands[0], "b32", i.chip)
    lane = (lambda w: w.on.argmax(1)[:, None]) if first else reader(i.operands[2])
    return lambda w: write(w, _from_lanes(w, read(w), lane(w) % len(w.lane)))


@decodes(r"v_writelane_b32")
def write_lane(i):
    target, read, lane = i.operands[0], *map(reader, i.operands[1:])
    return lambda w: w.set_words(target, read(w), w.active & (w.lane == lane(w) % len(w.lane)))
