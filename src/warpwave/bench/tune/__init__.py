"""`warpwave tune`: finding the fastest tiles for the portable backend on this GPU."""
