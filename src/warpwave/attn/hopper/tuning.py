"""The tiles of the hopper backend. Planning reads this, so it imports no Triton."""

from warpwave.attn.tuning import Table, Tiles

PASSES = ("forward", "backward")
WIDEST = 256
WIDEST_WITH_DQ = 128
"""For wider heads the backward leaves dq to the portable kernel."""

_MEASURED = Table(
    "measured on an H100",
    PASSES,
    {
        64: (Tiles(128, 128, 8, 3), Tiles(64, 128, 8, 3)),
        128: (Tiles(128, 128, 8, 2), Tiles(64, 128, 8, 3)),
        192: (Tiles(128, 64, 8, 3), Tiles(64, 64, 8, 3)),
        256: (Tiles(128, 64, 8, 2), Tiles(64, 64, 8, 2)),
    },
)


def width(dim: int) -> int:
    """The columns that a block of this head dim takes in shared memory."""
    return -(-dim // 64) * 64


def tiles(qk_dim: int, v_dim: int) -> dict[str, Tiles]:
    found = _MEASURED.tiles(max(qk_dim, v_dim))
    if width(qk_dim) == 192 and v_dim <= 128:  # Narrow values leave registers for twice the keys.
        found["forward"] = found["forward"]._replace(block_kv=128, stages=2)
    return found
