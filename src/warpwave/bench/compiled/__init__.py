"""What the kernels of a call cost on any target, read from their assembly. Needs no GPU."""
