"""The products in plain Triton, for every GPU."""
