"""`warpwave bench mods`: attention variants beside FlexAttention and SDPA."""
