"""Attention in plain Triton, for every GPU."""
