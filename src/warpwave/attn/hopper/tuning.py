"""The tiles of the hopper backend. Planning reads this, so it imports no Triton."""

from warpwave.attn.tuning import Table, Tiles

HOPPER = Table(
    "measured on an H100",
    ("forward", "backward"),
    {
        64: (Tiles(128, 128, 8, 3), Tiles(64, 128, 8, 3)),
        128: (Tiles(128, 128, 8, 2), Tiles(64, 128, 8, 3)),
    },
)
