"""Linear layers whose weights stay packed at 2, 3, 4 or 8 bits."""
